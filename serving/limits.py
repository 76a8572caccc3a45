"""The limits on requests."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from .status import RequestError

MAX_REQUEST_BYTES = 32 * 2**20
MAX_HELD_BYTES = 256 * 2**20  # Of all the requests in the server together.
MAX_ROWS = 10_000
MAX_AXES = 16
MAX_TEXT_BYTES = 8 * 2**20
MAX_PADDED_BYTES = 256 * 2**20


@dataclasses.dataclass(frozen=True)
class Size:
    rows: int
    row_bytes: int  # Of a row that is padded to the longest string, as a graph pads its tokens.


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
