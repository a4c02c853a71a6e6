"""What blob containers and file shares have in common: accounts, who may come in, and reading.

Each container or share is a folder, so that a job can have it as a mount.
"""

import base64
import datetime
import hmac
import os
import re
import threading
import time
from email.utils import formatdate
from urllib.parse import urlencode
from xml.sax.saxutils import escape

from .protocol import Fault, Reply, require

PAGE = 50  # far below Azure's 5,000, so that tests meet a second page
_SIGNED_HEADERS = (
    *("Content-Encoding", "Content-Language", "Content-Length", "Content-MD5", "Content-Type", "Date"),
    *("If-Modified-Since", "If-Match", "If-None-Match", "If-Unmodified-Since", "Range"),
)


def etag(stat):
    return f'"0x{stat.st_mtime_ns:X}{stat.st_size:X}"'


def stamps(stat):
    return {"ETag": etag(stat), "Last-Modified": formatdate(stat.st_mtime, usegmt=True)}


def elements(values):
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in values.items())


def xml(text, status=200, headers=None):
    body = f'<?xml version="1.0" encoding="utf-8"?>{text}'.encode()
    return Reply(status, body, {"Content-Type": "application/xml", **(headers or {})})


def page_of(names, query):
    """Returns the names on this page, and the marker of the next."""
    first = bytes.fromhex(query.get("marker", "")).decode()
    names = sorted(name for name in names if name >= first and name.startswith(query.get("prefix", "")))
    size = min(PAGE, int(query.get("maxresults", PAGE)))
    return names[:size], "".join(names[size : size + 1]).encode().hex()


def byte_range(call):
    asked = re.fullmatch(
        r"bytes=(\d+)-(\d*)", call.headers.get("x-ms-range") or call.headers.get("Range", "")
    )
    return asked and (int(asked[1]), int(asked[2]) if asked[2] else None)


