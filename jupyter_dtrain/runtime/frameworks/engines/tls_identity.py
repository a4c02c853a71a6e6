"""Makes the TLS key and certificate that admit a process to a job's Dask cluster.

This needs the `cryptography` package, which nodes may lack. So the submitting machine makes the identity,
and it travels with the job's secrets. Only an export, which holds no secret, derives it on its nodes.
"""

from __future__ import annotations

import os
from datetime import datetime
from pathlib import Path

from ...protocol.launch import IDENTITY_VARIABLE, Launch
from ...system.files import write_atomically


def identity_variables(launch: Launch) -> dict[str, str]:
    """Returns a new identity as a secret for the agents, or nothing if they form no Dask cluster."""
    if launch.forms_cluster and launch.framework == "dask":
        return {IDENTITY_VARIABLE: key_and_certificate(os.urandom(32).hex())}
    return {}


def write_identity(path: Path, secret: str) -> str:
    """Writes the identity that follows from the secret to an owner-only file, and returns its path."""
    write_atomically(path, key_and_certificate(secret))
    return str(path)


def key_and_certificate(secret: str) -> str:
    """Returns a private key and its self-signed certificate, which is also the authority, as one PEM text.

    The text depends only on the secret, so an export's nodes get the same identity without exchanging it.
    """
    import hashlib  # every follower imports this module, and OpenSSL would add 4 MiB to it

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    number = int.from_bytes(hashlib.sha256(secret.encode()).digest(), "big") >> 1  # below the curve's order
    key = ec.derive_private_key(number, ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "dtrain job")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(1)
        .not_valid_before(datetime(2000, 1, 1))  # always valid, whatever a node's clock says
        .not_valid_after(datetime(9999, 12, 31))
        .sign(key, hashes.SHA256(), ecdsa_deterministic=True)
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return (private + certificate.public_bytes(Encoding.PEM)).decode()
