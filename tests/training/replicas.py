import functools

import tensorflow as tf

from bert_tf.training.strategies import create_strategy


@functools.cache
def replicas(count):
    # TensorFlow mixes up the exchanges of two strategies in one process, unless their keys differ.
    kind = type("Mirrored", (tf.distribute.MirroredStrategy,), {"_collective_key_base": count * 1000})
    return kind([f"CPU:{index}" for index in range(count)]) if count > 1 else create_strategy()
