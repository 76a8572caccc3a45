"""The BERT encoder (Devlin et al. 2018, section 3). Hidden states are flat: `[tokens, hidden]`."""

import dataclasses
from typing import Any, Self

import keras
import tensorflow as tf

from bert_tf.errors import InputError
from bert_tf.modeling.config import BertConfig
from bert_tf.modeling.dropout import Dropout
from bert_tf.modeling.layer_choice import LayerChoice
from bert_tf.modeling.layers import Dense, Embedding, LayerNorm, set_policy
from bert_tf.modeling.layout import StaticLayout, choose_layout
from bert_tf.modeling.lora import add_adapter


@dataclasses.dataclass(frozen=True)
class Attention:
    """Who attends to whom."""

    queries: StaticLayout
    keys: StaticLayout
    bias: tf.Tensor  # [batch, 1, queries or 1, keys]


class Embeddings(keras.Layer):
    """The sum of token, position and segment embeddings."""

    def __init__(self, config: BertConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.config = config
        self.token = Embedding(config.vocab_size, config, name="token")
        self.position = Embedding(config.max_position_embeddings, config, name="position")
        self.segment = Embedding(config.type_vocab_size, config, name="segment") if config.type_vocab_size else None
        self.norm = LayerNorm(config, name="norm")
        self.built = True

    def call(self, token_ids: tf.Tensor, position_ids: tf.Tensor, segment_ids: tf.Tensor, *, dropout: Dropout) -> Any:
        hidden = self.token(token_ids) + self.position(position_ids)
        if self.segment is not None:
            hidden += self.segment(segment_ids)
        return dropout(self.norm(hidden), self.config.hidden_dropout_prob)


class TransformerBlock(keras.Layer):
    """Multi-head attention, then a feed-forward network, each added to its input and normalized."""

    def __init__(self, config: BertConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.config = config
        size, inner_size = config.hidden_size, config.intermediate_size
        self.query = Dense(size, size, config, name="query")
        self.key = Dense(size, size, config, name="key")
        self.value = Dense(size, size, config, name="value")
        self.attention_output = Dense(size, size, config, name="attention_output")
        self.attention_norm = LayerNorm(config, name="attention_norm")
        self.expand = Dense(size, inner_size, config, config.hidden_act, name="expand")
        self.contract = Dense(inner_size, size, config, name="contract")
        self.output_norm = LayerNorm(config, name="output_norm")
        self.built = True

    def call(self, hidden: tf.Tensor, context: tf.Tensor, *, attention: Attention, dropout: Dropout) -> tf.Tensor:
        """Update the tokens in `hidden`, which attend to those in `context`."""
        config = self.config
        query = attention.queries.split_heads(self.query(hidden))  # [batch, heads, queries, head_size]
        key = attention.keys.split_heads(self.key(context))  # [batch, heads, keys, head_size]
        value = attention.keys.split_heads(self.value(context))
        scores = tf.matmul(query, key, transpose_b=True) * config.head_size**-0.5 + attention.bias
        weights = dropout(tf.nn.softmax(scores), config.attention_probs_dropout_prob)  # [batch, heads, queries, keys]
        attended = attention.queries.merge_heads(tf.matmul(weights, value))

        hidden = self.attention_norm(hidden + dropout(self.attention_output(attended), config.hidden_dropout_prob))
        return self.output_norm(hidden + dropout(self.contract(self.expand(hidden)), config.hidden_dropout_prob))


class Encoder(keras.Layer):
    """Embeddings, the Transformer stack and the pooler. `bert_tf.BertEncoder` adds pretrained weights."""

    def __init__(
        self,
        config: BertConfig,
        pooler: bool = True,
        randomize: bool = True,
        embeddings: Embeddings | None = None,
        **kwargs: Any,
    ) -> None:
        """`randomize=False` saves the seconds spent drawing weights that a checkpoint is about to replace.

        `embeddings` are another encoder's, which this one shares and projects to its own width.
        """
        trainable = kwargs.pop("trainable", True)
        super().__init__(**kwargs)
        self.config = config
        if not randomize:
            config = dataclasses.replace(config, initializer_range=0.0)
        self.embeddings = embeddings or Embeddings(config, name="embeddings")
        self.projection = Dense(embeddings.config.hidden_size, config.hidden_size, config) if embeddings else None
        self.blocks = [TransformerBlock(config, name=f"block_{index}") for index in range(config.num_hidden_layers)]
        # DistilBERT's `pre_classifier` is a pooler with another activation.
        activation = "relu" if config.model_type == "distilbert" else "tanh"
        size = config.hidden_size
        self.pooler = Dense(size, size, self.config, activation, name="pooler") if pooler else None
        self.lora_rank = 0
        self.seed_generator = keras.random.SeedGenerator()
        set_policy(self, self.dtype_policy)
        self.trainable = trainable  # Keras's own argument does not reach layers that are made after it.
        self.built = True

    def call(
        self,
        inputs: dict[str, tf.Tensor],
        training: bool = False,
        dropout: Dropout | None = None,
        layers: str = "last",
    ) -> Any:
        """Encode `token_ids`, `padding_mask` and, for pairs, `segment_ids`, each `[batch, length]`.

        Two more inputs are optional. `example_ids` numbers, from 1, the examples that are packed into a row.
        `positions`, `[batch, n]`, names the only columns whose output is wanted.

        Returns `sequence_output`, `[batch, length or n, hidden]`, and the pooler's view of its first column,
        `pooled_output`. With `layers`, such as "concat_last_four", `sequence_output` is made of those layers.
        """
        # A frozen encoder gives fixed features.
        dropout = (dropout or self.new_dropout(training)) if self.trainable else Dropout()
        token_ids = inputs["token_ids"]
        if "example_ids" not in inputs and (token_ids.shape[1] or 0) > (limit := self.config.max_position_embeddings):
            raise InputError(f"the rows have {token_ids.shape[1]} tokens, but this model has only {limit} positions")
        layout = choose_layout(inputs["padding_mask"], inputs.get("example_ids"), self.config, dropout.in_training)
        segment_ids = layout.flatten(inputs.get("segment_ids", tf.zeros_like(token_ids)))
        embedded = self.embeddings(layout.flatten(token_ids), layout.position_ids(), segment_ids, dropout=dropout)
        states = [embedded if self.projection is None else self.projection(embedded)]

        attention = self._attention(layout, layout)
        for block in self.blocks[:-1]:
            states.append(block(states[-1], states[-1], attention=attention, dropout=dropout))

        # Nothing attends to the last block's output, so it is computed only where it is read.
        context = states[-1]
        if "positions" in inputs:
            tokens, queries = layout.select(tf.cast(inputs["positions"], tf.int32))
            states, attention = [tf.gather(hidden, tokens) for hidden in states], self._attention(queries, layout)
        states.append(self.blocks[-1](states[-1], context, attention=attention, dropout=dropout))

        unflatten = attention.queries.unflatten
        pooled = {} if self.pooler is None else {"pooled_output": self.pooler(unflatten(states[-1])[:, 0])}
        return {"sequence_output": unflatten(LayerChoice(layers, len(self.blocks))(states)), **pooled}

    def token_table(self) -> tf.Tensor:
        """`[vocabulary, hidden]`, which is also the output matrix of a head that predicts tokens."""
        return tf.convert_to_tensor(self.embeddings.token.table.value)

    def dense_layers(self) -> list[Dense]:
        """Those of the blocks."""
        names = ("query", "key", "value", "attention_output", "expand", "contract")
        return [getattr(block, name) for block in self.blocks for name in names]

    def add_adapters(self, rank: int, seed: int = 0) -> None:
        """Give the blocks' dense layers a LoRA adapter each, which changes nothing until it is trained."""
        if self.lora_rank not in (0, rank):
            raise InputError(f"the model has adapters of rank {self.lora_rank}; save and load it to merge them first")
        if rank and not self.lora_rank:
            for index, layer in enumerate(self.dense_layers()):
                add_adapter(layer, rank, (seed + index) % 2**30)
            self.lora_rank = rank

    def adapter_weights(self) -> list[keras.Variable]:
        return [weight for layer in self.dense_layers() if layer.adapter for weight in layer.adapter.weights]

    def new_dropout(self, training: bool) -> Dropout:
        """For callers that bring no seed of their own, such as Keras's train step."""
        return Dropout(self.seed_generator.next() if training else None)

    def _attention(self, queries: StaticLayout, keys: StaticLayout) -> Attention:
        return Attention(queries, keys, tf.cast(keys.attention_bias(queries), self.compute_dtype))

    def compute_output_spec(
        self, inputs: dict[str, keras.KerasTensor], layers: str = "last", **_: Any
    ) -> dict[str, keras.KerasTensor]:
        batch, length = inputs.get("positions", inputs["token_ids"]).shape
        size = self.config.hidden_size
        shapes: dict[str, tuple[Any, ...]] = {
            "sequence_output": (batch, length, size * LayerChoice(layers, len(self.blocks)).width)
        }
        shapes |= {} if self.pooler is None else {"pooled_output": (batch, size)}
        return {name: keras.KerasTensor(shape, self.compute_dtype) for name, shape in shapes.items()}

    def get_config(self) -> dict[str, Any]:
        own = {"config": dataclasses.asdict(self.config), "pooler": self.pooler is not None}
        return {**super().get_config(), **own, "lora_rank": self.lora_rank}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = {**config, "config": BertConfig(**config["config"])}
        rank = config.pop("lora_rank", 0)
        encoder = cls(**config)
        encoder.add_adapters(rank)
        return encoder
