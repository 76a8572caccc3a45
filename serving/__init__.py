"""A client for TF Serving's REST and gRPC, and an embedded server that speaks both."""

from typing import TYPE_CHECKING

from bert_tf import lazy_names

if TYPE_CHECKING:
    from .client import Client as Client
    from .protocol import RequestError as RequestError

_HOMES = {"Client": "client", "RequestError": "protocol"}
__all__ = list(_HOMES)
__getattr__ = lazy_names(__name__, _HOMES)
