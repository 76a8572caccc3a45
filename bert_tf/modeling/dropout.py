"""Dropout whose masks are a function of a seed, the replica and the place in the network."""

import tensorflow as tf


class Dropout:
    """The dropout of one forward pass. Without a seed it does nothing.

    Keras's layer keeps its state outside `weights` and draws the same mask on every replica.
    """

    def __init__(self, seed: tf.Tensor | None = None) -> None:
        """`seed` is two integers, such as the run's seed and the step."""
        self._seed = None
        self._uses = 0
        if seed is not None:
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            self._seed = tf.random.fold_in(tf.cast(seed, tf.int32), replica)

    @property
    def in_training(self) -> bool:
        return self._seed is not None

    def __call__(self, values: tf.Tensor, rate: float) -> tf.Tensor:
        if self._seed is None or rate == 0:
            return values
        self._uses += 1
        # A draw for each value would be a tenth of a CPU's train step. The product of an odd draw for its row and one
        # for its column, modulo 2**32, is as uniform, and independent of all others in that row or that column.
        rows, columns = tf.size(values) // tf.maximum(tf.shape(values)[-1], 1), tf.shape(values)[-1]
        seed = self._seed + tf.constant([0, self._uses])
        odd = tf.random.stateless_uniform([rows + columns], seed, None, None, tf.uint32) * 2 + 1
        kept = odd[:rows, None] * odd[rows:] >= tf.constant(int(rate * (2**32 - 1)), tf.uint32)
        return values * tf.reshape(tf.cast(kept, values.dtype) * (1 / (1 - rate)), tf.shape(values))
