"""Shapes batches of tokens for the encoder. Features are `[batch, length]` tensors, padded on the right."""

import contextlib
import contextvars
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from bert_tf.data import ragged
from bert_tf.data.size_checks import limited
from bert_tf.errors import InputError
from bert_tf.tokenization.limits import REPLY_VALUES

Features = dict[str, tf.Tensor]

TOKEN_GRIDS = ("token_ids", "segment_ids", "padding_mask")
IGNORED = -1  # The target of a token that has none.

# A group's size bounds memory. A group also ends once its padding would cost attention about as much
# as a further pass through the weights.
_GROUP_TOKENS = 4096
_GROUP_PADDED_SCORES = 2**17
_GROUP_WIDTH_STEP = 16  # Attention is faster on whole vectors, and oneDNN compiles a kernel for each width.
_STATIC_WIDTH_STEP = 32
_GROUPING = contextvars.ContextVar("grouping", default=True)


@contextlib.contextmanager
def without_length_groups() -> Iterator[None]:
    """For a runtime that has no such loop, and whose caller keeps the batches small."""
    token = _GROUPING.set(False)
    try:
        yield
    finally:
        _GROUPING.reset(token)


def in_length_groups(function: Callable[[Features], tf.Tensor], features: Features, size: int) -> tf.Tensor:
    """Apply `function` to groups of rows of similar length, and bring its outputs back into the rows' order.

    It returns `[rows, size]`; or, if the features have a `wanted` grid, `[true cells, size]`.
    """
    grids = {name: values for name, values in features.items() if name in (*TOKEN_GRIDS, "wanted")}
    if not _GROUPING.get():
        return function(grids)
    lengths = ragged.count_true(features["padding_mask"])
    counts = ragged.count_true(grids["wanted"]) if "wanted" in grids else tf.ones_like(lengths)
    lengths, order = tf.math.top_k(limited(lengths, REPLY_VALUES, [tf.reduce_sum(counts), size]), tf.size(lengths))

    def run_group(done: tf.Tensor, outputs: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        waiting, width = lengths[done : done + _GROUP_TOKENS], lengths[done]
        fits = (tf.cumsum(waiting) <= _GROUP_TOKENS) & (tf.cumsum(width**2 - waiting**2) <= _GROUP_PADDED_SCORES)
        end = done + tf.maximum(tf.reduce_sum(tf.cast(fits, tf.int32)), 1)
        group = {name: tf.gather(values, order[done:end])[:, :width] for name, values in grids.items()}
        group = {name: _widened(values, _GROUP_WIDTH_STEP) for name, values in group.items()}
        return end, outputs.write(outputs.size(), function(group))

    parts = tf.TensorArray(tf.float32, 1, dynamic_size=True, infer_shape=False, element_shape=[None, size])
    start = (0, parts.write(0, tf.zeros([0, size])))
    _, parts = tf.while_loop(lambda done, _: done < tf.size(order), run_group, start, parallel_iterations=1)
    places = tf.math.invert_permutation(order)
    if "wanted" in grids:
        places = ragged.ranges(tf.gather(ragged.row_splits(tf.gather(counts, order)), places), counts)
    return tf.gather(tf.reshape(parts.concat(), [-1, size]), places)


def mapped(elements: tf.data.Dataset, function: Callable[..., Any]) -> tf.data.Dataset:
    """`Dataset.map` without AutoGraph, which takes seconds to rewrite the tokenizer and finds nothing to do."""
    return elements.map(tf.autograph.experimental.do_not_convert(function))


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """tf.data hands on only the text of an error in its pipeline."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if ours := re.search(r"(?:Input|Row)Error: (?:row \d+: )?(.*)", error.message):
            raise InputError(ours[1]) from None
        raise


def shuffled(elements: tf.data.Dataset, seed: int | None) -> tf.data.Dataset:
    """Finite data is shuffled whole, as files are often sorted by label; the cap bounds memory."""
    if seed is None:
        return elements
    size = int(elements.cardinality())
    return elements.shuffle(min(size, 10**6) if size > 0 else 10**5, seed)


def window_batches(chunks: tf.data.Dataset, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
    """Deal the windows of `(features, targets, ...)` out into batches. Targets are a row of integers for each."""

    def trim(features: Features, targets: tf.Tensor, *weights: tf.Tensor) -> tuple[Any, ...]:
        length = tf.reduce_sum(tf.cast(features["padding_mask"], tf.int32))
        # Adding 1 lets the filler of `padded_batch`, 0, come out as IGNORED.
        return ({name: features[name][:length] for name in TOKEN_GRIDS}, targets[:length] - IGNORED, *weights)

    windows = chunks.unbatch().map(trim).cache()
    count = windows.reduce(tf.constant(0, tf.int64), lambda count, _: count + 1)
    batches = shuffled(windows.apply(tf.data.experimental.assert_cardinality(count)), shuffle_seed).padded_batch(
        batch_size
    )
    return batches.map(lambda features, targets, *weights: (features, targets + IGNORED, *weights))


def with_static_width(grid: tf.Tensor, filler: int = 0) -> tf.Tensor:
    """Pad to one of a few widths, since XLA compiles anew for each shape."""
    return _widened(grid, _STATIC_WIDTH_STEP, filler)


def _widened(grid: tf.Tensor, step: int, filler: int = 0) -> tf.Tensor:
    return tf.pad(grid, [[0, 0], [0, -tf.shape(grid)[1] % step]], constant_values=tf.cast(filler, grid.dtype))
