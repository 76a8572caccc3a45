"""A client for TF Serving's REST and gRPC, and an embedded server that speaks both."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .client import Client as Client
    from .status import RequestError as RequestError

# Names load on first use, so that `bert-tf --help` reads the server's flags without NumPy and gRPC.
_HOMES = {"Client": ".client", "RequestError": ".status"}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
