"""A signature's outputs as NumPy arrays. Nothing here imports TensorFlow, so a client can use it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


def to_numpy(answers: Mapping[str, Any]) -> Arrays:
    """Convert to arrays, with `str` in place of TensorFlow's bytes. A name that ends in `_bytes` keeps them."""
    arrays = {name: np.asarray(answers[name]) for name in sorted(answers)}
    decode = np.frompyfunc(bytes.decode, 1, 1)
    return {
        name: decode(array) if array.dtype == object and not name.endswith("_bytes") else array
        for name, array in arrays.items()
    }


def joined(parts: list[Arrays]) -> Arrays:
    """Concatenate batches, padding an output whose width varies as the graph does."""

    def join(arrays: list[np.ndarray]) -> np.ndarray:
        first, width = arrays[0], max(array.shape[1:2] for array in arrays)
        if len(arrays) == 1 or all(array.shape[1:2] == width for array in arrays):
            return first if len(arrays) == 1 else np.concatenate(arrays)
        whole = np.full(
            (sum(map(len, arrays)), *width, *first.shape[2:]), "" if first.dtype == object else 0, first.dtype
        )
        for array, end in zip(arrays, np.cumsum(list(map(len, arrays))), strict=True):
            whole[end - len(array) : end, : array.shape[1]] = array
        return whole

    return {name: join([part[name] for part in parts]) for name in parts[0]}
