"""Heads that are more than one dense layer."""

from typing import Any

import keras
import tensorflow as tf

from bert_tf.modeling.config import BertConfig
from bert_tf.modeling.layers import Dense, LayerNorm


class MaskedTokenHead(keras.Layer):
    """Predicts a token from its hidden state. The output matrix is the encoder's token table."""

    def __init__(self, config: BertConfig, inputs: int | None = None, **kwargs: Any) -> None:
        """`inputs` is the width of the hidden states, if it is not that of the table."""
        super().__init__(**kwargs)
        size = config.hidden_size
        self.transform = Dense(inputs or size, size, config, config.hidden_act, dtype=self.dtype_policy)
        self.norm = LayerNorm(config, dtype=self.dtype_policy)
        self.bias = self.add_weight((config.vocab_size,), "zeros", name="bias")
        self.built = True

    def call(self, hidden: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
        """`[tokens, hidden]` to `[tokens, vocabulary]`."""
        return tf.matmul(self.norm(self.transform(hidden)), table, transpose_b=True) + self.bias

    def on_grid(self, hidden: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
        """`[batch, n, hidden]` to float32 logits, `[batch, n, vocabulary]`."""
        logits = tf.cast(self(tf.reshape(hidden, [-1, self.transform.kernel.shape[0]]), table), tf.float32)
        return tf.reshape(logits, [tf.shape(hidden)[0], tf.shape(hidden)[1], table.shape[0]])