class Service:
    """Serves containers or shares. A subclass has `kind`, `unit` and `serve(call, folder, name)`."""

    def __init__(self, root, keys, entra):
        self.root, self.keys, self.entra = root, keys, entra
        self.refused = []  # error codes
        self._ahead, self._lock = 0, threading.Lock()

    def make(self, account, name):
        (self.root / account / name).mkdir(parents=True, exist_ok=True)
        return self.root / account / name

    def sign(self, account, name, permissions="racwdl", seconds=3600):
        """Returns a shared access signature for one container or share."""
        expiry = datetime.datetime.fromtimestamp(time.time() + self._ahead + seconds, datetime.UTC)
        fields = {"sv": "2025-01-05", "sr": self.unit[0].lower(), "sp": permissions, "se": f"{expiry:%FT%TZ}"}
        return urlencode({**fields, "sig": self._signature(account, name, fields)})

    def let_an_hour_pass(self):
        self._ahead += 3601

    def answer(self, call):
        account, unit, name = [*call.path[1:].split("/", 2), "", ""][:3]
        try:
            require(account in self.keys, "There is no such account.", "AccountNotFound", 404)
            self._authorize(call, account, unit, name)
            named = re.fullmatch(r"(?=.{3,63}$)[a-z0-9]+(-[a-z0-9]+)*", unit) and len(name) <= 1024
            require(named and ".." not in name.split("/"), "The name is not valid.", "InvalidResourceName")
            folder = self.root / account / unit
            missing = f"The specified {self.unit.lower()} does not exist."
            require(folder.is_dir(), missing, f"{self.unit}NotFound", 404)
            if call.query.get("restype") == self.unit.lower() and "comp" not in call.query:
                require(call.method in ("GET", "HEAD"), "Not in this stand-in.", "UnsupportedHttpVerb", 405)
                return Reply(headers=stamps(folder.stat()))
            with self._lock:
                return self.serve(call, folder, name)
        except Fault as fault:
            self.refused.append(fault.code)
            told = elements({"Code": fault.code, "Message": fault.message})
            return xml(
                f"<Error>{told}</Error>", fault.status, {"x-ms-error-code": fault.code, **fault.headers}
            )

    def read(self, call, file, headers):
        stat = os.fstat(file.fileno())
        self.check_conditions(call, stat)
        headers = {**stamps(stat), "Content-Type": "application/octet-stream", **headers}
        if call.method == "HEAD":
            return Reply(headers={**headers, "Content-Length": stat.st_size})
        if not (asked := byte_range(call)):
            return Reply(200, file.read(stat.st_size), headers)
        first, last = asked[0], min(stat.st_size - 1, stat.st_size if asked[1] is None else asked[1])
        if first >= stat.st_size:
            raise Fault(416, "InvalidRange", "No such range.", {"Content-Range": f"bytes */{stat.st_size}"})
        if whole := headers.pop("Content-MD5", None):
            headers[self.whole_md5] = whole
        headers["Content-Range"] = f"bytes {first}-{last}/{stat.st_size}"
        return Reply(206, os.pread(file.fileno(), last + 1 - first, first), headers)

    def check_conditions(self, call, stat):
        wanted = call.headers.get("If-Match", "*").strip('"')
        same = wanted == "*" or (stat and wanted == etag(stat).strip('"'))
        require(same, "The condition in the request's headers is not met.", "ConditionNotMet", 412)

    def _authorize(self, call, account, unit, name):
        given = call.headers.get("Authorization", "")
        if "sig" in call.query:
            self._check_signature(call, account, unit, name)
        elif given.startswith("SharedKey "):
            expected = f"SharedKey {account}:{self._mac(account, _string_to_sign(call, account))}"
            require(given == expected, "The request's MAC signature is wrong.", "AuthenticationFailed", 403)
        else:
            require(given, "The request has no credentials.", "NoAuthenticationInformation", 401)
            for_storage = self.entra.claims(call)["aud"].rstrip("/") == "https://storage.azure.com"
            require(for_storage, "The token is for another audience.", "InvalidAuthenticationInfo", 401)
            intent = self.kind == "blob" or call.headers.get("x-ms-file-request-intent") == "backup"
            require(intent, "x-ms-file-request-intent is missing.", "MissingRequiredHeader")

    def _check_signature(self, call, account, unit, name):
        query = call.query
        right = query["sig"] == self._signature(account, unit, query)
        require(right, "Signature did not match.", "AuthenticationFailed", 403)
        fresh = datetime.datetime.fromisoformat(query["se"]).timestamp() > time.time() + self._ahead
        require(fresh, "Signature not valid in the specified time frame.", "AuthenticationFailed", 403)
        # A service's signature covers what is in a container or share, and not that itself.
        listing = query.get("comp") == "list"
        inside = name or listing or query.get("restype") == "directory"
        require(inside, "This request is not authorized.", "AuthorizationFailure", 403)
        needed = "l" if listing else {"PUT": "w", "DELETE": "d"}.get(call.method, "r")
        require(needed in query["sp"], "The signature forbids this.", "AuthorizationPermissionMismatch", 403)

    def _signature(self, account, name, fields):
        signed = [fields.get("sp", ""), fields.get("se", ""), f"/{self.kind}/{account}/{name}"]
        return self._mac(account, "\n".join(signed))

    def _mac(self, account, text):
        key = base64.b64decode(self.keys[account])
        return base64.b64encode(hmac.digest(key, text.encode(), "sha256")).decode()


def _string_to_sign(call, account):
    standard = [call.headers.get(name, "") for name in _SIGNED_HEADERS]
    if standard[2] == "0":
        standard[2] = ""
    own = {name.lower(): value for name, value in call.headers.items() if name.lower().startswith("x-ms-")}
    headers = [f"{name}:{own[name]}" for name in sorted(own, key=lambda name: name.replace("-", ""))]
    query = [f"{name.lower()}:{value}" for name, value in sorted(call.query.items())]
    return "\n".join([call.method, *standard, *headers, f"/{account}{call.raw_path}", *query])
