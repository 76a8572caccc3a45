"""The limits on requests. Those that an export's graph has too are in `bert_tf.tokenization.limits`."""

import dataclasses
import threading
from collections.abc import Mapping

import numpy as np

from bert_tf.tokenization.limits import Limit

from .status import Code, RequestError

MAX_REQUEST_BYTES = 32 * 2**20
MAX_HELD_BYTES = 256 * 2**20  # Of all the requests in the server together.
MAX_HELD_REPLY_BYTES = 512 * 2**20
MAX_ROWS = 10_000
MAX_AXES = 16
MAX_TEXT_BYTES = 8 * 2**20
MAX_PADDED_BYTES = 256 * 2**20
STALL_SECONDS = 10  # For which a caller may send none of its request, or take none of a long reply.

# The rest are for our exports.
MAX_RUN_WORK = 2**16  # Rows times the largest `Cost.work`, in one run of the graph. Only a single row may have more.
REQUEST_VALUES = Limit("values, lists and keys", 3_000_000)  # No other thread runs while they are parsed.
LIST_BYTES = Limit("bytes in the words or choices of one row", MAX_TEXT_BYTES, "send shorter rows")
REPEATED_CONTEXT_BYTES = Limit(
    "bytes for a context times its choices", MAX_TEXT_BYTES, "export the model again, and it reads a context only once"
)

_SMALL_BYTES = 2**16


@dataclasses.dataclass(frozen=True)
class Size:
    rows: int
    row_bytes: int  # Of a row that is padded to the longest string, as a graph pads its tokens.
    row_work: int = 0  # Of the largest row, for our exports.

    def __add__(self, other: "Size") -> "Size":
        """Of the two in one batch."""
        return Size(self.rows + other.rows, max(self.row_bytes, other.row_bytes), max(self.row_work, other.row_work))


class Budget:
    """Bytes that all requests share. Small ones have a quarter more, so that large ones cannot shut them out."""

    def __init__(self, what: str, most: int) -> None:
        self._what, self._most, self._lock = what, most, threading.Lock()
        self._held: dict[object, int] = {}
        self._total = 0

    def hold(self, holder: object, size: int) -> None:
        """Raise the holder's share to `size`."""
        with self._lock:
            if (extra := size - self._held.get(holder, 0)) <= 0:
                return
            if self._total + extra > self._most + (self._most // 4 if size <= _SMALL_BYTES else 0):
                message = f"The {self._what} in the server are at their limit of {self._most} bytes; try again later"
                raise RequestError(message, Code.UNAVAILABLE)
            self._held[holder], self._total = size, self._total + extra

    def release(self, holder: object) -> None:
        with self._lock:
            self._total -= self._held.pop(holder, 0)


def check(limit: Limit, found: int) -> None:
    if found > limit.most:
        raise RequestError(f"{limit.message} {found}")


def checked_size(inputs: Mapping[str, np.ndarray]) -> Size:
    rows, row_bytes = 1, 0
    for name, values in inputs.items():
        length = max(len(values), 1) if values.ndim else 1
        if length > MAX_ROWS:
            raise RequestError(f'Input "{name}" has {length} rows, and the limit is {MAX_ROWS}')
        if values.ndim > MAX_AXES:
            raise RequestError(f'Input "{name}" is nested deeper than the limit of {MAX_AXES}')
        longest = max(map(len, values.ravel().tolist()), default=0) if values.dtype == object else values.itemsize
        if longest > MAX_TEXT_BYTES:
            raise RequestError(f'Input "{name}" has a string of {longest} bytes, and the limit is {MAX_TEXT_BYTES}')
        if values.size * longest > MAX_PADDED_BYTES:
            raise RequestError(
                f'Input "{name}" has {values.size} values of up to {longest} bytes, which multiply to more than the'
                f" limit of {MAX_PADDED_BYTES}; send fewer at a time"
            )
        rows, row_bytes = max(rows, length), row_bytes + values.size * longest // length
    return Size(rows, row_bytes)
