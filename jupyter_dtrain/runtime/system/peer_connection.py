"""Connects two agents: messages are JSON lines, with a heartbeat, after both have proved the job's token."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

from .processes import in_background

Message = dict[str, Any]

_LONGEST_MESSAGE = 1 << 20
_LONGEST_GREETING = 256
_GREETING_SECONDS = 10


class PeerConnection:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()
        self.close_reason = "closed its connection"
        self.fell_silent = False  # unlike a closed connection, silence may be this side's fault

    @property
    def own_address(self) -> str:
        if self._connection.family == socket.AF_UNIX:
            return "127.0.0.1"
        # A listener for both families shows an IPv4 address in IPv6's form.
        return str(self._connection.getsockname()[0]).removeprefix("::ffff:")

    def authenticate(self, token: str, node: int) -> int | None:
        """Proves that both sides hold the token, without sending it. Returns the peer's node, or None."""
        import hmac  # loads OpenSSL, which a job with one node does not need

        def proof(challenge: object, prover: object) -> str:
            return hmac.new(token.encode(), f"{challenge}/{prover}".encode(), "sha256").hexdigest()

        self._connection.settimeout(_GREETING_SECONDS)
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        challenge = os.urandom(16).hex()
        try:
            self.send("challenge", challenge=challenge)
            theirs = json.loads(self._lines.readline(_LONGEST_GREETING))["challenge"]
            self.send("proof", node=node, proof=proof(theirs, node))
            reply = json.loads(self._lines.readline(_LONGEST_GREETING))
            # A peer that claims our own number could be replaying our proof.
            if reply["node"] != node and hmac.compare_digest(reply["proof"], proof(challenge, reply["node"])):
                return int(reply["node"]) if isinstance(reply["node"], int) else None
        except (OSError, ValueError, KeyError, TypeError):
            pass
        return None

    def send(self, kind: str, **fields: Any) -> bool:
        try:
            with self._sending:
                self._connection.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")
        except socket.timeout:  # half a line may have been sent, and no later send should wait as long
            self.close_reason = "took no more messages"
            self.close()
            return False
        except OSError:
            return False
        return True

    def messages(self, silence: float) -> Iterator[Message]:
        """Yields messages until the peer is gone or silent for `silence` seconds, and sets `close_reason`."""
        self._connection.settimeout(silence)
        in_background(self._beat, silence / 6)
        try:
            while line := self._lines.readline(_LONGEST_MESSAGE):
                yield json.loads(line)
        except socket.timeout:
            self.fell_silent = True
            self.close_reason = f"was silent for {silence:g} s"
        except (OSError, ValueError):
            pass
        self.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()

    def _beat(self, interval: float) -> None:
        while self.send("heartbeat"):
            time.sleep(interval)
