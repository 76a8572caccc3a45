"""Where the tokens of a batch lie, and who attends to whom.

Dense layers work on a flat `[tokens, hidden]` matrix. Attention needs a `[batch, heads, length, head_size]`
grid. A layout converts between the two, and says which cells of the grid may attend to which.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from bert_tf.internals import is_under_xla
from bert_tf.modeling.config import BertConfig

# Softmax turns this into exactly 0, and unlike -1e9 it survives float16 and quantization.
_MASKED_SCORE = -1e4
# From `[batch, n]` to an axis of `[batch, queries, keys]`. Indexing with None does not convert to TFLite.
_down, _across = functools.partial(tf.expand_dims, axis=2), functools.partial(tf.expand_dims, axis=1)


class StaticLayout:
    """Every cell of the grid is a token, so no shape depends on the data, as XLA needs.

    Padding is avoided by packing: several examples share a row and are kept apart by the attention mask.
    """

    def __init__(self, example_ids: tf.Tensor, config: BertConfig, columns: tf.Tensor | None = None) -> None:
        """`example_ids` is `[batch, length]`: 0 on padding, and 1, 2, ... on the examples of a row.

        If the cells were picked from a wider grid, `columns` says where.
        """
        self._example_ids = example_ids
        self._config = config
        self._batch, self.length = tf.unstack(tf.shape(example_ids))
        self._columns = tf.range(self.length)[None] if columns is None else columns

    def flatten(self, grid: tf.Tensor) -> tf.Tensor:
        """`[batch, length]` to `[tokens]`."""
        return tf.reshape(grid, [-1])

    def unflatten(self, hidden: tf.Tensor) -> tf.Tensor:
        """`[tokens, hidden]` to `[batch, length, hidden]`, with zeros on padding."""
        return tf.where(_down(self._example_ids > 0), self._on_grid(hidden), tf.zeros([], hidden.dtype))

    def split_heads(self, hidden: tf.Tensor) -> tf.Tensor:
        """`[tokens, hidden]` to `[batch, heads, length, head_size]`."""
        shape = [self._batch, self.length, self._config.num_attention_heads, self._config.head_size]
        return tf.transpose(tf.reshape(hidden, shape), [0, 2, 1, 3])

    def merge_heads(self, grid: tf.Tensor) -> tf.Tensor:
        """`[batch, heads, length, head_size]` to `[tokens, hidden]`."""
        return tf.reshape(tf.transpose(grid, [0, 2, 1, 3]), [-1, self._config.hidden_size])

    def position_ids(self) -> tf.Tensor:
        """`[tokens]`: each token's place in its own example."""
        columns = tf.range(self.length)
        same_example = _down(self._example_ids) == _across(self._example_ids)
        first_column = tf.reduce_min(tf.where(same_example, columns, self.length), axis=-1)
        # A row's first example counts from column 0 even if padding precedes it, as in transformers.
        start = tf.where(self._example_ids > 1, first_column, 0)
        return self.flatten(tf.where(self._example_ids > 0, columns - start, 0))

    def spread(self, values: tf.Tensor) -> tf.Tensor:
        """`[tokens]` to `[batch, length]`, with any of the values on padding."""
        return tf.gather(values, self._token_of_cell())

    def cells(self) -> list[tf.Tensor]:
        """Each cell's example and its column, both `[batch, length]`."""
        return [self._example_ids, self._columns + tf.zeros_like(self._example_ids)]

    def attention_bias(self, queries: "StaticLayout") -> tf.Tensor:
        """`[batch, 1, queries, length]`, to add to the attention scores."""
        visible = self._visible(queries)
        if self._config.is_decoder:
            visible &= _across(self._columns) <= _down(queries._columns)
        return tf.where(tf.expand_dims(visible, 1), 0.0, _MASKED_SCORE)

    def select(self, positions: tf.Tensor) -> tuple[tf.Tensor, "StaticLayout"]:
        """Return the token numbers of `[batch, n]` columns, and the layout of those tokens alone."""
        tokens = tf.reshape(tf.gather(self._token_of_cell(), positions, batch_dims=1), [-1])
        return tokens, StaticLayout(tf.gather(self._example_ids, positions, batch_dims=1), self._config, positions)

    def unpacked(self) -> "StaticLayout":
        """The same tokens, on the grid that the caller gave."""
        return self

    def _visible(self, queries: "StaticLayout") -> tf.Tensor:
        return _down(queries._example_ids) == _across(self._example_ids)

    def _on_grid(self, hidden: tf.Tensor) -> tf.Tensor:
        return tf.reshape(hidden, [self._batch, self.length, hidden.shape[-1]])

    def _token_of_cell(self) -> tf.Tensor:
        return tf.reshape(tf.range(self._batch * self.length), [self._batch, self.length])


