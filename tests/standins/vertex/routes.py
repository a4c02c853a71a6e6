"""Routes an HTTP request to the service that answers it."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit

from . import jobs, logs
from .faults import Faults
from .models import Models
from .protocol import ApiError, LostReply, RateLimit, check_project, check_region
from .secrets import DEFAULT_ACCOUNT, Secrets

TOKEN = re.compile(rf"({DEFAULT_ACCOUNT})?/computeMetadata/v1/instance/service-accounts/[^/]+/token")
SECRET = re.compile(r"/v1/(projects/[^/]+(?:/locations/[^/]+)?/secrets/[^/]+/versions/[^/]+):access")
# The SDK polls some operations under /ui.
REGIONAL = re.compile(r"/(?:v1|ui(?=.*/operations/))/projects/([^/]+)/locations/([^/]+)/(.+)")


class Services:
    """Holds the services, which a reset replaces."""

    def __init__(self, folder, storage, endpoints):
        self.faults, self.secrets, self.models = Faults(), Secrets(), Models(storage)
        self.logs = logs.Logs(self.faults)
        self.jobs = jobs.Jobs(folder, self.faults, self.logs, storage, endpoints)
        self.lock, self._limit = threading.Lock(), RateLimit(jobs.SERVICE, "Resource management requests")

    def answer(self, method, path, query, headers, body):
        if method == "GET" and TOKEN.fullmatch(path):
            return self.secrets.token(headers, path.startswith(DEFAULT_ACCOUNT))
        if method == "GET" and (match := SECRET.fullmatch(path)):
            return self.secrets.access(headers, match[1])
        if (method, path) == ("POST", "/v2/entries:list"):
            self.logs.calls.append(time.time())
            self.faults.check_call(logs.SERVICE)
            return self.logs.list(body)
        if match := REGIONAL.fullmatch(path):
            self.faults.check_call(jobs.SERVICE)
            check_project(match[1], jobs.SERVICE)
            check_region(match[2])
            self._limit.spend(self.faults.api_quota)
            for pattern, call in self._regional_routes(query, body).items():
                if route := re.fullmatch(pattern, f"{method} {match[3]}"):
                    return call(*route.groups())
        raise ApiError("NOT_FOUND", f"The requested URL {path} was not found on this server.")

    def _regional_routes(self, query, body):
        return {
            "POST customJobs": lambda: self.jobs.create(body),
            "GET customJobs": lambda: self.jobs.list(query),
            "GET customJobs/([^/:]+)": self.jobs.get,
            "POST customJobs/([^/:]+):cancel": self.jobs.cancel,
            "DELETE customJobs/([^/:]+)": self.jobs.delete,
            "POST models:upload": lambda: self.models.upload(body),
            "GET models": lambda: self.models.list(query),
            "GET models/([^/:]+)": self.models.get,
            "GET models/([^/:]+):listVersions": lambda model: self.models.list_versions(model, query),
            "DELETE models/([^/:]+)": self.models.delete,
            "DELETE models/([^/:]+):deleteVersion": self.models.delete_version,
            "GET (models/[^/]+/operations/[^/]+)": self.models.operation,
        }


class ApiHandler(BaseHTTPRequestHandler):
    def __init__(self, current_services, *arguments):
        self.current_services = current_services
        super().__init__(*arguments)

    def respond(self):
        url, services = urlsplit(self.path), self.current_services()
        try:
            request = unquote(url.path), dict(parse_qsl(url.query)), self.headers, self._body()
            with services.lock:
                code, reply = 200, json.dumps(services.answer(self.command, *request))
        except ApiError as error:
            code, reply = error.code, json.dumps(error.body)
        except LostReply:
            return
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        if TOKEN.fullmatch(url.path):
            self.send_header("Metadata-Flavor", "Google")
        self.end_headers()
        self.wfile.write(reply.encode())

    do_GET = do_POST = do_DELETE = respond

    def _body(self):
        try:
            return json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        except ValueError:
            raise ApiError("INVALID_ARGUMENT", "Invalid JSON payload received.") from None

    def log_message(self, *_):
        pass
