"""The error for mistakes that the caller can fix."""

from collections.abc import Iterable


class InputError(ValueError):
    """Says what was found, where, and what to do. The command line prints it without a traceback."""


class RowError(InputError):
    """A mistake in one row of the caller's data. Whoever read the rows from a file can name the line."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(f"row {row}: {problem}")
        self.row, self.problem = row, problem


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest
