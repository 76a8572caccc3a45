"""Shapes batches of tokens for the encoder. Features are `[batch, length]` tensors, padded on the right."""

from collections.abc import Callable

import tensorflow as tf

Features = dict[str, tf.Tensor]

# A group's size bounds memory. A group also ends once its padding would cost attention about as much
# as a further pass through the weights.
_GROUP_TOKENS = 4096
_GROUP_PADDED_SCORES = 2**17
_STATIC_WIDTH_STEP = 32


def encoder_inputs(tokenized: Features) -> Features:
    return {name: tokenized[name] for name in ("token_ids", "segment_ids", "padding_mask")}


def in_length_groups(function: Callable[[Features], tf.Tensor], features: Features, size: int) -> tf.Tensor:
    """Apply `function`, which returns `[rows, size]`, to groups of rows of similar length, and restore their order."""
    lengths = tf.reduce_sum(tf.cast(features["padding_mask"], tf.int32), axis=1)
    lengths, order = tf.math.top_k(lengths, tf.size(lengths))

    def run_group(done: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        waiting, width = lengths[done : done + _GROUP_TOKENS], lengths[done]
        fits = (tf.cumsum(waiting) <= _GROUP_TOKENS) & (tf.cumsum(width**2 - waiting**2) <= _GROUP_PADDED_SCORES)
        end = done + tf.maximum(tf.reduce_sum(tf.cast(fits, tf.int32)), 1)
        group = {name: tf.gather(values, order[done:end])[:, :width] for name, values in features.items()}
        return end, tf.concat([outputs, function(group)], axis=0)

    _, outputs = tf.while_loop(
        lambda done, _: done < tf.size(order),
        run_group,
        (0, tf.zeros([0, size])),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, size])),
        parallel_iterations=1,
    )
    return tf.gather(outputs, tf.math.invert_permutation(order))


def with_static_width(features: Features) -> Features:
    """Pad to one of a few widths, since XLA compiles anew for each shape."""
    extra = -tf.shape(features["padding_mask"])[1] % _STATIC_WIDTH_STEP
    return {name: tf.pad(values, [[0, 0], [0, extra]]) for name, values in features.items()}
