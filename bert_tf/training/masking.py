"""The masking of the paper's section 3.1, and of its successors."""

import numpy as np
import tensorflow as tf

from bert_tf.schema.fill_mask import MASKED_SHARE
from bert_tf.tokenization.tokenizer import Features, Tokenizer
from bert_tf.training.batching import IGNORED

# SpanBERT's lengths in words: geometric with p = 0.2, and at most 10.
_SPAN_ODDS = 0.8 ** np.arange(10, dtype=np.float32)


def mask_count(tokens: tf.Tensor, share: float = MASKED_SHARE) -> tf.Tensor:
    return tf.maximum(tf.cast(tf.round(tf.cast(tokens, tf.float32) * share), tf.int32), 1)


def choose_positions(
    maskable: tf.Tensor, seed: tf.Tensor, share: float = MASKED_SHARE, units: tf.Tensor | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Draw that share of each row's maskable tokens, and at least one. Those with one number in `units` go together.

    Returns their columns as `[batch, n]`, and which of those are real. `n` depends on the width alone.
    """
    draws = tf.random.stateless_uniform(tf.shape(maskable), seed)
    draws = draws if units is None else tf.gather(draws, units, batch_dims=1)
    draws, positions = tf.math.top_k(tf.where(maskable, draws, -1.0), mask_count(tf.shape(maskable)[1] - 2, share))
    counts = mask_count(tf.reduce_sum(tf.cast(maskable, tf.int32), axis=1, keepdims=True), share)
    real = (tf.range(tf.shape(positions)[1]) < counts) & (draws >= 0)
    return tf.where(real, positions, 0), real


def mask_tokens(
    features: Features, tokenizer: Tokenizer, seed: tf.Tensor, share: float = MASKED_SHARE, unit: str = "token"
) -> tuple[Features, tf.Tensor]:
    """Of the drawn tokens, 80% become `[MASK]`, 10% a random token and 10% stay. Returns the true ids as targets.

    The `unit` that is drawn is a "token", a whole "word" or a "span" of words.
    """
    ids, seeds = features["token_ids"], tf.unstack(tf.random.split(seed, 4))
    maskable = tokenizer.is_text(features)
    words = units = None
    if unit != "token":
        starts_word = ~(tf.gather(tokenizer.continues_word, ids) & tf.roll(maskable, 1, axis=1))
        words = tf.cumsum(tf.cast(starts_word, tf.int32), axis=1) - 1
        units = words if unit == "word" else _spans(words, seeds[3])
    positions, real = choose_positions(maskable, seeds[0], share, units)
    if words is not None:  # The count may have run out inside a word.
        chosen = tf.gather(words, positions, batch_dims=1)
        pieces = tf.searchsorted(words, chosen, side="right") - tf.searchsorted(words, chosen)
        real &= tf.reduce_sum(tf.cast((chosen[..., None] == chosen[:, None]) & real[:, None], tf.int32), -1) == pieces

    true = tf.gather(ids, positions, batch_dims=1)
    draws = tf.random.stateless_uniform(tf.shape(ids), seeds[1])
    # A span is treated as one, as in SpanBERT; a word's pieces each by itself, as in Google's code.
    draws = tf.gather(draws, tf.gather(units, positions, batch_dims=1) if unit == "span" else positions, batch_dims=1)
    random = tf.random.stateless_uniform(tf.shape(true), seeds[2], 0, len(tokenizer.vocabulary), tf.int32)
    shown = tf.where(draws < 0.9, tf.where(draws < 0.8, tokenizer.mask_id, random), true)
    masked = {"token_ids": replaced(ids, positions, tf.where(real, shown, true)), "positions": positions}
    return features | masked, tf.where(real, true, IGNORED)


def replaced(ids: tf.Tensor, positions: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """`[batch, length]` ids with `[batch, n]` new values."""
    cells = tf.stack([tf.range(tf.shape(ids)[0])[:, None] + tf.zeros_like(positions), positions], axis=-1)
    return tf.tensor_scatter_nd_update(ids, cells, values)


def _spans(words: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Cut each row into spans of words, and give each token its span's number."""
    lengths = tf.random.stateless_categorical(np.log(_SPAN_ODDS)[None], tf.size(words), seed, tf.int32) + 1
    return tf.searchsorted(tf.cumsum(tf.reshape(lengths, tf.shape(words)), axis=1), words, side="right")
