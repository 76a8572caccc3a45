"""Heads: the layers from the encoder's output to a task's logits."""

from collections.abc import Callable

import keras
import tensorflow as tf

from bert_tf.errors import InputError
from bert_tf.internals import forget, unlocked
from bert_tf.modeling.config import MASKED_TOKEN_HEAD, BertConfig
from bert_tf.modeling.encoder import Encoder
from bert_tf.modeling.layers import Dense, Dropout, LayerNorm, set_policy, unit_rows

Weights = dict[str, keras.Variable]  # By their names in a model folder.
Grids = dict[str, tf.Tensor]

_SUFFIXES = {"kernel": "weight", "table": "weight", "gamma": "weight", "bias": "bias", "beta": "bias"}
_SQUASHES = (keras.activations.softmax, keras.activations.sigmoid)


def layer_weights(name: str, layer: keras.Layer | None) -> Weights:
    """A layer's weights, without those of its adapter, as transformers would name them in a module `name`."""
    weights = [] if layer is None else layer.weights
    return {f"{name}.{_SUFFIXES[weight.name]}": weight for weight in weights if weight.name in _SUFFIXES}


class Head(keras.Layer):
    """`call` takes the encoder's outputs and the features that it was given, and returns float32 logits."""

    layer_choice = "last"  # The encoder's `layers`.
    own: keras.Layer | None = None  # The caller's, in place of the dense layer.

    def __init__(self) -> None:
        super().__init__(dtype="float32")
        self.built = True

    def positions(self, features: Grids) -> tf.Tensor | None:
        """`[batch, n]`: the only columns that it reads, which are all that the last block then computes."""
        return features.get("positions")

    def where_read(self, states: tf.Tensor, features: Grids) -> tf.Tensor:
        """The encoder's `hidden_states`, pooled if the head pools the last of them."""
        return states

    def named_weights(self) -> Weights:
        return {}


class DenseHead(Head):
    """One dense layer on every token: `[batch, length, outputs]`; or, given a `wanted` grid, `[wanted, outputs]`."""

    stored_name = "classifier"

    def __init__(
        self, config: BertConfig, outputs: int, prepare: Callable[[tf.Tensor], tf.Tensor] = lambda hidden: hidden
    ) -> None:
        """`prepare` is the encoder's part of the head, if it has one."""
        super().__init__()
        self.config, self._prepare = config, prepare
        self.rate = config.hidden_dropout_prob if config.classifier_dropout is None else config.classifier_dropout
        self.dense = Dense(config.hidden_size, outputs, config, dtype="float32", name=self.stored_name)

    def take_layer(self, layer: keras.Layer) -> None:
        """The caller's layer gives the logits. The dense layer then passes them on, and only calibration changes it."""
        inputs, outputs = self.config.hidden_size, self.dense.bias.shape[0]
        set_policy(layer, "float32")
        if (shape := tuple(layer(tf.zeros([2, inputs])).shape)) != (2, outputs):
            raise InputError(
                f"the head must map [rows, {inputs}] to [rows, {outputs}] logits, not to {list(shape[1:])}"
            )
        last = layer.layers[-1] if isinstance(layer, keras.Model) and layer.layers else layer
        if getattr(last, "activation", None) in _SQUASHES or isinstance(last, keras.layers.Softmax):
            raise InputError("the head must give logits; take the softmax or the sigmoid out of its last layer")
        forget(self, [self.dense, *filter(None, [self.own])])
        with unlocked(self):
            self.own, self.dense = layer, Dense(outputs, outputs, self.config, dtype="float32", name=self.stored_name)
        self.dense.kernel.assign(tf.eye(outputs))
        self.dense.trainable = False

    def call(self, encoded: Grids, features: Grids, *, dropout: Dropout) -> tf.Tensor:
        hidden = self.through_own(dropout(self.states(encoded, features), self.rate), dropout.in_training)
        return tf.cast(self.dense(hidden) if hidden.shape.rank == 2 else self.dense.on_grid(hidden), tf.float32)

    def states(self, encoded: Grids, features: Grids) -> tf.Tensor:
        """What it reads of the encoder's outputs."""
        hidden = encoded["sequence_output"]
        return self._prepare(tf.gather_nd(hidden, tf.where(features["wanted"])) if "wanted" in features else hidden)

    def inputs(self, encoded: Grids, features: Grids) -> tf.Tensor:
        """Those of the dense layer."""
        return self.through_own(self.states(encoded, features), training=False)

    def through_own(self, hidden: tf.Tensor, training: bool) -> tf.Tensor:
        if self.own is None:
            return hidden
        logits = self.own(tf.reshape(hidden, [-1, self.config.hidden_size]), training=training)
        shape = [tf.shape(hidden)[axis] for axis in range(hidden.shape.rank - 1)]
        return tf.reshape(logits, [*shape, self.dense.bias.shape[0]])

    def is_untrained(self) -> bool:
        """Only such a head has a bias of exactly 0."""
        return not self.dense.bias.numpy().any()

    def named_weights(self) -> Weights:
        own = {f"own_head.{index}": weight for index, weight in enumerate(self.own.weights if self.own else ())}
        return layer_weights(self.stored_name, self.dense) | own


