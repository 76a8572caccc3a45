"""Losses on logits."""

from typing import Any

import keras
import tensorflow as tf

from bert_tf.data.batching import IGNORED
from bert_tf.errors import InputError

_COSENT_SCALE = 20.0


def on_logits(loss: Any, kind: Any) -> Any:
    """Keras's cross-entropy expects probabilities unless told otherwise, and would silently mistrain on logits."""
    own_name = kind().name
    if loss in (None, own_name, getattr(keras.losses, own_name)):
        return kind(from_logits=True)
    loss = keras.losses.get(loss)
    if isinstance(loss, kind):
        return type(loss).from_config({**loss.get_config(), "from_logits": True})
    name = getattr(loss, "name", None) or getattr(loss, "__name__", "")
    if "crossentropy" in name and loss.__module__.startswith("keras."):
        raise InputError(f"{name} does not fit this model's labels and logits; use {own_name}")
    return loss


@keras.saving.register_keras_serializable(package="bert_tf")
def token_crossentropy(targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """From `[batch, n]` targets, some IGNORED, to a loss for each row. Their mean is the mean over counted tokens."""
    counted = tf.cast(targets != IGNORED, tf.float32)
    labels = tf.maximum(tf.cast(targets, tf.int32), 0)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits[:, : tf.shape(labels)[1]])
    return tf.math.divide_no_nan(
        tf.reduce_sum(losses * counted, axis=1), tf.reduce_mean(tf.reduce_sum(counted, axis=1))
    )


@keras.saving.register_keras_serializable(package="bert_tf")
def cosent(scores: tf.Tensor, cosines: tf.Tensor) -> tf.Tensor:
    """CoSENT (Su 2022): of two pairs, the one with the higher score should have the higher cosine."""
    gaps = _COSENT_SCALE * (cosines[None, :] - cosines[:, None])
    misordered = tf.where(scores[:, None] > scores[None, :], gaps, -1e4)
    return tf.reduce_logsumexp(tf.concat([[0.0], tf.reshape(misordered, [-1])], axis=0)) + tf.zeros_like(cosines)
