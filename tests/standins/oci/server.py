"""The stand-in as tests see it. One port serves all of the services."""

import json
import re
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote

from . import logs, objects, protocol, science
from .identity import Identity
from .protocol import ApiError, Call, Reply

_UNSIGNED_BODIES = ("put_object", "upload_part", "create_job_artifact")


class Oci:
    """`with Oci(folder) as oci:` serves on loopback, from threads of this process."""

    region, namespace, bucket = protocol.REGION, protocol.NAMESPACE, protocol.BUCKET
    compartment, project, subnet = protocol.COMPARTMENT, protocol.PROJECT, protocol.SUBNET
    log_group, log = protocol.LOG_GROUP, protocol.LOG
    uri = f"oci://{bucket}@{namespace}"

    def __init__(self, folder):
        self._folder = Path(folder).resolve()
        self.identity = Identity(self._folder / "identity")
        self.storage = objects.Objects(self._folder / "buckets")
        self.storage.add_bucket(self.bucket)
        self.node_variables = self.identity.resource_principal()
        self._begin()

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.oci, self.endpoint = self, f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self.reset()

    def reset(self):
        """Stops all nodes, and forgets everything but the objects."""
        old = self.science
        self._begin()
        for run in list(old.runs.values()):
            run.abandon()

    @property
    def jobs(self):
        """Returns the jobs that are not deleted, oldest first."""
        return [job.resource() for job in list(self.science.jobs.values()) if job.state != "DELETED"]

    @property
    def runs(self):
        return [run.resource() for run in list(self.science.runs.values()) if run.state != "DELETED"]

    def objects(self, prefix=""):
        return self.storage.names(self.namespace, self.bucket, prefix)

    def put(self, name, text):
        self.storage.write(self.namespace, self.bucket, name, text.encode())

    def get(self, name):
        return self.storage.read(self.namespace, self.bucket, name).decode()

    def answer(self, method, target, headers, body):
        """Returns the reply to a request, or None if it is to be lost."""
        path, _, query = target.partition("?")
        service, operation, names = self._route(method, path)
        signs_body = method in ("POST", "PUT") and operation not in _UNSIGNED_BODIES
        self.calls.append((operation, self.identity.check(method, target, headers, body, signs_body)))
        if error := self.faults.refuse.get(operation):
            raise ApiError(error.status, error.code, error.message)
        reply = getattr(service, operation)(Call(headers, dict(parse_qsl(query)), body), *names)
        if operation not in self.faults.lose_replies:
            return reply
        self.faults.lose_replies.remove(operation)
        return None

    def _begin(self):
        self.science = science.DataScience(self._folder / "runs", self.storage, self.node_variables)
        self.faults, self.storage.unsent = self.science.faults, None
        self.calls = []  # each operation, with the kind of credentials that signed it

    def _route(self, method, path):
        for module, service in {
            objects: self.storage,
            science: self.science,
            logs: self.science.logs,
        }.items():
            for methods, pattern, operation in module.ROUTES:
                if method in methods.split("|") and (match := re.fullmatch(pattern, path)):
                    return service, operation, [unquote(name) for name in match.groups()]
        raise ApiError(404, "NotFound", f"The stand-in has no {method} {path}")


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def _serve(self):
        size = int(self.headers.get("content-length", 0))
        body, reply = self.rfile.read(size), None
        try:
            if len(body) == size:
                reply = self.server.oci.answer(self.command, self.path, self.headers, body)
        except ApiError as error:
            reply = Reply({"code": error.code, "message": error.message}, status=error.status)
        if reply is None:
            self.close_connection = True
            return
        is_raw = isinstance(reply.body, bytes)
        data = reply.body if is_raw else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        self.send_header("Content-Type", "application/octet-stream" if is_raw else "application/json")
        for name, value in {
            "opc-request-id": uuid.uuid4(),
            "Content-Length": len(data),
            **reply.headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # tests kill clients on purpose
            super().handle_error(request, client_address)
