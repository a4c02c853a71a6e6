"""A stand-in for OCI Data Science and the services around it, for the real SDK to talk to on loopback.

It follows the documentation and the SDK's source, and has not been compared with the real service.
"""

from .server import Oci

__all__ = ["Oci"]
