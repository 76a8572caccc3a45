"""Training on queries and passages: each query must pick its own passage among those of the batch's other rows."""

from typing import TYPE_CHECKING

import tensorflow as tf

from bert_tf.errors import InputError
from bert_tf.schema.limits import EXCLUDED
from bert_tf.schema.retrieval import NEGATIVE, POSITIVE, QUERY
from bert_tf.tokenization.tokenizer import TOKEN_GRIDS, Features

if TYPE_CHECKING:
    from bert_tf.tasks.model import TaskModel

Texts = dict[str, tf.Tensor]


def check_default_loss(model: "TaskModel", default: object) -> None:
    if model.loss != default:
        raise InputError("queries and positives have a ranking loss of their own, but compile() was given another")


def passages_of(texts: Texts) -> tf.Tensor:
    """`[rows, 1 or 2]`: each row's positive, and its negative."""
    return tf.stack([texts[name] for name in (POSITIVE, NEGATIVE) if name in texts], axis=1)


def is_relevant(texts: Texts, passages: tf.Tensor) -> tf.Tensor:
    """For `[rows, n]` passages, whether some row of the batch pairs that row's query with that positive."""
    same_query = texts[QUERY][:, None] == texts[QUERY]
    return tf.reduce_any(same_query[:, None, :] & (passages[:, :, None] == texts[POSITIVE]), axis=2)


def true_negatives(texts: Texts) -> tf.Tensor:
    """`[rows, passages]`: which of the batch's passages each query must rank below its own.

    Not those that some row pairs with the same query, nor a missing negative. Of equal passages, only the first.
    """
    passages = tf.reshape(passages_of(texts), [-1])
    same_query = tf.cast(texts[QUERY][:, None] == texts[QUERY], tf.float32)
    answers = same_query @ tf.cast(texts[POSITIVE][:, None] == passages, tf.float32)
    is_first = tf.argmax(passages[:, None] == passages, axis=1, output_type=tf.int32) == tf.range(tf.size(passages))
    return (answers == 0) & is_first & (passages != "")


def ranking_losses(own: tf.Tensor, others: tf.Tensor, counted: tf.Tensor) -> tf.Tensor:
    """Each row's cross-entropy of picking the score `own` among the `counted` of its `others`."""
    return tf.reduce_logsumexp(tf.concat([own[:, None], tf.where(counted, others, EXCLUDED)], axis=1), axis=1) - own


def grouped(features: Features, size: int) -> Features:
    """For a batch in which each example has that many rows of tokens, one after another."""
    groups = tf.reshape(tf.range(tf.size(features["truncated"])), [-1, size])
    return features | {"groups": groups, "truncated": tf.reduce_any(tf.gather(features["truncated"], groups), axis=1)}


def take_groups(features: Features, rows: tf.Tensor) -> Features:
    groups = features["groups"]
    token_rows = tf.reshape(tf.gather(groups, rows), [-1])
    taken = {name: tf.gather(features[name], token_rows) for name in TOKEN_GRIDS}
    return taken | {"groups": tf.reshape(tf.range(tf.size(token_rows)), [-1, groups.shape[1]])}
