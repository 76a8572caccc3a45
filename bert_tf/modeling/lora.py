"""LoRA (Hu et al. 2021): a trainable low-rank update beside each frozen matrix of the Transformer blocks."""

from typing import Any

import keras
import tensorflow as tf

from bert_tf.modeling.layers import Dense

SCALE = 2  # The paper's alpha over the rank.


class Adapter(keras.Layer):
    def __init__(self, inputs: int, outputs: int, rank: int, seed: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        bound = inputs**-0.5
        self.down = self.add_weight((inputs, rank), keras.initializers.RandomUniform(-bound, bound, seed), name="down")
        self.up = self.add_weight((rank, outputs), "zeros", name="up")
        self.built = True

    def call(self, hidden: tf.Tensor) -> tf.Tensor:
        return tf.matmul(tf.matmul(hidden, self.down) * SCALE, self.up)

    def update(self) -> tf.Tensor:
        """What merging adds to the layer's matrix."""
        return tf.matmul(self.down, self.up) * SCALE


def add_adapter(layer: Dense, rank: int, seed: int) -> None:
    inputs, outputs = layer.kernel.shape
    # Keras refuses new weights in a built layer. Its own LoRA opens the same private lock.
    layer._tracker.unlock()
    layer.adapter = Adapter(inputs, outputs, rank, seed, dtype=layer.dtype_policy, name="adapter")
    layer._tracker.lock()
