"""What Google's JSON APIs have in common: errors, messages, times, pages and rate limits."""

import base64
import json
import re
import time
import uuid
from datetime import UTC, datetime

from google.protobuf import json_format

PROJECT = "stand-in-project"
PROJECT_NUMBER = "123456789012"
REGION = "us-central1"
PARENT = f"projects/{PROJECT_NUMBER}/locations/{REGION}"

HTTP_CODES = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "RESOURCE_EXHAUSTED": 429,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


class ApiError(Exception):
    def __init__(self, status, message, *details, code=None):
        super().__init__(message)
        self.code = code or HTTP_CODES[status]
        self.body = {"error": {"code": self.code, "message": message, "status": status}}
        if details:
            self.body["error"]["details"] = list(details)


class LostReply(Exception):
    """Raised when a call has taken effect, and its connection is to be dropped."""


def detail(kind, **fields):
    return {"@type": f"type.googleapis.com/google.rpc.{kind}", **fields}


def error_info(reason, service, **metadata):
    metadata = {"service": service, "consumer": f"projects/{PROJECT_NUMBER}", **metadata}
    return detail("ErrorInfo", reason=reason, domain="googleapis.com", metadata=metadata)


def check_project(project, service):
    if project not in (PROJECT, PROJECT_NUMBER):
        info = error_info("CONSUMER_INVALID", service, consumer=f"projects/{project}")
        raise ApiError("PERMISSION_DENIED", f"Permission denied on resource project {project}.", info)


def check_region(region):
    if region != REGION:
        raise ApiError(
            "INVALID_ARGUMENT",
            f"The provided location ID doesn't match the endpoint. The valid location ID is `{REGION}`.",
        )


def canonical(body, message_type):
    """Returns the body with enums by name and no defaults. The SDK's own schema refuses unknown fields."""
    try:
        return json_format.MessageToDict(json_format.ParseDict(body, message_type.pb()()))
    except json_format.ParseError as error:
        raise ApiError("INVALID_ARGUMENT", f"Invalid JSON payload received. {error}") from None


def new_id():
    return str(10**18 + uuid.uuid4().int % (8 * 10**18))


def finished_operation(name):
    return {"name": name, "done": True, "response": {"@type": "type.googleapis.com/google.protobuf.Empty"}}


def timestamp(nanoseconds=None):
    whole, fraction = divmod(nanoseconds or time.time_ns(), 10**9)
    return f"{datetime.fromtimestamp(whole, UTC):%Y-%m-%dT%H:%M:%S}.{fraction:09}Z"


def comparable_time(text):
    """Returns an RFC 3339 time in the form of `timestamp`, which sorts as text."""
    match = re.fullmatch(r"(\d{4}-\d\d-\d\d)(?:(T\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:?\d\d))?", text)
    if not match:
        raise ApiError("INVALID_ARGUMENT", f"Invalid timestamp: {text}")
    day, clock, fraction, zone = match.groups()
    moment = datetime.fromisoformat(f"{day}{clock or 'T00:00:00'}{zone or 'Z'}").astimezone(UTC)
    return f"{moment:%Y-%m-%dT%H:%M:%S}.{fraction or '':0<9}Z"


def seconds(duration):
    return float(duration.removesuffix("s"))


def page_token(request, position):
    return base64.urlsafe_b64encode(json.dumps([request.get("filter", ""), position]).encode()).decode()


def page_position(request):
    """Returns where the last page ended, if there was one. A token is valid only for its own filter."""
    if not request.get("pageToken"):
        return None
    try:
        first_filter, position = json.loads(base64.urlsafe_b64decode(request["pageToken"]))
    except ValueError:
        raise ApiError("INVALID_ARGUMENT", "The page token is invalid.") from None
    if first_filter != request.get("filter", ""):
        raise ApiError("INVALID_ARGUMENT", "The page token doesn't match the request's other parameters.")
    return position


def page_of(field, resources, query):
    """Returns a page, newest first, so small that a client which ignores the token fails."""
    size, before = min(int(query.get("pageSize", 0)) or 10, 100), page_position(query)
    left = [each for each in resources if not before or each["createTime"] < before]
    left.sort(key=lambda each: each["createTime"], reverse=True)
    reply = {field: left[:size]} if left else {}
    if len(left) > size:
        reply["nextPageToken"] = page_token(query, left[size - 1]["createTime"])
    return reply


class RateLimit:
    def __init__(self, service, metric):
        self.service, self.metric, self.granted = service, metric, []

    def spend(self, per_minute):
        now = time.monotonic()
        self.granted = [each for each in self.granted if now - each < 60]
        if len(self.granted) >= per_minute:
            raise self.error()
        self.granted.append(now)

    def error(self):
        return ApiError(
            "RESOURCE_EXHAUSTED",
            f"Quota exceeded for quota metric '{self.metric}' and limit '{self.metric} per minute' of "
            f"service '{self.service}' for consumer 'project_number:{PROJECT_NUMBER}'.",
            error_info("RATE_LIMIT_EXCEEDED", self.service),
        )
