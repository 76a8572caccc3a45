"""The BERT encoder (Devlin et al. 2018, section 3). Hidden states are flat: `[tokens, hidden]`."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from bert_tf.errors import InputError, listing
from bert_tf.modeling.attention import ATTENTION, POSITIONS, AttentionPattern, choose_layout
from bert_tf.modeling.config import BertConfig, Parts
from bert_tf.modeling.layers import Dense, Dropout, Embedding, LayerNorm, add_adapter, set_policy

_NAMED = {"last": "-1", "sum_last_four": "-4,-3,-2,-1", "concat_last_four": "-4,-3,-2,-1"}


class Embeddings(keras.Layer):
    """The sum of token, position and segment embeddings."""

    def __init__(self, config: BertConfig, has_positions: bool, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.config = config
        self.token = Embedding(config.vocab_size, config, name="token")
        self.position = Embedding(config.max_position_embeddings, config, name="position") if has_positions else None
        self.segment = Embedding(config.type_vocab_size, config, name="segment") if config.type_vocab_size else None
        self.norm = LayerNorm(config, name="norm")
        self.built = True

    def call(
        self, token_ids: tf.Tensor, position_ids: tf.Tensor, segment_ids: tf.Tensor, *, dropout: Dropout
    ) -> tf.Tensor:
        hidden = self.token(token_ids)
        for table, ids in ((self.position, position_ids), (self.segment, segment_ids)):
            hidden = hidden if table is None else hidden + table(ids)
        return dropout(self.norm(hidden), self.config.hidden_dropout_prob)


class FeedForward:
    def __init__(self, config: BertConfig) -> None:
        size, inner_size = config.hidden_size, config.intermediate_size
        self.expand = Dense(size, inner_size, config, config.hidden_act, name="expand")
        self.contract = Dense(inner_size, size, config, name="contract")
        self.layers = [self.expand, self.contract]

    def __call__(self, hidden: tf.Tensor) -> tf.Tensor:
        return self.contract(self.expand(hidden))


FEED_FORWARD = {"two_layers": FeedForward}


class TransformerBlock(keras.Layer):
    """Attention, then a feed-forward network, each added to its input and normalized."""

    def __init__(self, config: BertConfig, parts: Parts, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.config = config
        self.attention = ATTENTION[parts.attention](config, POSITIONS[parts.positions](config))
        self._hold(self.attention.layers)
        self.attention_norm = LayerNorm(config, name="attention_norm")
        self.feed_forward = FEED_FORWARD[parts.feed_forward](config)
        self._hold(self.feed_forward.layers)
        self.output_norm = LayerNorm(config, name="output_norm")
        self.built = True

    def call(self, hidden: tf.Tensor, context: tf.Tensor, *, pattern: AttentionPattern, dropout: Dropout) -> tf.Tensor:
        """Update the tokens in `hidden`, which attend to those in `context`."""
        rate = self.config.hidden_dropout_prob
        hidden = self.attention_norm(hidden + dropout(self.attention(hidden, context, pattern, dropout), rate))
        return self.output_norm(hidden + dropout(self.feed_forward(hidden), rate))

    def in_order(self) -> list[keras.Layer]:
        """Its layers, in the order in which they run."""
        return [*self.attention.layers, self.attention_norm, *self.feed_forward.layers, self.output_norm]

    def _hold(self, layers: Sequence[keras.Layer]) -> None:
        """A `.keras` file stores weights under their attribute paths, such as `query`, so those must never move."""
        for layer in layers:
            setattr(self, layer.name, layer)


class Encoder(keras.Layer):
    """Embeddings, the Transformer stack and the pooler. `bert_tf.BertEncoder` adds pretrained weights."""

    def __init__(
        self,
        config: BertConfig,
        parts: Parts,
        pooler: bool = True,
        randomize: bool = True,
        embeddings: Embeddings | None = None,
        trainable: bool = True,
        **kwargs: object,
    ) -> None:
        """`randomize=False` saves the seconds spent drawing weights that a checkpoint is about to replace.

        `embeddings` are another encoder's, which this one shares and projects to its own width.
        """
        super().__init__(**kwargs)
        self.config, self.parts = config, parts
        if not randomize:
            config = dataclasses.replace(config, initializer_range=0.0)
        self.embeddings = embeddings or Embeddings(config, POSITIONS[parts.positions].has_table, name="embeddings")
        self.projection = Dense(embeddings.config.hidden_size, config.hidden_size, config) if embeddings else None
        self.blocks = [
            TransformerBlock(config, parts, name=f"block_{index}") for index in range(config.num_hidden_layers)
        ]
        size = config.hidden_size
        self.pooler = Dense(size, size, self.config, parts.pooler_activation, name="pooler") if pooler else None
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
        hidden_layers: tuple[int, ...] = (),
    ) -> dict[str, tf.Tensor]:
        """Encode `token_ids`, `padding_mask` and, for pairs, `segment_ids`, each `[batch, length]`.

        More inputs are optional. `example_ids` numbers, from 1, the examples that are packed into a row. Or the rows
        are examples, and the encoder packs them itself into the grid `packing`, which lists the cells of the batch.
        `positions`, `[batch, n]`, names the only columns whose output is wanted.

        Returns `sequence_output`, `[batch, length or n, hidden]`, and the pooler's view of its first column,
        `pooled_output`. With `layers`, such as "concat_last_four", `sequence_output` is made of those layers.
        With `hidden_layers`, it also returns those layers as `hidden_states`, `[batch, length or n, layers, hidden]`.
        """
        # A frozen encoder gives fixed features.
        dropout = (dropout or self.new_dropout(training)) if self.trainable else Dropout()
        token_ids = inputs["token_ids"]
        if "example_ids" not in inputs and (token_ids.shape[1] or 0) > (limit := self.config.max_position_embeddings):
            raise InputError(f"the rows have {token_ids.shape[1]} tokens, but this model has only {limit} positions")
        layout = choose_layout(inputs, self.config, dropout.in_training)
        segment_ids = layout.flatten(inputs.get("segment_ids", tf.zeros_like(token_ids)))
        embedded = self.embeddings(layout.flatten(token_ids), layout.position_ids(), segment_ids, dropout=dropout)
        states = [embedded if self.projection is None else self.projection(embedded)]

        pattern = AttentionPattern(layout, layout, self.compute_dtype)
        for block in self.blocks[:-1]:
            states.append(block(states[-1], states[-1], pattern=pattern, dropout=dropout))

        # Nothing attends to the last block's output, so it is computed only where it is read.
        context, given = states[-1], layout.unpacked()
        unflatten = given.unflatten
        if "positions" in inputs:
            tokens, queries = given.select(tf.cast(inputs["positions"], tf.int32))
            states = [tf.gather(hidden, tokens) for hidden in states]
            pattern, unflatten = AttentionPattern(queries, given, self.compute_dtype), queries.unflatten
        states.append(self.blocks[-1](states[-1], context, pattern=pattern, dropout=dropout))

        outputs = {"sequence_output": unflatten(LayerChoice(layers, len(self.blocks))(states))}
        if self.pooler is not None:
            outputs["pooled_output"] = self.pooler(unflatten(states[-1])[:, 0])
        if hidden_layers:
            outputs["hidden_states"] = tf.stack([unflatten(states[number]) for number in hidden_layers], axis=2)
        return outputs

    def token_table(self) -> tf.Tensor:
        """`[vocabulary, hidden]`, which is also the output matrix of a head that predicts tokens."""
        return tf.convert_to_tensor(self.embeddings.token.table.value)

    def dense_layers(self) -> list[Dense]:
        """Those of the blocks."""
        return [layer for block in self.blocks for layer in block.in_order() if isinstance(layer, Dense)]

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

    def compute_output_spec(
        self, inputs: dict[str, keras.KerasTensor], layers: str = "last", **_: object
    ) -> dict[str, keras.KerasTensor]:
        batch, length = inputs.get("positions", inputs["token_ids"]).shape
        size = self.config.hidden_size
        shapes: dict[str, tuple[int | None, ...]] = {
            "sequence_output": (batch, length, size * LayerChoice(layers, len(self.blocks)).width)
        }
        shapes |= {} if self.pooler is None else {"pooled_output": (batch, size)}
        return {name: keras.KerasTensor(shape, self.compute_dtype) for name, shape in shapes.items()}


class LayerChoice:
    """Which hidden states make a feature, as in the paper's section 5.3.

    It is a name, or layer numbers between commas, to be concatenated. 0 is the embeddings and -1 the last block.
    """

    def __init__(self, choice: str, depth: int) -> None:
        numbers = _NAMED.get(choice, str(choice)).replace(" ", "")
        if not re.fullmatch(r"-?\d+(,-?\d+)*", numbers):
            raise InputError(f'layers "{choice}" is neither numbers such as "0,6,-1" nor one of: {listing(_NAMED)}')
        self._numbers = list(map(int, numbers.split(",")))
        if not all(-depth - 1 <= number <= depth for number in self._numbers):
            raise InputError(f'layers "{choice}" needs more than this model\'s {depth} blocks')
        self._summed = choice == "sum_last_four"
        self.width = 1 if self._summed else len(self._numbers)  # In hidden sizes.

    def __call__(self, states: Sequence[tf.Tensor]) -> tf.Tensor:
        chosen = [states[number] for number in self._numbers]
        return tf.add_n(chosen) if self._summed else tf.concat(chosen, axis=-1)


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
