"""A task's outputs: tensors by name, each with a row per example."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

Answers = dict[str, tf.Tensor]


def to_numpy(answers: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Convert to arrays, with `str` in place of TensorFlow's bytes."""
    arrays = {name: np.asarray(answers[name]) for name in sorted(answers)}
    decode = np.frompyfunc(bytes.decode, 1, 1)
    return {name: decode(array) if array.dtype == object else array for name, array in arrays.items()}
