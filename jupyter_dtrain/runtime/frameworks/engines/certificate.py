"""A TLS key and self-signed certificate that depend on a secret alone.

So nodes that share the secret each make the same pair, and nothing need cross the network. The standard
library can use a certificate but not make one, hence this: ECDSA on P-256, with one signature, made once.
"""

from __future__ import annotations

import base64
import hashlib
import hmac

Point = tuple[int, int]

_PRIME = 2**256 - 2**224 + 2**192 + 2**96 - 1
_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
_GENERATOR = (
    0x6B17D1F2E12C4247F8BCE6E563A440F277037D812DEB33A0F4A13945D898C296,
    0x4FE342E2FE1A7F9B8EE7EB4A7C0F9E162BCE33576B315ECECBB6406837BF51F5,
)

_INTEGER, _BITS, _BYTES, _TEXT, _UTC_TIME, _TIME, _SEQUENCE, _SET, _FIRST = 2, 3, 4, 12, 23, 24, 48, 49, 160
_EC_KEY = bytes.fromhex("06072a8648ce3d0201")
_P256 = bytes.fromhex("06082a8648ce3d030107")
_ECDSA_WITH_SHA256 = bytes.fromhex("300a06082a8648ce3d040302")
_COMMON_NAME = bytes.fromhex("0603550403")


def key_and_certificate(secret: str) -> str:
    """Both in one PEM text. The certificate is also its own authority."""
    private = _scalar(secret.encode(), b"key")
    x, y = _multiple(private)
    public = _der(_BITS, b"\0\4", x.to_bytes(32, "big"), y.to_bytes(32, "big"))
    name = _der(_SEQUENCE, _der(_SET, _der(_SEQUENCE, _COMMON_NAME, _der(_TEXT, b"dtrain job"))))
    always = _der(_SEQUENCE, _der(_UTC_TIME, b"000101000000Z"), _der(_TIME, b"99991231235959Z"))
    subject_key = _der(_SEQUENCE, _der(_SEQUENCE, _EC_KEY, _P256), public)
    signed = _der(_SEQUENCE, _integer(1), _ECDSA_WITH_SHA256, name, always, name, subject_key)
    certificate = _der(_SEQUENCE, signed, _ECDSA_WITH_SHA256, _der(_BITS, b"\0", _signature(private, signed)))
    key = _der(_SEQUENCE, _integer(1), _der(_BYTES, private.to_bytes(32, "big")), _der(_FIRST, _P256))
    return _pem("EC PRIVATE KEY", key) + _pem("CERTIFICATE", certificate)


def _signature(private: int, message: bytes) -> bytes:
    nonce = _scalar(private.to_bytes(32, "big"), message)
    digest = int.from_bytes(hashlib.sha256(message).digest(), "big")
    r = _multiple(nonce)[0] % _ORDER
    s = pow(nonce, -1, _ORDER) * (digest + r * private) % _ORDER
    return _der(_SEQUENCE, _integer(r), _integer(s))


def _scalar(key: bytes, purpose: bytes) -> int:
    """Twice as many bits as are kept, so that the remainder has no bias."""
    return int.from_bytes(hmac.digest(key, purpose, "sha512"), "big") % (_ORDER - 1) + 1


def _multiple(scalar: int) -> Point:
    point = _GENERATOR
    for bit in f"{scalar:b}"[1:]:
        point = _sum(point, point)
        if bit == "1":
            point = _sum(point, _GENERATOR)
    return point


def _sum(one: Point, other: Point) -> Point:
    (x1, y1), (x2, y2) = one, other
    rise, run = (3 * x1 * x1 - 3, 2 * y1) if one == other else (y2 - y1, x2 - x1)
    slope = rise * pow(run, -1, _PRIME) % _PRIME
    x = (slope * slope - x1 - x2) % _PRIME
    return x, (slope * (x1 - x) - y1) % _PRIME


def _integer(value: int) -> bytes:
    return _der(_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, "big"))


def _der(tag: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    length = len(body).to_bytes((len(body).bit_length() + 7) // 8, "big")
    return bytes([tag, *([128 + len(length)] if len(body) > 127 else [])]) + length + body


def _pem(kind: str, data: bytes) -> str:
    text = base64.b64encode(data).decode()
    lines = [text[start : start + 64] for start in range(0, len(text), 64)]
    return "\n".join([f"-----BEGIN {kind}-----", *lines, f"-----END {kind}-----\n"])
