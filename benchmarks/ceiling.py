"""The arithmetic of an encoder's dense layers, and how fast this CPU does nothing else."""

import timeit

import numpy as np

_ROWS, _INPUTS, _OUTPUTS = 4096, 768, 3072


def matrix_flops(model: object, texts: list[str]) -> float:
    """What a classifier cannot avoid: in its last block, only the keys and values are needed for every token."""
    config, tokens = model.encoder.config, float(np.minimum(model.tokenizer.tokenize(texts)["length"], 512).sum())
    block = 4 * config.hidden_size**2 + 2 * config.hidden_size * config.intermediate_size
    return 2 * tokens * ((config.num_hidden_layers - 1) * block + 2 * config.hidden_size**2)


def peak_flops(precision: str) -> float:
    import tensorflow as tf
    from bert_tf.export.onednn_int8 import int8_product

    if precision == "int8":
        left, right = tf.ones([_ROWS, _INPUTS], tf.uint8), tf.ones([_INPUTS, _OUTPUTS], tf.int8)
        ones = np.ones(_OUTPUTS, np.float32)
        multiply = tf.function(lambda a, b: int8_product(a, b, ones, ones, False, None))
    else:
        left, right = tf.ones([_ROWS, _INPUTS], precision), tf.ones([_INPUTS, _OUTPUTS], precision)
        multiply = tf.function(tf.matmul)
    return 2 * _ROWS * _INPUTS * _OUTPUTS / min(timeit.repeat(lambda: multiply(left, right), number=1, repeat=20))
