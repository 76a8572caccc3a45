"""LoRA (Hu et al. 2021): a trainable low-rank update beside each frozen matrix of the Transformer blocks."""

import contextlib
from collections.abc import Iterator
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
        self.merged = False
        self.built = True

    def call(self, hidden: tf.Tensor) -> tf.Tensor:
        return tf.matmul(tf.matmul(hidden, self.down) * SCALE, self.up)


def add_adapter(layer: Dense, rank: int, seed: int) -> None:
    inputs, outputs = layer.kernel.shape
    # Keras refuses new weights in a built layer. Its own LoRA opens the same private lock.
    layer._tracker.unlock()
    layer.adapter = Adapter(inputs, outputs, rank, seed, dtype=layer.dtype_policy, name="adapter")
    layer._tracker.lock()


@contextlib.contextmanager
def merged(layers: list[Dense]) -> Iterator[None]:
    """Fold the adapters into their matrices for a while. Afterwards the matrices are as they were, bit for bit."""
    adapted = [(layer.kernel, layer.kernel.numpy(), layer.adapter) for layer in layers if layer.adapter is not None]
    try:
        for kernel, _, adapter in adapted:
            kernel.assign_add(tf.matmul(adapter.down, adapter.up) * SCALE)
            adapter.merged = True
        yield
    finally:
        for kernel, original, adapter in adapted:
            kernel.assign(original)
            adapter.merged = False
