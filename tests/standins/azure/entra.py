"""One tenant with one service principal, and the tokens that it gets."""

import os
import time
import uuid
from urllib.parse import parse_qsl

import jwt

from .protocol import Fault, Reply


class Entra:
    def __init__(self):
        self.tenant, self.client_id = str(uuid.uuid4()), str(uuid.uuid4())
        self.client_secret, self._key = os.urandom(16).hex(), os.urandom(32)

    def token(self, audience, seconds=3600, role="Contributor"):
        claims = {"aud": audience, "tid": self.tenant, "oid": self.client_id, "role": role}
        return jwt.encode({**claims, "exp": int(time.time() + seconds)}, self._key)

    def claims(self, call):
        scheme, _, token = call.headers.get("Authorization", "").partition(" ")
        if scheme != "Bearer":
            raise Fault(401, "AuthenticationFailed", "The 'Authorization' header is missing.")
        try:
            return jwt.decode(token, self._key, ["HS256"], {"verify_aud": False})
        except jwt.ExpiredSignatureError:
            raise Fault(401, "ExpiredAuthenticationToken", "The access token has expired.") from None
        except jwt.InvalidTokenError:
            raise Fault(401, "InvalidAuthenticationToken", "The access token is invalid.") from None

    def answer(self, call):
        base = f"https://{call.headers['Host']}/{self.tenant}"
        if call.path.endswith("/.well-known/openid-configuration"):
            endpoints = {
                "authorization_endpoint": f"{base}/oauth2/v2.0/authorize",
                "token_endpoint": f"{base}/oauth2/v2.0/token",
            }
            return Reply(body={"issuer": f"{base}/v2.0", **endpoints})
        form = dict(parse_qsl(call.body.decode()))
        if (form.get("client_id"), form.get("client_secret")) != (self.client_id, self.client_secret):
            why = "AADSTS7000215: Invalid client secret provided."
            return Reply(401, {"error": "invalid_client", "error_description": why})
        token = self.token(form["scope"].removesuffix("/.default"))
        return Reply(body={"token_type": "Bearer", "expires_in": 3600, "access_token": token})
