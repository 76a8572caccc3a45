"""Which weights a run leaves alone."""

import contextlib
from collections.abc import Iterator

import keras

from bert_tf.errors import InputError
from bert_tf.modeling.encoder import Encoder


@contextlib.contextmanager
def frozen(encoder: Encoder, lowest_blocks: int) -> Iterator[None]:
    """Freeze the embeddings and the lowest blocks; and, where there are adapters, all that they stand in for."""
    if lowest_blocks > len(encoder.blocks):
        raise InputError(f"freeze_layers is {lowest_blocks}, but the model has {len(encoder.blocks)} blocks")
    stack: list[keras.Layer] = [encoder.embeddings, *encoder.blocks]
    lowest = [weight for layer in stack[: lowest_blocks and lowest_blocks + 1] for weight in layer.trainable_weights]
    adapters = set(map(id, encoder.adapter_weights()))
    adapted = [
        weight for layer in stack for weight in layer.trainable_weights if adapters and id(weight) not in adapters
    ]
    for weight in lowest + adapted:
        weight.trainable = False
    try:
        yield
    finally:
        for weight in lowest + adapted:
            weight.trainable = True
