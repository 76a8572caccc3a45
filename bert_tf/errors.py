"""What we tell the caller: errors that they can fix, the log, and their own text as a message shows it."""

import contextlib
import logging
import re
from collections.abc import Iterable, Iterator

log = logging.getLogger("bert_tf")

# Control characters, line breaks, overrides of the writing direction, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class InputError(ValueError):
    """Says what was found, where, and what to do. The command line prints it without a traceback."""

    def __init__(self, message: str) -> None:
        super().__init__("\n".join(map(printable, message.split("\n"))))


class RowError(InputError):
    """A mistake in one row of the caller's data. Whoever read the rows from a file can name the line."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(f"row {row}: {printable(problem)}")
        self.row, self.problem = row, printable(problem)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For work that would only repeat what has been logged."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def printable(value: object) -> str:
    """Spell out the characters that would steer a terminal, start a line in a log or break an SVG file."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def quoted(value: object, limit: int = 40) -> str:
    text = str(value)
    return f'"{printable(text[:limit])}{"..." * (len(text) > limit)}"'


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    shown = list(names)
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(map(printable, shown[:limit])) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
