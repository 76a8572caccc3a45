"""Keeps what a teacher says about each row, since asking it takes most of a step and every epoch asks the same."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tqdm
from absl import logging

from bert_tf.data.batching import Features, mapped

MAX_BYTES = 2 * 2**30


def with_remembered(
    batches: tf.data.Dataset, teach: Callable[[Features], Features], once: tf.data.Dataset, rows: int, width: int
) -> tf.data.Dataset:
    """Add `teach`'s outputs to the features of `batches`, if they fit in memory. `once` has each of the `rows` once."""
    function = tf.function(teach, [once.element_spec[0]], autograph=False)
    keys, done, kept = np.empty(rows, np.int64), 0, dict[str, np.ndarray]()
    for features, *_ in tqdm.tqdm(once, unit=" batches", leave=False, disable=None, delay=2):
        outputs = {name: values.numpy() for name, values in function(features).items()}
        if not kept:
            if rows * sum(values[0].nbytes for values in outputs.values()) > MAX_BYTES:
                return batches
            logging.info("The teacher reads the %d examples once, for all epochs.", rows)
            kept = {name: np.empty((rows, *values.shape[1:]), values.dtype) for name, values in outputs.items()}
        places = slice(done, done := done + len(features["token_ids"]))
        keys[places] = _fingerprints(features, width)
        for name, values in outputs.items():
            kept[name][places] = values
    keys, firsts = np.unique(keys, return_index=True)

    def recall(fingerprints: np.ndarray) -> list[np.ndarray]:
        return [values[firsts[np.searchsorted(keys, fingerprints)]] for values in kept.values()]

    def add(features: Features, *rest: tf.Tensor) -> tuple[Any, ...]:
        # In NumPy, because tf.data would copy a tensor of this size into its graph.
        found = tf.numpy_function(recall, [_fingerprints(features, width)], [each.dtype for each in kept.values()])
        shaped = (tf.ensure_shape(part, [None, *kept[name].shape[1:]]) for name, part in zip(kept, found, strict=True))
        return (features | dict(zip(kept, shaped, strict=True)), *rest)

    return mapped(batches, add)


def _fingerprints(features: Features, width: int) -> tf.Tensor:
    """64 bits for each row's tokens, whatever its batch pads it to."""
    cells = tf.where(features["padding_mask"], 1 + 2 * features["token_ids"] + features["segment_ids"], 0)
    return tf.bitcast(tf.fingerprint(tf.pad(cells, [[0, 0], [0, width - tf.shape(cells)[1]]])), tf.int64)
