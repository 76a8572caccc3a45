"""The blocks of the encoder, and their feed-forward parts. Hidden states are flat: `[tokens, hidden]`."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from bert_tf.modeling.attention import ATTENTION
from bert_tf.modeling.config import BertConfig, Parts
from bert_tf.modeling.layers import Activation, Dense, Dropout, LayerNorm
from bert_tf.modeling.layout import AttentionPattern
from bert_tf.modeling.positions import LearnedPositions


class FeedForward:
    def __init__(self, config: BertConfig) -> None:
        size, inner_size = config.hidden_size, config.intermediate_size
        self.expand = Dense(size, inner_size, config, config.hidden_act, name="expand")
        self.contract = Dense(inner_size, size, config, name="contract")
        self.layers = [self.expand, self.contract]

    def __call__(self, hidden: tf.Tensor) -> tf.Tensor:
        return self.contract(self.expand(hidden))


class GatedFeedForward:
    """GeGLU (Shazeer 2020): half of the expanded units are activated, and scale the other half."""

    def __init__(self, config: BertConfig) -> None:
        size, inner_size = config.hidden_size, config.intermediate_size
        self._activation = Activation(config.hidden_act, name="activation")
        self.expand = Dense(size, 2 * inner_size, config, has_bias=config.has_biases, name="expand")
        self.contract = Dense(inner_size, size, config, has_bias=config.has_biases, name="contract")
        self.layers = [self.expand, self._activation, self.contract]

    def __call__(self, hidden: tf.Tensor) -> tf.Tensor:
        gate, values = tf.split(self.expand(hidden), 2, axis=1)
        return self.contract(self._activation(gate) * values)


FEED_FORWARD: dict[str, type[FeedForward | GatedFeedForward]] = {"two_layers": FeedForward, "gated": GatedFeedForward}


class TransformerBlock(keras.Layer):
    """Attention, then a feed-forward network, each added to its input and normalized."""

    normalizes_output = True

    def __init__(self, config: BertConfig, parts: Parts, positions: LearnedPositions, number: int) -> None:
        super().__init__(name=f"block_{number}")
        self.config = config
        self.attention = ATTENTION[parts.attention](config, positions, number)
        hold(self, self.attention.layers)
        # A first block that normalizes its input finds that done by the embeddings.
        self.attention_norm = LayerNorm(config, name="attention_norm") if self.normalizes_output or number else None
        self.feed_forward = FEED_FORWARD[parts.feed_forward](config)
        hold(self, self.feed_forward.layers)
        self.output_norm = LayerNorm(config, name="output_norm")
        self.built = True

    def call(self, context: tf.Tensor, *, pattern: AttentionPattern, dropout: Dropout) -> tf.Tensor:
        """The new states of the pattern's queries, which attend to all the tokens in `context`."""
        hidden, rate = pattern.selected(context), self.config.hidden_dropout_prob
        hidden = self.attention_norm(hidden + dropout(self.attention(context, pattern, dropout), rate))  # type: ignore[misc]
        return self.output_norm(hidden + dropout(self.feed_forward(hidden), rate))

    def in_order(self) -> list[keras.Layer]:
        layers = [*self.attention.layers, self.attention_norm, *self.feed_forward.layers, self.output_norm]
        return [layer for layer in layers if layer]


class PreNormBlock(TransformerBlock):
    """It normalizes what each part reads, and leaves the sum as it is."""

    normalizes_output = False

    def call(self, context: tf.Tensor, *, pattern: AttentionPattern, dropout: Dropout) -> tf.Tensor:
        read, rate = self.attention_norm(context) if self.attention_norm else context, self.config.hidden_dropout_prob
        hidden = pattern.selected(context) + dropout(self.attention(read, pattern, dropout), rate)
        return hidden + dropout(self.feed_forward(self.output_norm(hidden)), rate)


BLOCKS = {"post_norm": TransformerBlock, "pre_norm": PreNormBlock}


class Convolution:
    """DeBERTa v2 adds a convolution of the embeddings to the first block's output."""

    def __init__(self, config: BertConfig) -> None:
        self._config, size = config, config.hidden_size
        self._dense = Dense(config.conv_kernel_size * size, size, config, name="convolution")
        self._norm = LayerNorm(config, name="convolution_norm")
        self._activation = Activation(config.conv_act, name="convolution_activation")
        self.layers = [self._dense, self._activation, self._norm]

    def __call__(
        self, embedded: tf.Tensor, hidden: tf.Tensor, pattern: AttentionPattern, dropout: Dropout
    ) -> tf.Tensor:
        """In every layout, a token's neighbours in its text are its neighbours among the tokens."""
        config, positions, count = self._config, pattern.position_ids, tf.shape(embedded)[0]
        steps = tf.range(config.conv_kernel_size) - config.conv_kernel_size // 2
        tokens = tf.clip_by_value(tf.expand_dims(pattern.selected(tf.range(count)), 1) + steps, 0, count - 1)
        is_own = tf.gather(positions, tokens) == tf.expand_dims(pattern.selected(positions), 1) + steps
        neighbours = tf.gather(embedded, tokens) * tf.expand_dims(tf.cast(is_own, embedded.dtype), 2)
        mixed = self._dense(tf.reshape(neighbours, [-1, self._dense.kernel.shape[0]]))
        return self._norm(hidden + self._activation(dropout(mixed, config.hidden_dropout_prob)))


def hold(owner: keras.Layer, layers: Sequence[keras.Layer]) -> None:
    """A `.keras` file stores weights under their attribute paths, such as `query`, so those must never move."""
    for layer in layers:
        setattr(owner, layer.name, layer)
