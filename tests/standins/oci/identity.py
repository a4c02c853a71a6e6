"""Generated credentials of three kinds, and the check of a request's signature."""

import base64
import hashlib
import re
import time
from email.utils import parsedate_to_datetime

import jwt
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from .protocol import COMPARTMENT, REGION, TENANCY, USER, ApiError

KINDS = ("api_key", "security_token", "resource_principal")
_CLOCK_SKEW = 300


class Identity:
    def __init__(self, folder):
        folder.mkdir(parents=True)
        self._folder, self._keys, self._signers = folder, {}, {}
        for name in (*KINDS, "stranger"):
            key = self._keys[name] = rsa.generate_private_key(65537, 2048)
            form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            (folder / f"{name}.pem").write_bytes(key.private_bytes(*form))
        form = serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
        self._fingerprint = (
            hashlib.md5(self._keys["api_key"].public_key().public_bytes(*form)).digest().hex(":")
        )
        self._signers[f"{TENANCY}/{USER}/{self._fingerprint}"] = "api_key", float("inf")
        self.config_file = folder / "config"
        self.config_file.write_text(self._profiles())

    def resource_principal(self):
        """Returns the variables of a notebook session or a job run, which need no metadata service."""
        return {
            "OCI_RESOURCE_PRINCIPAL_VERSION": "2.2",
            "OCI_RESOURCE_PRINCIPAL_RPST": self._token("resource_principal", 86400),
            "OCI_RESOURCE_PRINCIPAL_PRIVATE_PEM": str(self._folder / "resource_principal.pem"),
            "OCI_RESOURCE_PRINCIPAL_REGION": REGION,
        }

    def check(self, method, target, headers, body, signs_body):
        """Checks the request's signature, and returns the kind of its credentials."""
        try:
            fields = dict(re.findall(r'(\w+)="([^"]*)"', headers["authorization"] or ""))
            kind, expiry = self._signers[fields["keyId"]]
            signed, needed = fields["headers"].lower().split(), {"date", "(request-target)", "host"}
            if signs_body:
                needed |= {"content-length", "content-type", "x-content-sha256"}
            digest = base64.b64encode(hashlib.sha256(body).digest()).decode()
            if (
                needed - set(signed)
                or headers.get("x-content-sha256", digest) != digest
                or abs(parsedate_to_datetime(headers["date"]).timestamp() - time.time()) > _CLOCK_SKEW
                or expiry < time.time()
            ):
                raise InvalidSignature
            values = {name: headers[name] for name in signed} | {
                "(request-target)": f"{method.lower()} {target}"
            }
            text = "\n".join(f"{name}: {values[name]}" for name in signed).encode()
            public = self._keys[kind].public_key()
            public.verify(base64.b64decode(fields["signature"]), text, padding.PKCS1v15(), hashes.SHA256())
        except (KeyError, ValueError, InvalidSignature):
            said = "The required information to complete authentication was not provided or was incorrect."
            raise ApiError(401, "NotAuthenticated", said) from None
        return kind

    def _token(self, kind, lifetime):
        now = int(time.time())
        claims = {"sub": USER, "tenant": TENANCY, "res_tenant": TENANCY, "res_compartment": COMPARTMENT}
        token = jwt.encode({**claims, "iat": now - 7200, "exp": now + lifetime}, self._keys[kind], "RS256")
        self._signers[f"ST${token}"] = kind, now + lifetime
        return token

    def _profiles(self):
        for name, lifetime in {"fresh": 86400, "expired": -60}.items():
            (self._folder / name).write_text(self._token("security_token", lifetime))
        common = {"tenancy": TENANCY, "region": REGION, "fingerprint": self._fingerprint}
        session = {**common, "key_file": self._folder / "security_token.pem"}
        profiles = {
            "DEFAULT": {**common, "user": USER, "key_file": self._folder / "api_key.pem"},
            "WRONG_KEY": {"key_file": self._folder / "stranger.pem"},
            "SESSION": {**session, "security_token_file": self._folder / "fresh"},
            "EXPIRED": {**session, "security_token_file": self._folder / "expired"},
        }
        return "".join(
            f"[{name}]\n" + "".join(f"{key}={value}\n" for key, value in profile.items())
            for name, profile in profiles.items()
        )
