"""Position schemes: how the places of a query and a key enter their score. An encoder's blocks share one."""

import math

import keras
import numpy as np
import tensorflow as tf

from bert_tf.modeling.config import BertConfig
from bert_tf.modeling.layers import Dense, Embedding, LayerNorm
from bert_tf.modeling.layout import AttentionPattern

type BlockLayers = dict[str, keras.Layer]  # Those of one block's attention, by name.


class LearnedPositions:
    """BERT's scheme: a table of positions is added to the embeddings, so attention need not know them."""

    has_table = True

    def __init__(self, config: BertConfig) -> None:
        self.config = config
        self.layers: list[keras.Layer] = []  # The encoder holds them.

    def block_layers(self) -> list[keras.Layer]:
        """New ones, for a block to hold."""
        return []

    def scores(self, query: tf.Tensor, key: tf.Tensor, pattern: AttentionPattern, own: BlockLayers) -> tf.Tensor:
        """From `[batch, heads, n, head_size]` to `[batch, heads, queries, keys]`."""
        return tf.matmul(query, key, transpose_b=True) * self.config.head_size**-0.5


class BucketedBias(LearnedPositions):
    """MPNet's: beside BERT's table, each head has a bias for each range of distances, as in T5."""

    _BUCKETS, _EXACT, _FARTHEST = 32, 8, 128

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self._table = Embedding(self._BUCKETS, config, config.num_attention_heads, name="relative_bias")
        self.layers = [self._table]
        distances = np.arange(-self._FARTHEST, self._FARTHEST + 1)
        ratios = np.log2(np.maximum(abs(distances), 1) / self._EXACT) / math.log2(self._FARTHEST / self._EXACT)
        far = np.minimum(self._EXACT + (ratios * self._EXACT).astype(int), 2 * self._EXACT - 1)
        self._buckets = np.where(abs(distances) < self._EXACT, abs(distances), far) + (distances < 0) * 2 * self._EXACT

    def scores(self, query: tf.Tensor, key: tf.Tensor, pattern: AttentionPattern, own: BlockLayers) -> tf.Tensor:
        def bias() -> tf.Tensor:
            places = tf.clip_by_value(pattern.distances, -self._FARTHEST, self._FARTHEST) + self._FARTHEST
            by_distance = self._table(tf.constant(self._buckets, tf.int32))
            return tf.transpose(tf.gather(by_distance, places), [0, 3, 1, 2])

        return super().scores(query, key, pattern, own) + pattern.shared("bias", bias)


