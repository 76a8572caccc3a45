"""The masking of the paper's section 3.1."""

import tensorflow as tf

from bert_tf.data import ragged
from bert_tf.data.batching import IGNORED, Features
from bert_tf.tokenization.tokenizer import Tokenizer

MASKED_SHARE = 0.15


def choose_positions(length: tf.Tensor, width: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Draw 15% of the tokens between each row's `[CLS]` and `[SEP]`, and at least one.

    Returns their columns as `[batch, n]`, padded with 0, and which of those are real.
    """
    columns, inner = tf.range(width), length - 2
    counts = tf.minimum(tf.maximum(tf.cast(tf.round(tf.cast(inner, tf.float32) * MASKED_SHARE), tf.int32), 1), inner)
    draws = tf.random.stateless_uniform([tf.size(length), width], seed)
    draws = tf.where((columns > 0) & (columns <= inner[:, None]), draws, -1.0)
    positions = tf.math.top_k(draws, tf.maximum(tf.reduce_max(counts), 1)).indices
    real = tf.range(tf.shape(positions)[1]) < counts[:, None]
    return tf.where(real, positions, 0), real


def mask_tokens(features: Features, tokenizer: Tokenizer, seed: tf.Tensor) -> tuple[Features, tf.Tensor]:
    """Of the drawn tokens, 80% become `[MASK]`, 10% a random token and 10% stay. Returns the true ids as targets."""
    ids, seeds = features["token_ids"], tf.random.split(seed, 3)
    positions, real = choose_positions(ragged.count_true(features["padding_mask"]), tf.shape(ids)[1], seeds[0])
    true = tf.gather(ids, positions, batch_dims=1)
    draws = tf.random.stateless_uniform(tf.shape(true), seeds[1])
    random = tf.random.stateless_uniform(tf.shape(true), seeds[2], 0, len(tokenizer.vocabulary), tf.int32)
    shown = tf.where(real & (draws < 0.9), tf.where(draws < 0.8, tokenizer.mask_id, random), true)
    cells = tf.stack([tf.range(tf.shape(ids)[0])[:, None] + tf.zeros_like(positions), positions], axis=-1)
    masked = {"token_ids": tf.tensor_scatter_nd_update(ids, cells, shown), "positions": positions}
    return features | masked, tf.where(real, true, IGNORED)