class RowLayout(StaticLayout):
    """One row, padded at its end. Its mask is multiplied in, since a phone's GPU compares and selects few things."""

    def __init__(self, mask: tf.Tensor, config: BertConfig, columns: tf.Tensor | None = None) -> None:
        """`mask` is `[1, length]` floats."""
        super().__init__(tf.cast(mask, tf.int32), config, columns)
        self._mask = mask

    def unflatten(self, hidden: tf.Tensor) -> tf.Tensor:
        return self._on_grid(hidden) * _down(self._mask)

    def position_ids(self) -> tf.Tensor:
        # A convolution knows a token's neighbours by their positions, so padding must not count on.
        return tf.range(self.length) * (self.flatten(self._example_ids) if self._config.conv_kernel_size else 1)

    def attention_bias(self, queries: StaticLayout) -> tf.Tensor:
        if self._config.is_decoder:
            return super().attention_bias(queries)
        return tf.reshape((1 - self._mask) * _MASKED_SCORE, [1, 1, 1, -1])

    def select(self, positions: tf.Tensor) -> tuple[tf.Tensor, StaticLayout]:
        return tf.reshape(positions, [-1]), RowLayout(tf.ones_like(positions, tf.float32), self._config, positions)


class ScatteredLayout(StaticLayout):
    """A padded batch, one example a row, whose tokens lie anywhere in the flat matrix."""

    def __init__(self, padding_mask: tf.Tensor, config: BertConfig, tokens: tf.Tensor) -> None:
        """`tokens` numbers each cell's token. A padding cell may name any, as the attention bias hides it."""
        super().__init__(tf.cast(padding_mask, tf.int32), config)
        self._tokens, count = tokens, config.num_attention_heads
        # Moving one head of one token at a time pads and transposes in a single gather.
        self._to_grid = tokens[:, None, :] * count + tf.range(count)[:, None]  # [batch, heads, length]

    def split_heads(self, hidden: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.reshape(hidden, [-1, self._config.head_size]), self._to_grid)

    def _visible(self, queries: StaticLayout) -> tf.Tensor:
        return self._example_ids[:, None, :] > 0

    def _on_grid(self, hidden: tf.Tensor) -> tf.Tensor:
        return tf.gather(hidden, self._tokens)

    def _token_of_cell(self) -> tf.Tensor:
        return self._tokens


