"""A stand-in for Azure ML, Entra and Azure Storage, for the real SDKs to talk to on loopback.

It follows the documentation and the SDKs' source, and has not been compared with the real service.
The wording of its errors is its own.
"""

from .server import Azure

__all__ = ["Azure"]
