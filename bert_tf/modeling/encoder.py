"""The BERT encoder (Devlin et al. 2018, section 3). Hidden states are flat: `[tokens, hidden]`."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from bert_tf.errors import InputError, listing
from bert_tf.internals import is_under_xla
from bert_tf.modeling.blocks import BLOCKS, Convolution, hold
from bert_tf.modeling.config import BertConfig, Parts
from bert_tf.modeling.layers import Dense, Dropout, Embedding, LayerNorm, add_adapter, first_column, set_policy
from bert_tf.modeling.layout import AttentionPattern, choose_layout
from bert_tf.modeling.positions import POSITIONS

_NAMED = {"last": "-1", "sum_last_four": "-4,-3,-2,-1", "concat_last_four": "-4,-3,-2,-1"}


class Embeddings(keras.Layer):
    """The sum of token, position and segment embeddings."""

    def __init__(self, config: BertConfig, has_positions: bool, has_norm: bool, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.config = config
        width, positions, segments = config.embedding_width, config.max_position_embeddings, config.type_vocab_size
        self.token = Embedding(config.vocab_size, config, width, name="token")
        self.position = Embedding(positions, config, width, name="position") if has_positions else None
        self.segment = Embedding(segments, config, width, name="segment") if segments else None
        self.norm = LayerNorm(config, width, name="norm") if has_norm else None
        self.built = True

    def call(
        self, token_ids: tf.Tensor, position_ids: tf.Tensor, segment_ids: tf.Tensor, *, dropout: Dropout
    ) -> tf.Tensor:
        hidden, first = self.token(token_ids), self.config.first_position
        for table, ids in (
            (self.position, position_ids + first if first else position_ids),
            (self.segment, segment_ids),
        ):
            hidden = hidden if table is None else hidden + table(ids)
        return dropout(self.norm(hidden) if self.norm else hidden, self.config.hidden_dropout_prob)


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
        size, positions, block = config.hidden_size, POSITIONS[parts.positions](config), BLOCKS[parts.block]
        self.embeddings = embeddings or Embeddings(
            config, positions.has_table, parts.normalizes_embeddings, name="embeddings"
        )
        width, projects = self.embeddings.config.embedding_width, embeddings or config.embedding_size
        self.projection = Dense(width, size, config, name="projection") if projects else None
        self.blocks = [block(config, parts, positions, number) for number in range(config.block_count)]
        self._convolution = Convolution(config) if config.conv_kernel_size else None
        self._positions = positions
        hold(self, self.input_layers())
        self.final_norm = None if block.normalizes_output else LayerNorm(config, name="final_norm")
        self.pooler = (
            Dense(size, size, self.config, parts.pooler_activation, config.has_biases, name="pooler")
            if pooler
            else None
        )
        self.pooler_norm = LayerNorm(config, name="pooler_norm") if pooler and parts.normalizes_pooler else None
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
        query_blocks: int | None = None,
    ) -> dict[str, tf.Tensor]:
        """Encode `token_ids`, `padding_mask` and, for pairs, `segment_ids`, each `[batch, length]`.

        More inputs are optional. `example_ids` numbers, from 1, the examples that are packed into a row. Or the rows
        are examples, and the encoder packs them itself into the grid `packing`, which lists the cells of the batch.
        `positions`, `[batch, n]`, names the only columns whose output is wanted.

        Returns `sequence_output`, `[batch, length or n, hidden]`, and the pooler's view of `[CLS]`, or of the first
        of the `positions`: `pooled_output`.
        With `layers`, such as "concat_last_four", `sequence_output` is made of those layers.
        With `hidden_layers`, it also returns those layers as `hidden_states`, `[batch, length or n, layers, hidden]`.
        ModernBERT's global layers loop over blocks of queries. `query_blocks` is a fixed number of them, with no loop.
        """
        # A frozen encoder gives fixed features.
        dropout = (dropout or self.new_dropout(training)) if self.trainable else Dropout()
        token_ids = inputs["token_ids"]
        if "example_ids" not in inputs and (token_ids.shape[1] or 0) > (limit := self.config.position_count):
            raise InputError(f"the rows have {token_ids.shape[1]} tokens, but this model has only {limit} positions")
        layout = choose_layout(inputs, self.config, dropout.in_training)
        segment_ids = layout.flatten(inputs.get("segment_ids", tf.zeros_like(token_ids)))
        # A gradient would keep every block's scores anyway.
        query_blocks = 1 if dropout.in_training or is_under_xla() else query_blocks
        pattern = AttentionPattern(layout, layout.position_ids(), segment_ids, self.compute_dtype, query_blocks)
        embedded = self.embeddings(layout.flatten(token_ids), pattern.position_ids, segment_ids, dropout=dropout)
        states = [embedded if self.projection is None else self.projection(embedded)]

        # Nothing attends to the last block's output, so it is computed only where it is read.
        last = pattern.for_columns(tf.cast(inputs["positions"], tf.int32)) if "positions" in inputs else pattern
        depth = self.config.num_hidden_layers
        for layer, own in enumerate([*[pattern] * (depth - 1), last]):
            hidden = self.blocks[self.config.block_of(layer)](states[-1], pattern=own, dropout=dropout)
            states.append(
                self._convolution(states[0], hidden, own, dropout) if self._convolution and not layer else hidden
            )
        states = [*map(last.selected, states[:-1]), self.final_norm(states[-1]) if self.final_norm else states[-1]]

        unflatten = last.queries.unpacked().unflatten
        outputs = {"sequence_output": unflatten(LayerChoice(layers, depth)(states))}
        if self.pooler is not None:
            outputs["pooled_output"] = self.pool(self._summary(unflatten(states[-1]), inputs))
        if hidden_layers:
            outputs["hidden_states"] = tf.stack([unflatten(states[number]) for number in hidden_layers], axis=2)
        return outputs

    def summary_columns(self, inputs: dict[str, tf.Tensor]) -> tf.Tensor | None:
        """`[batch, 1]`: the token that the pooler reads. None if it reads the mean of all."""
        if self.config.classifier_pooling == "mean":
            return None
        if not (self.parts.pools_last or self.config.is_decoder):
            return tf.zeros_like(inputs["token_ids"][:, :1])
        # Reading left to right, only the last token has seen the whole text.
        lengths = tf.reduce_sum(tf.cast(tf.cast(inputs["padding_mask"], tf.bool), tf.int32), axis=1, keepdims=True)
        return tf.maximum(lengths - 1, 0)

    def _summary(self, grid: tf.Tensor, inputs: dict[str, tf.Tensor]) -> tf.Tensor:
        if "positions" in inputs or not (self.parts.pools_last or self.config.classifier_pooling == "mean"):
            return first_column(grid)
        if (columns := self.summary_columns(inputs)) is not None:
            return first_column(tf.gather(grid, columns, batch_dims=1))
        counts = tf.reduce_sum(tf.cast(tf.cast(inputs["padding_mask"], tf.bool), tf.float32), axis=1, keepdims=True)
        return tf.cast(tf.reduce_sum(tf.cast(grid, tf.float32), axis=1) / tf.maximum(counts, 1), grid.dtype)

    def pool(self, hidden: tf.Tensor) -> tf.Tensor:
        """The pooler, on `[rows, hidden]`."""
        assert self.pooler
        return self.pooler_norm(self.pooler(hidden)) if self.pooler_norm else self.pooler(hidden)

    def for_token_head(self, hidden: tf.Tensor) -> tf.Tensor:
        """What a head that has an output for each token reads of `[..., hidden]`."""
        if not self.parts.normalizes_pooler:
            return hidden
        return tf.reshape(self.pool(tf.reshape(hidden, [-1, self.config.hidden_size])), tf.shape(hidden))

    def pooler_layers(self) -> list[keras.Layer]:
        return [layer for layer in (self.pooler, self.pooler_norm) if layer]

    def train_pooler(self, trains: bool) -> None:
        for layer in self.pooler_layers():
            layer.trainable = trains

    def input_layers(self) -> list[keras.Layer]:
        """Those between the embeddings and the blocks, and those that all the blocks share."""
        convolution = self._convolution.layers if self._convolution else []
        return [*filter(None, [self.projection]), *self._positions.layers, *convolution]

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
            "sequence_output": (batch, length, size * LayerChoice(layers, self.config.num_hidden_layers).width)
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
    inputs = [encoder.embeddings, *encoder.input_layers()]
    stack: list[keras.Layer] = [*inputs, *encoder.blocks, *filter(None, [encoder.final_norm])]
    count = lowest_blocks and lowest_blocks + len(inputs)
    lowest = [weight for layer in stack[:count] for weight in layer.trainable_weights]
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