class PackedLayout(StaticLayout):
    """The real tokens of a padded batch, laid out in a smaller grid with several examples in a row."""

    def __init__(self, padding_mask: tf.Tensor, packing: tf.Tensor, config: BertConfig) -> None:
        """`packing` says for each cell of that grid which cell of the batch it holds, or is -1."""
        self._padding_mask, self._width = padding_mask, tf.shape(padding_mask)[1]
        self._cells = tf.reshape(packing, [-1])
        super().__init__(packing // self._width + 1, config)

    def flatten(self, grid: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.reshape(grid, [-1]), tf.maximum(self._cells, 0))

    def position_ids(self) -> tf.Tensor:
        return tf.maximum(self._cells, 0) % self._width

    def unpacked(self) -> StaticLayout:
        mask, count = self._padding_mask, tf.size(self._cells)
        tokens = tf.math.unsorted_segment_sum(tf.range(count), self._cells, tf.size(mask))
        # If all padding named one token, the gradients of a gather would wait for each other there.
        tokens = tf.where(tf.reshape(mask, [-1]), tokens, tf.range(tf.size(mask)) % count)
        return ScatteredLayout(mask, self._config, tf.reshape(tokens, tf.shape(mask)))


class GatheredLayout(ScatteredLayout):
    """Only the real tokens of a padded batch. Their number depends on the data."""

    def __init__(self, padding_mask: tf.Tensor, config: BertConfig) -> None:
        batch, length = tf.unstack(tf.shape(padding_mask))
        # Column 0 is always computed, so that a row of pure padding still has a token to point at.
        computed = tf.reshape(padding_mask | (tf.range(length) == 0), [-1])
        # A padding cell repeats the token before it.
        super().__init__(padding_mask, config, tf.reshape(tf.cumsum(tf.cast(computed, tf.int32)) - 1, [batch, length]))
        cells = tf.cast(tf.where(computed)[:, 0], tf.int32)
        self._cell_of_token = tf.pad(cells, [[0, self._spare_tokens(tf.size(cells))]])
        row, column, count = self._cell_of_token // length, self._cell_of_token % length, config.num_attention_heads
        self._from_grid = (row[:, None] * count + tf.range(count)) * length + column[:, None]  # [tokens, heads]

    def flatten(self, grid: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.reshape(grid, [-1]), self._cell_of_token)

    def merge_heads(self, grid: tf.Tensor) -> tf.Tensor:
        heads = tf.gather(tf.reshape(grid, [-1, self._config.head_size]), self._from_grid)
        return tf.reshape(heads, [-1, self._config.hidden_size])

    def position_ids(self) -> tf.Tensor:
        return self._cell_of_token % self.length

    def _spare_tokens(self, count: tf.Tensor) -> tf.Tensor:
        """oneDNN compiles a kernel for each number of tokens, so that is rounded up with copies that nothing reads."""
        return -count % tf.where(count > 64, 16, 2)


class TrainingLayout(GatheredLayout):
    """Splitting and merging heads are each other's gradient. That of a gather is a scatter, many times slower."""

    def _spare_tokens(self, count: tf.Tensor) -> tf.Tensor:
        return tf.zeros_like(count)  # Those gradients would count a copied token twice.

    def split_heads(self, hidden: tf.Tensor) -> tf.Tensor:
        # Nothing reads the padding cells, so they have no gradient to pass on.
        split, merge = super().split_heads, super().merge_heads
        return tf.custom_gradient(lambda values: (split(values), merge))(hidden)

    def merge_heads(self, grid: tf.Tensor) -> tf.Tensor:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            heads = tf.reshape(upstream, [-1, self._config.head_size])
            sources = tf.where(self._example_ids[:, None, :] > 0, self._to_grid, tf.shape(heads)[0])
            return tf.gather(tf.concat([heads, tf.zeros_like(heads[:1])], axis=0), sources)

        merge = super().merge_heads
        return tf.custom_gradient(lambda values: (merge(values), gradient))(grid)


def choose_layout(inputs: dict[str, tf.Tensor], config: BertConfig, training: bool) -> StaticLayout:
    """Packed rows and code that XLA is compiling get a static layout; everything else the gathered one."""
    if "row_mask" in inputs:
        return RowLayout(inputs["row_mask"], config)
    padding_mask = tf.cast(inputs["padding_mask"], tf.bool)
    if "packing" in inputs:
        return PackedLayout(padding_mask, inputs["packing"], config)
    if "example_ids" in inputs:
        return StaticLayout(tf.where(padding_mask, tf.cast(inputs["example_ids"], tf.int32), 0), config)
    if is_under_xla():
        return StaticLayout(tf.cast(padding_mask, tf.int32), config)
    return (TrainingLayout if training else GatheredLayout)(padding_mask, config)


def score_bias(queries: Sequence[tf.Tensor], keys: Sequence[tf.Tensor], reach: int | None) -> tf.Tensor:
    """From `cells` of each to `[batch, 1, queries, keys]`. A query sees its own example, up to `reach` columns away."""
    visible = _down(queries[0]) == _across(keys[0])
    if reach is not None:
        visible &= tf.abs(_down(queries[1]) - _across(keys[1])) <= reach
    return tf.where(tf.expand_dims(visible, 1), 0.0, _MASKED_SCORE)


class AttentionPattern:
    """Who attends to whom. All the blocks of a forward pass share one."""

    def __init__(
        self,
        layout: StaticLayout,
        position_ids: tf.Tensor,
        segment_ids: tf.Tensor,
        dtype: str,
        query_blocks: int | None,
    ) -> None:
        """The ids are `[tokens]`. `query_blocks` is as for the encoder."""
        self.queries = self.keys = layout
        self.query_blocks = query_blocks
        self.position_ids, self.segment_ids, self.dtype = position_ids, segment_ids, dtype
        self._tokens: tf.Tensor | None = None  # Those of the queries, if they are not all.
        self._shared: dict[object, Any] = {}

    def for_columns(self, columns: tf.Tensor) -> "AttentionPattern":
        """One whose queries are only these `[batch, n]` columns of the caller's grid."""
        pattern = AttentionPattern(
            self.keys.unpacked(), self.position_ids, self.segment_ids, self.dtype, self.query_blocks
        )
        pattern._tokens, pattern.queries = pattern.keys.select(columns)
        return pattern

    def selected(self, values: tf.Tensor) -> tf.Tensor:
        """From a row for each token to one for each query."""
        return values if self._tokens is None else tf.gather(values, self._tokens)

    def shared[Value](self, name: object, compute: Callable[[], Value]) -> Value:
        """What the first block to ask computes for all."""
        if name not in self._shared:
            self._shared[name] = compute()
        return self._shared[name]

    @functools.cached_property
    def bias(self) -> tf.Tensor:
        """`[batch, 1, queries or 1, keys]`."""
        return tf.cast(self.keys.attention_bias(self.queries), self.dtype)

    @functools.cached_property
    def distances(self) -> tf.Tensor:
        """`[batch, queries, keys]`: the query's position less the key's."""
        return self._differences(self.position_ids)

    @functools.cached_property
    def crossings(self) -> tf.Tensor:
        """`[batch, queries, keys]`: 1 where the two are of different segments."""
        return tf.cast(self._differences(self.segment_ids) != 0, tf.int32)

    def _differences(self, values: tf.Tensor) -> tf.Tensor:
        return _down(self.queries.spread(self.selected(values))) - _across(self.keys.spread(values))
