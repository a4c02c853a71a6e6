"""A stand-in for Vertex AI and the services around it, for the real SDKs to talk to on loopback.

It follows the documentation and the SDKs' source, and has not been compared with the real service.
"""

from .server import Vertex

__all__ = ["Vertex"]
