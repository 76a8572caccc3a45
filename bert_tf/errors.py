"""The error for mistakes that the caller can fix."""

from collections.abc import Iterable


class InputError(ValueError):
    """Says what was found, where, and what to do. The command line prints it without a traceback."""


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest
