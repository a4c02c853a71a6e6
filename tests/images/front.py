"""A proxy for a real registry, which records requests and imitates the hosted registries' quirks."""

import contextlib
import http.client
import re
from dataclasses import dataclass, field

from tests.standins.registry import Handler, serving


@dataclass
class Front:
    host: str = ""
    relative_locations: bool = False
    is_storing: bool = False  # as Docker's registry is, for a moment, with a blob that is on its way
    declines_mounts: bool = False
    storage: str = ""  # a host to which downloads are redirected
    outage: int = 0  # the status with which everything is answered
    login: str = ""  # what it adds to each request, as a storage service needs none from the client
    requests: list = field(default_factory=list)  # method, path and Authorization
    uploaded: int = 0
    downloaded: int = 0


@contextlib.contextmanager
def front(registry, **quirks):
    state = Front(**quirks)

    class Relay(Handler):
        def relay(self):
            body, path = self.body(), self.path
            state.requests.append((self.command, path, self.headers.get("Authorization")))
            state.uploaded += len(body)
            if state.outage:
                return self.reply(state.outage)
            if state.is_storing and self.command == "HEAD" and "/blobs/" in path:
                return self.reply(500)
            if state.storage and self.command == "GET" and "/blobs/sha256" in path:
                return self.reply(307, headers={"Location": f"http://{state.storage}{path}"})
            if state.declines_mounts and "mount=" in path:
                path = path.partition("?")[0]
            with contextlib.closing(http.client.HTTPConnection(registry)) as behind:
                login = {"Authorization": state.login} if state.login else {}
                behind.request(self.command, path, body, {**self.headers, **login})
                response = behind.getresponse()
                answer, headers = response.read(), dict(response.headers)
            state.downloaded += len(answer)
            headers.pop("Transfer-Encoding", None)
            if state.relative_locations and "Location" in headers:
                headers["Location"] = re.sub(r"^http://[^/]+", "", headers["Location"])
            return self.reply(response.status, answer, headers)

        do_GET = do_HEAD = do_POST = do_PUT = relay

    with serving(Relay) as state.host:
        yield state
