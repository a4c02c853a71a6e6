"""Stands in for the proxies between a user and a dashboard or the API, on loopback."""

import contextlib
import http.client
import json
import re
import ssl
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Call:
    method: str
    path: str
    headers: dict  # by lowercase names
    body: bytes

    def without(self, header):
        return Call(self.method, self.path, {k: v for k, v in self.headers.items() if k != header}, self.body)


class Server:
    """Serves requests, with a control plane's TLS if it is given one.

    `answer` returns a status and a body, or None to close the connection.
    """

    def __init__(self, answer, plane=None):
        self.calls = calls = []

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def serve(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                call = Call(self.command, self.path, {k.lower(): v for k, v in self.headers.items()}, body)
                calls.append(Call(call.method, call.path, call.headers, b""))
                if not (reply := answer(call)):
                    self.close_connection = True
                    return
                self.send_response(reply[0])
                self.send_header("Content-Length", str(len(reply[1])))
                self.end_headers()
                self.wfile.write(reply[1])

            do_GET = do_PUT = do_POST = do_DELETE = do_PATCH = serve

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *arguments: None  # clients disconnect, and distrust certificates
        if plane:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(plane.certificate, plane.key)
            self._server.socket = context.wrap_socket(
                self._server.socket, server_side=True, do_handshake_on_connect=False
            )
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"{'https' if plane else 'http'}://{self.host}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def empty_dashboard(call):
    """Answers as a dashboard with no jobs, for tests that need no Ray."""
    known = {"/api/version": {"version": "4", "ray_version": "2.58.0"}, "/api/jobs/": []}
    found = next((answer for path, answer in known.items() if call.path.endswith(path)), None)
    return (404, b"") if found is None else (200, json.dumps(found).encode())


def relay_to(url):
    def answer(call):
        connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)
        with contextlib.closing(connection), contextlib.suppress(OSError):
            connection.request(call.method, call.path, call.body, call.without("accept-encoding").headers)
            reply = connection.getresponse()
            return reply.status, reply.read()
        return 503, b"Application is not available"

    return answer


class Gateways:
    """`router` is OpenShift's, with a login proxy. `api` passes all on to the real API server.

    That one proxies to no address on loopback. So once it has authorised such a call, `api` makes it.
    """

    def __init__(self, plane, dashboards):
        self._plane, self._dashboards = plane, dashboards
        self.lose_reply_to = None  # a pattern for the path of one POST
        self.before_reply = lambda call: None  # which may hold it back
        self.tokens_have_expired = False
        self.unknown_fields = ()  # of a spec, which the schema of an older KubeRay would drop
        self.router = Server(self._losing(self._route), plane)
        self.api = Server(self._losing(self._pass_on), plane)

    def close(self):
        self.router.close()
        self.api.close()

    def _losing(self, answer):
        def lossy(call):
            reply = answer(call)
            self.before_reply(call)
            if call.method == "POST" and self.lose_reply_to and re.search(self.lose_reply_to, call.path):
                self.lose_reply_to = None
                return None
            return reply

        return lossy

    def _route(self, call):
        if call.headers.get("authorization", "").removeprefix("Bearer ") not in self._plane.tokens.values():
            return 403, b"<html>Log in with OpenShift</html>"
        return self._to_dashboard(call, *re.fullmatch(r"/ray/([^/]+)/([^/]+)(.*)", call.path).groups())

    def _pass_on(self, call):
        proxied = re.fullmatch(r"/api/v1/namespaces/([^/]+)/services/(.+?)-head-svc:\w+/proxy(.*)", call.path)
        headers = call.without("content-length").without("accept-encoding").without("host").headers
        if self.tokens_have_expired:  # the API server's file of tokens can't change while it runs
            headers["authorization"] = "Bearer expired"
        body = None if proxied else call.body
        if body and self.unknown_fields and call.path.endswith(("/rayjobs", "/rayclusters")):
            sent = json.loads(body)
            sent["spec"] = {key: sent["spec"][key] for key in sent["spec"] if key not in self.unknown_fields}
            body = json.dumps(sent)
        reply = self._plane.pool.request(call.method, self._plane.server + call.path, body, headers=headers)
        if proxied and reply.status not in (401, 403):
            return self._to_dashboard(call, *proxied.groups())
        return reply.status, reply.data

    def _to_dashboard(self, call, namespace, cluster, path):
        if not (answer := self._dashboards.get((namespace, cluster))):
            return 503, b"Application is not available"
        return answer(Call(call.method, path, call.without("authorization").headers, call.body))