def _by_distance(states: tf.Tensor, rows: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Each of `[batch, heads, n, size]` states times the rows of `[rows, hidden]` that `[batch, n, m]` places name."""
    heads, size = states.shape[1], states.shape[3]
    rows = tf.transpose(tf.reshape(rows, [1, -1, heads, size]), [0, 2, 3, 1])
    products = tf.transpose(tf.matmul(states, rows), [0, 2, 1, 3])  # [batch, n, heads, rows]
    return tf.transpose(tf.gather(products, places, axis=3, batch_dims=2), [0, 2, 1, 3])


class Disentangled(LearnedPositions):
    """DeBERTa's (He et al. 2021): a token's content also meets the other's relative position, in both directions."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.has_table = config.position_biased_input
        self._terms = [term for term in ("c2p", "p2c") if term in config.pos_att_type]
        self._farthest = config.max_relative_positions if config.max_relative_positions > 0 else config.position_count
        self._span = config.position_buckets if config.position_buckets > 0 else self._farthest
        self._table = Embedding(2 * self._span, config, name="relative_table") if config.relative_attention else None
        self._norm = LayerNorm(config, name="relative_norm") if "layer_norm" in config.norm_rel_ebd else None
        self.layers = [layer for layer in (self._table, self._norm) if layer]

    def block_layers(self) -> list[keras.Layer]:
        config, names = self.config, {"c2p": "position_key", "p2c": "position_query"}
        terms = self._terms if config.relative_attention and not config.share_att_key else []
        return [Dense(config.hidden_size, config.hidden_size, config, name=names[term]) for term in terms]

    def scores(self, query: tf.Tensor, key: tf.Tensor, pattern: AttentionPattern, own: BlockLayers) -> tf.Tensor:
        scores = tf.matmul(query, key, transpose_b=True)
        if self._table and self._terms:
            rows, places = pattern.shared("rows", lambda: self._rows(pattern))
            if "c2p" in self._terms:
                scores += _by_distance(query, own.get("position_key", own["key"])(rows), places)
            if "p2c" in self._terms:
                asked = own.get("position_query", own["query"])(rows)
                scores += tf.transpose(_by_distance(key, asked, tf.transpose(places, [0, 2, 1])), [0, 1, 3, 2])
        return scores * (self.config.head_size * (1 + len(self._terms))) ** -0.5

    def _rows(self, pattern: AttentionPattern) -> tuple[tf.Tensor, tf.Tensor]:
        """The rows of the table that a batch of this width can reach, and each pair's place among them."""
        assert self._table
        most = self.config.position_count
        table = self._buckets(np.arange(-most, most + 1))
        buckets = tf.gather(table, tf.clip_by_value(pattern.distances, -most, most) + most)
        reach = tf.minimum(tf.gather(table, tf.minimum(pattern.keys.length, most) + most) + 1, self._span)
        rows = self._table(tf.range(self._span - reach, self._span + reach))
        return self._norm(rows) if self._norm else rows, tf.clip_by_value(buckets + reach, 0, 2 * reach - 1)

    def _buckets(self, distances: np.ndarray) -> np.ndarray:
        """Near distances have a bucket each, and far ones share them on a logarithmic scale."""
        if (near := self.config.position_buckets // 2) <= 0:
            return distances.astype(np.int32)
        ratios = np.log(np.float32(np.maximum(abs(distances), near) / near)) / np.log(
            np.float32((self._farthest - 1) / near)
        )
        far = (np.ceil(ratios * (near - 1)) + near) * np.sign(distances)
        return np.where(abs(distances) <= near, distances, far).astype(np.int32)


class Sinusoids(LearnedPositions):
    """XLNet's, from Transformer-XL: a query also meets its distance to the key, and whether they share a segment."""

    has_table = False

    def block_layers(self) -> list[keras.Layer]:
        config, counts = self.config, {"content_bias": 1, "distance_bias": 1, "segment_bias": 1, "segment_key": 2}
        distance_key = Dense(config.hidden_size, config.hidden_size, config, has_bias=False, name="distance_key")
        return [distance_key, *(Embedding(count, config, name=name) for name, count in counts.items())]

    def scores(self, query: tf.Tensor, key: tf.Tensor, pattern: AttentionPattern, own: BlockLayers) -> tf.Tensor:
        def asking(name: str) -> tf.Tensor:
            return query + tf.reshape(own[name](tf.constant([0])), [self.config.num_attention_heads, 1, -1])

        width = pattern.keys.length
        waves = pattern.shared("waves", lambda: tf.cast(self._waves(tf.range(-width, width)), query.dtype))
        scores = tf.matmul(asking("content_bias"), key, transpose_b=True)
        scores += _by_distance(asking("distance_bias"), own["distance_key"](waves), pattern.distances + width)
        scores += _by_distance(asking("segment_bias"), own["segment_key"](tf.range(2)), pattern.crossings)
        return scores * self.config.head_size**-0.5

    def _waves(self, distances: tf.Tensor) -> tf.Tensor:
        angles = _angles(distances, 10_000, self.config.hidden_size)
        return tf.concat([tf.sin(angles), tf.cos(angles)], 1)


class Rotary(LearnedPositions):
    """ModernBERT's (Su et al. 2021): queries and keys turn with their positions, so scores follow distances."""

    has_table = False

    def rotate(self, states: tf.Tensor, pattern: AttentionPattern, base: float) -> tf.Tensor:
        """`[tokens, hidden]`, of the keys' layout. A head's first half is paired with its second."""
        heads, half = self.config.num_attention_heads, self.config.head_size // 2

        def factors() -> list[tf.Tensor]:
            angles = tf.expand_dims(_angles(pattern.position_ids, base, 2 * half), 1)
            waves = (tf.concat([tf.cos(angles)] * 2, 2), tf.concat([-tf.sin(angles), tf.sin(angles)], 2))
            return [tf.cast(wave, states.dtype) for wave in waves]

        cosines, sines = pattern.shared(("rotation", base), factors)
        swapped = tf.gather(tf.reshape(states, [-1, 2, half]), [1, 0], axis=1)
        own, swapped = (tf.reshape(each, [-1, heads, 2 * half]) for each in (states, swapped))
        return tf.reshape(own * cosines + swapped * sines, [-1, self.config.hidden_size])


def _angles(positions: tf.Tensor, base: float, size: int) -> tf.Tensor:
    """`[positions, size / 2]`."""
    frequencies = 1 / np.float32(base) ** (np.arange(0, size, 2, dtype=np.float32) / size)
    return tf.expand_dims(tf.cast(positions, tf.float32), 1) * frequencies


POSITIONS = {
    "learned": LearnedPositions,
    "bucketed_bias": BucketedBias,
    "disentangled": Disentangled,
    "sinusoids": Sinusoids,
    "rotary": Rotary,
}
