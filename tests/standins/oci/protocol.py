"""What OCI's APIs have in common: names, errors, times and pages. And what a test can make go wrong."""

import json
import re
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.message import Message

REGION, NAMESPACE, BUCKET = "us-ashburn-1", "standin", "bucket"


def new_ocid(kind, region="iad"):
    return f"ocid1.{kind}.oc1.{region}.amaaaaaa{(uuid.uuid4().hex * 2)[:52]}"


TENANCY, USER, COMPARTMENT = (new_ocid(kind, "") for kind in ("tenancy", "user", "compartment"))
PROJECT, SUBNET, LOG_GROUP, LOG = map(new_ocid, ("datascienceproject", "subnet", "loggroup", "log"))


@dataclass
class Faults:
    lose_replies: list = field(default_factory=list)  # operations that take effect, once each, unanswered
    refuse: dict = field(default_factory=dict)  # operation: the ApiError that it gets
    queued: bool = False  # runs stay ACCEPTED
    no_capacity: bool = False  # runs fail without having started
    node_limit: int = 16  # the tenancy's, for each shape
    artifact_limit: int = 4 << 30
    boot_volume: int = 256 << 10  # free bytes on a node's, so few that a job's folder does not fit
    log_delay: float = 1.0  # the most


class ApiError(Exception):
    def __init__(self, status, code, message):
        super().__init__(message)
        self.status, self.code, self.message = status, code, message


def invalid(message):
    return ApiError(400, "InvalidParameter", message)


def not_found():
    """Returns OCI's error for a resource that is missing or forbidden. It does not say which."""
    return ApiError(404, "NotAuthorizedOrNotFound", "Authorization failed or requested resource not found.")


def check_ocid(value, name, *known):
    if not isinstance(value, str) or not re.fullmatch(r"ocid1\.\w+\.\w+\.[\w-]*(\.\w+)?\.\w+", value):
        raise invalid(f"Invalid {name}")
    if value not in known:
        raise not_found()


@dataclass
class Call:
    headers: Message
    query: dict
    body: bytes

    def json(self):
        try:
            return json.loads(self.body)
        except ValueError:
            raise ApiError(400, "CannotParseRequest", "The body is not JSON.") from None


@dataclass
class Reply:
    body: object = b""
    headers: dict = field(default_factory=dict)
    status: int = 200


def timestamp(seconds=None):
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def page_of(items, query, most=5):
    """Returns a page that is shorter than was asked for, so that a client which reads only one fails."""
    start = int(query.get("page", 0))
    end = start + min(int(query.get("limit", most)), most)
    return Reply(items[start:end], {"opc-next-page": end} if end < len(items) else {})
