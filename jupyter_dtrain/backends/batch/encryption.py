"""Encrypts a job's secrets for staging. Nodes run this too, so it needs only the standard library.

The standard library has no cipher, so the keystream is SHAKE-256 of key and nonce. Its start keys an HMAC.
"""

from __future__ import annotations

import hashlib
import hmac
import json
import os
from collections.abc import Mapping

_BYTES = 32  # the length of a key, a nonce and a signature
_BLOCK = 1024  # the file's size is a multiple of this, so it does not tell a password's length


def new_key() -> str:
    return os.urandom(_BYTES).hex()


def encrypt(values: Mapping[str, str], key: str) -> bytes:
    nonce, plain = os.urandom(_BYTES), json.dumps(values).encode()
    signing_key, ciphertext = _apply_keystream(
        key, nonce, plain + b" " * (-(len(plain) + 2 * _BYTES) % _BLOCK)
    )
    return nonce + hmac.digest(signing_key, ciphertext, "sha256") + ciphertext


def decrypt(content: bytes, key: str) -> dict[str, str]:
    """Returns the values. Raises `ValueError` for a wrong key, or for content that has been altered."""
    nonce, signature, ciphertext = content[:_BYTES], content[_BYTES : 2 * _BYTES], content[2 * _BYTES :]
    signing_key, plain = _apply_keystream(key, nonce, ciphertext)
    if not hmac.compare_digest(signature, hmac.digest(signing_key, ciphertext, "sha256")):
        raise ValueError("the key does not fit")
    return dict(json.loads(plain))


def _apply_keystream(key: str, nonce: bytes, data: bytes) -> tuple[bytes, bytes]:
    stream = hashlib.shake_256(bytes.fromhex(key) + nonce).digest(_BYTES + len(data))
    return stream[:_BYTES], bytes(byte ^ stream[place] for place, byte in enumerate(data, _BYTES))
