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

    def __call__(self, values: tf.Tensor, rate: float) -> tf.Tensor:
        if self._seed is None or rate == 0:
            return values
        self._uses += 1
        # Drawn in float32: bfloat16 has too few values below 1 to hit the rate.
        kept = tf.random.stateless_uniform(tf.shape(values), self._seed + tf.constant([0, self._uses])) >= rate
        return values * (tf.cast(kept, values.dtype) * (1 / (1 - rate)))
