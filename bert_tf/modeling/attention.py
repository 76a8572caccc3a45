"""The attention of a block. Like its feed-forward part it is no Keras layer: the block holds its `layers`."""

from collections.abc import Callable

import tensorflow as tf

from bert_tf.modeling.config import LOCAL, BertConfig
from bert_tf.modeling.layers import Dense, Dropout
from bert_tf.modeling.layout import AttentionPattern, score_bias
from bert_tf.modeling.positions import LearnedPositions, Rotary

_QUERY_BLOCK = 256  # For 8,192 keys and 12 heads, their scores take 100 MB.


class SelfAttention:
    """Multi-head attention."""

    def __init__(self, config: BertConfig, positions: LearnedPositions, number: int) -> None:
        """`number` is that of its block, from 0."""
        self._config, self._positions = config, positions
        size, names = config.hidden_size, ("query", "key", "value", "attention_output")
        projections = [Dense(size, size, config, has_bias=config.attention_bias, name=name) for name in names]
        self.query, self.key, self.value, self.output = projections
        self.layers = [*projections, *positions.block_layers()]

    def __call__(self, context: tf.Tensor, pattern: AttentionPattern, dropout: Dropout) -> tf.Tensor:
        """The pattern's queries attend to all the tokens in `context`."""
        query = pattern.queries.split_heads(self.query(pattern.selected(context)))  # [batch, heads, queries, head_size]
        key = pattern.keys.split_heads(self.key(context))  # [batch, heads, keys, head_size]
        value = pattern.keys.split_heads(self.value(context))
        scores = self._positions.scores(query, key, pattern, {layer.name: layer for layer in self.layers})
        weights = dropout(tf.nn.softmax(scores + pattern.bias), self._config.attention_probs_dropout_prob)
        return self.output(pattern.queries.merge_heads(tf.matmul(weights, value)))


class LongAttention:
    """ModernBERT's, for rows whose whole table of scores would not fit in memory.

    A local block sees only a window around each token. A global one takes its queries a few at a time.
    """

    def __init__(self, config: BertConfig, positions: Rotary, number: int) -> None:
        self._config, self._positions, size = config, positions, config.hidden_size
        is_local = config.layer_type(number) == LOCAL
        self._reach = config.local_attention // 2 if is_local else None
        self._base = config.local_rope_theta if is_local else config.global_rope_theta
        self.project = Dense(size, 3 * size, config, has_bias=config.attention_bias, name="query_key_value")
        self.output = Dense(size, size, config, has_bias=config.attention_bias, name="attention_output")
        self.layers = [self.project, self.output]

    def __call__(self, context: tf.Tensor, pattern: AttentionPattern, dropout: Dropout) -> tf.Tensor:
        query, key, value = tf.split(self.project(context), 3, axis=1)
        query, key = (self._positions.rotate(each, pattern, self._base) for each in (query, key))
        query = pattern.queries.split_heads(pattern.selected(query) * self._config.head_size**-0.5)
        key, value = map(pattern.keys.split_heads, (key, value))
        attend = self._in_windows if self._reach and pattern.queries is pattern.keys else self._in_blocks
        return self.output(pattern.queries.merge_heads(attend(query, key, value, pattern, dropout)))

    def _attend(
        self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, bias: tf.Tensor, dropout: Dropout
    ) -> tf.Tensor:
        scores = tf.matmul(query, key, transpose_b=True) + tf.cast(bias, query.dtype)
        return tf.matmul(dropout(tf.nn.softmax(scores), self._config.attention_probs_dropout_prob), value)

    def _in_blocks(
        self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, pattern: AttentionPattern, dropout: Dropout
    ) -> tf.Tensor:
        asking, asked = pattern.queries.cells(), pattern.keys.cells()
        length, count = pattern.queries.length, pattern.query_blocks
        if count == 1:
            return self._attend(query, key, value, score_bias(asking, asked, self._reach), dropout)

        def at(places: tf.Tensor) -> tf.Tensor:
            bias = score_bias([tf.gather(each, places, axis=1) for each in asking], asked, self._reach)
            return self._attend(tf.gather(query, places, axis=2), key, value, bias, dropout)

        if count:
            size = (length + count - 1) // count
            blocks = [at(tf.minimum(tf.range(size) + number * size, length - 1)) for number in range(count)]
            return tf.gather(tf.concat(blocks, 2), tf.range(length), axis=2)

        def block(start: tf.Tensor) -> tf.Tensor:
            return at(tf.range(start, tf.minimum(start + _QUERY_BLOCK, length)))

        _, attended = tf.while_loop(
            lambda start, _: start < length,
            lambda start, done: (start + _QUERY_BLOCK, tf.concat([done, block(start)], 2)),
            (_QUERY_BLOCK, block(tf.constant(0))),
            (tf.TensorShape([]), tf.TensorShape([None, query.shape[1], None, query.shape[3]])),
            parallel_iterations=1,
        )
        return attended

    def _in_windows(
        self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, pattern: AttentionPattern, dropout: Dropout
    ) -> tf.Tensor:
        """Each run of queries gets the keys within its reach. A short row is one run."""
        reach, length, config = self._reach or 0, pattern.keys.length, self._config
        runs = (length + 2 * reach - 1) // (2 * reach)
        size = (length + runs - 1) // runs
        width = tf.minimum(size + 2 * reach, length)

        def places() -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            starts = tf.expand_dims(tf.range(runs) * size, 1)
            queries = tf.minimum(starts + tf.range(size), length - 1)
            keys = tf.clip_by_value(starts - reach, 0, length - width) + tf.range(width)
            asking, asked = [
                [tf.reshape(tf.gather(each, columns, axis=1), [-1, count]) for each in pattern.keys.cells()]
                for columns, count in ((queries, size), (keys, width))
            ]
            return queries, keys, tf.reshape(score_bias(asking, asked, reach), [-1, 1, runs * size, width])

        def by_run(grid: tf.Tensor, columns: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tf.gather(grid, tf.reshape(columns, [-1]), axis=2), [-1, count, config.head_size])

        queries, keys, bias = pattern.shared("windows", places)
        scores = tf.matmul(by_run(query, queries, size), by_run(key, keys, width), transpose_b=True)
        scores = tf.reshape(scores, [-1, config.num_attention_heads, runs * size, width]) + tf.cast(bias, scores.dtype)
        weights = dropout(tf.nn.softmax(scores), config.attention_probs_dropout_prob)
        attended = tf.matmul(tf.reshape(weights, [-1, size, width]), by_run(value, keys, width))
        attended = tf.reshape(attended, [-1, config.num_attention_heads, runs * size, config.head_size])
        return tf.gather(attended, tf.range(length), axis=2)


ATTENTION: dict[str, Callable[..., SelfAttention | LongAttention]] = {
    "self_attention": SelfAttention,
    "long": LongAttention,
}