class PooledHead(DenseHead):
    """One dense layer on the pooled `[CLS]` state, or on the tokens' mean scaled to length 1: `[batch, outputs]`."""

    def __init__(self, encoder: Encoder, outputs: int, pooling: str = "cls") -> None:
        super().__init__(encoder.config, outputs)
        self.pooling, self._summary_columns = pooling, encoder.summary_columns

    def positions(self, features: Grids) -> tf.Tensor | None:
        return None if self.pooling == "mean" else self._summary_columns(features)

    def states(self, encoded: Grids, features: Grids) -> tf.Tensor:
        if self.pooling == "cls":
            return encoded["pooled_output"]
        return unit_rows(tf.reduce_sum(tf.cast(encoded["sequence_output"], tf.float32), axis=1))

    def where_read(self, states: tf.Tensor, features: Grids) -> tf.Tensor:
        if self.positions(features) is not None:
            return states
        counts = tf.reduce_sum(tf.cast(features["padding_mask"], tf.float32), axis=1)
        return tf.reduce_sum(states, axis=1, keepdims=True) / tf.reshape(counts, [-1, 1, 1, 1])


class MaskedTokenHead(Head):
    """Predicts tokens from their hidden states. The output matrix is the encoder's token table."""

    def __init__(self, encoder: Encoder, inputs: int | None = None) -> None:
        """`inputs` is the width of the hidden states, if they are another encoder's."""
        super().__init__()
        config, self._table = encoder.config, encoder.token_table
        size, activation = config.embedding_width, encoder.parts.head_activation or config.hidden_act
        inputs = inputs or config.hidden_size
        self.transform = Dense(inputs, size, config, activation, config.has_biases, dtype="float32")
        self.norm = LayerNorm(config, size, dtype="float32")
        self.bias = self.add_weight((config.vocab_size,), "zeros", name="bias", autocast=False)

    def call(self, encoded: Grids, features: Grids, *, dropout: Dropout) -> tf.Tensor:
        return self.on_grid(encoded["sequence_output"])

    def on_tokens(self, hidden: tf.Tensor) -> tf.Tensor:
        """`[tokens, hidden]` to `[tokens, vocabulary]`."""
        hidden = self.norm(self.transform(hidden))
        table, bias = (tf.cast(weight, hidden.dtype) for weight in (self._table(), self.bias.value))
        return tf.cast(tf.matmul(hidden, table, transpose_b=True) + bias, tf.float32)

    def on_grid(self, hidden: tf.Tensor) -> tf.Tensor:
        """`[batch, n, hidden]` to `[batch, n, vocabulary]`."""
        logits = self.on_tokens(tf.reshape(hidden, [-1, self.transform.kernel.shape[0]]))
        return tf.reshape(logits, [tf.shape(hidden)[0], tf.shape(hidden)[1], self.bias.shape[0]])

    def named_weights(self) -> Weights:
        return {
            **layer_weights(f"{MASKED_TOKEN_HEAD}.transform.dense", self.transform),
            **layer_weights(f"{MASKED_TOKEN_HEAD}.transform.LayerNorm", self.norm),
            f"{MASKED_TOKEN_HEAD}.bias": self.bias,
        }
