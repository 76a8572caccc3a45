"""The best answer span in a window, and the best window of a question (the paper's sections 4.2 and 4.3)."""

from typing import NamedTuple

import tensorflow as tf

from bert_tf.data import ragged
from bert_tf.data.batching import Features
from bert_tf.tokenization.limits import EXCLUDED


class Spans(NamedTuple):
    """A value for each window. A score is a start logit plus an end logit."""

    first: tf.Tensor  # Columns, as floats.
    last: tf.Tensor
    score: tf.Tensor
    null_score: tf.Tensor  # Of the span at [CLS], which means "no answer".
    normalizer: tf.Tensor  # Subtracted from a score, it gives a log probability.


def best_spans(logits: tf.Tensor, features: Features, max_tokens: int) -> tf.Tensor:
    """From `[windows, 2, length]` to the fields of `Spans` as `[windows, 5]`. A span lies within the context."""
    columns = tf.range(tf.shape(logits)[2])
    in_context = (features["segment_ids"] == 1) & (columns < ragged.count_true(features["padding_mask"])[:, None] - 1)
    starts, ends = tf.unstack(tf.where(tf.expand_dims(in_context, 1), logits, EXCLUDED), 2, axis=1)
    ends = tf.gather(
        tf.pad(ends, [[0, 0], [0, max_tokens]], constant_values=EXCLUDED),
        columns[:, None] + tf.range(max_tokens),
        axis=1,
    )
    scores = tf.reshape(tf.expand_dims(starts, 2) + ends, [tf.shape(logits)[0], -1])  # [windows, length * max_tokens]
    best = tf.argmax(scores, axis=1, output_type=tf.int32)
    candidates = tf.where(tf.expand_dims(in_context | (columns == 0), 1), logits, EXCLUDED)
    spans = Spans(
        first=tf.cast(best // max_tokens, tf.float32),
        last=tf.cast(best // max_tokens + best % max_tokens, tf.float32),
        score=tf.reduce_max(scores, axis=1),
        null_score=tf.reduce_sum(logits[:, :, 0], axis=1),
        normalizer=tf.reduce_sum(tf.reduce_logsumexp(candidates, axis=2), axis=1),
    )
    return tf.stack(spans, axis=1)


def best_windows(spans: Spans, row: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For each question, the first window with its best span, and by how much "no answer" outscores that span."""
    best = tf.math.unsorted_segment_max(spans.score, row, rows)
    numbers = tf.where(spans.score < tf.gather(best, row), tf.size(row), tf.range(tf.size(row)))
    # One window that holds the answer is enough, so the lowest null score counts.
    return tf.math.unsorted_segment_min(numbers, row, rows), tf.math.unsorted_segment_min(
        spans.null_score, row, rows
    ) - best
