"""Heads that are more than one dense layer."""

from typing import Any

import keras
import tensorflow as tf

from bert_tf.modeling.config import BertConfig
from bert_tf.modeling.layers import Dense, LayerNorm


class MaskedTokenHead(keras.Layer):
    """Predicts a token from its hidden state. The output matrix is the encoder's token table."""

    def __init__(self, config: BertConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.transform = Dense(
            config.hidden_size, config.hidden_size, config, config.hidden_act, dtype=self.dtype_policy
        )
        self.norm = LayerNorm(config, dtype=self.dtype_policy)
        self.bias = self.add_weight((config.vocab_size,), "zeros", name="bias")
        self.built = True

    def call(self, hidden: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
        """`[tokens, hidden]` to `[tokens, vocabulary]`."""
        return tf.matmul(self.norm(self.transform(hidden)), table, transpose_b=True) + self.bias
