"""The model that finds an answer's span in a context (the paper's sections 4.2 and 4.3)."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from bert_tf.errors import InputError
from bert_tf.modeling.heads import DenseHead, Head
from bert_tf.modeling.layers import Dropout
from bert_tf.schema.inputs import Inputs, Labels
from bert_tf.schema.labels import LabelledData
from bert_tf.schema.limits import EXCLUDED
from bert_tf.schema.metrics import Scores
from bert_tf.schema.qa import QuestionAnswering, answer_report, best_threshold
from bert_tf.settings import Settings, given
from bert_tf.tasks.fitting import KerasLoss, token_crossentropy
from bert_tf.tasks.model import Answers, TaskModel
from bert_tf.tokenization import ragged
from bert_tf.tokenization.tokenizer import Features, Tokenizer
from bert_tf.tokenization.windows import QuestionWindows, cut_spans
from bert_tf.training.batching import Batch, Data, example_batches, mapped, window_batches

_CHUNK_ROWS = 32


class SpanHead(DenseHead):
    """Start and end logits, `[batch, 2, length]`."""

    stored_name = "qa_outputs"

    def call(self, encoded: Features, features: Features, *, dropout: Dropout) -> tf.Tensor:
        hidden = self.through_own(self.states(encoded, features), dropout.in_training)
        logits = tf.transpose(tf.cast(self.dense.on_grid(hidden), tf.float32), [0, 2, 1])
        return tf.where(tf.expand_dims(tf.cast(features["padding_mask"], tf.bool), 1), logits, EXCLUDED)


@keras.saving.register_keras_serializable(package="bert_tf")
class QuestionAnswerer(TaskModel[QuestionAnswering]):
    """Finds the span of a context, of any length, that answers a question.

    >>> model = bert_tf.QuestionAnswerer.from_pretrained("distilbert/distilbert-base-cased-distilled-squad")
    >>> answers = model.predict([("Where does the Seine flow?", "The Seine flows through Paris.")])
    >>> answers["answer"].tolist(), answers["start"].tolist()
    (['Paris'], [24])
    """

    task_type = QuestionAnswering
    has_token_targets = has_token_head = True
    reduced_size = 5  # The fields of `Spans`.

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | Path,
        *,
        max_length: int | None = None,
        max_answer_length: int | None = None,
        no_answer_threshold: float | EllipsisType | None = ...,
        added_tokens: Sequence[str] | None = None,
    ) -> Self:
        """Load a model that answers questions, or a pretrained encoder to fine-tune as one.

        Args:
            name_or_folder: A Hub name, a model folder, or a folder with Google's TF1 checkpoint.
            max_length: The tokens in a window, with the question's. By default the stored head's, or 384.
            max_answer_length: The longest answer, in tokens. By default the stored one, or 30.
            no_answer_threshold: There is no answer where `no_answer_margin` is above this. None always answers.
                By default it is the stored one.
            added_tokens: Words or markers to add to the vocabulary before training, each as one token.
        """
        settings = given(max_length=max_length, max_answer_length=max_answer_length)
        settings |= {} if no_answer_threshold is ... else {"no_answer_threshold": no_answer_threshold}
        return cls.from_settings(name_or_folder, settings | given(added_tokens=added_tokens))

    def new_head(self) -> Head:
        head = SpanHead(self.encoder.config, 2, self.encoder.for_token_head)
        # A weight, so that it stays with the epoch that it was tuned for, and needs no new trace.
        self._threshold = self.add_weight((), "zeros", trainable=False, autocast=False, name="no_answer_threshold")
        self.no_answer_threshold = self.task.no_answer_threshold
        return head

    @property
    def no_answer_threshold(self) -> float | None:
        """There is no answer where `no_answer_margin` is above this. None always answers."""
        return None if (threshold := float(self._threshold.numpy())) == math.inf else threshold

    @no_answer_threshold.setter
    def no_answer_threshold(self, threshold: float | None) -> None:
        if threshold is not None and not threshold > -math.inf:
            raise InputError(f"no_answer_threshold must be a number, not {threshold}")
        self._threshold.assign(math.inf if threshold is None else threshold)

    def reduce(self, logits: tf.Tensor, features: Features) -> tf.Tensor:
        return best_spans(logits, features, self.tokenizer, self.task.max_answer_length)

    def decode(self, values: tf.Tensor, features: Features) -> Answers:
        """Each row is one window, and `start` and `end` count tokens."""
        rows = tf.size(features["truncated"])
        return self._search(values, tf.range(rows), rows)[1]

    def flatbuffer_outputs(self, features: Features, values: tf.Tensor) -> Answers:
        """The TFLite runner compares the spans of a long context's windows."""
        return super().flatbuffer_outputs(features, values) | {"span": values}

    def answer(self, question: tf.Tensor, context: tf.Tensor) -> Answers:  # type: ignore[override]
        cut = QuestionWindows(self.tokenizer, question, context, self.max_length)
        window, found = self._search(self.reduced_logits(cut.features), cut.row, tf.size(context))
        start, end = cut.characters(window, found["start"], found["end"] - 1)
        start, end = [tf.where((found["end"] > 0) & (start < end), offset, 0) for offset in (start, end)]
        answer, end = cut_spans(context, tf.range(tf.size(context)), start, end)
        return found | {"answer": answer, "start": start, "end": end, "truncated": cut.truncated}

    def _search(self, found: tf.Tensor, row: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, Answers]:
        """For each question, the best window and the columns of the answer in it. No answer is at 0, 0."""
        window, margin = best_windows(Spans(*tf.unstack(found, axis=1)), row, rows)
        best = Spans(*tf.unstack(tf.gather(found, window), axis=1))
        answered = (margin <= self._threshold) & (best.score > EXCLUDED / 2)
        return window, {
            "start": tf.where(answered, tf.cast(best.first, tf.int32), 0),
            "end": tf.where(answered, tf.cast(best.last, tf.int32) + 1, 0),
            "score": tf.exp(tf.where(answered, best.score, best.null_score) - best.normalizer),
            "no_answer_margin": tf.minimum(margin, -EXCLUDED / 4),
        }

    def compile(
        self, optimizer: keras.Optimizer | str | None = None, loss: KerasLoss | None = None, **kwargs: object
    ) -> None:
        """Losses and metrics get the answer's first and last column, or else that of `[CLS]`; and logits."""
        super().compile(optimizer=optimizer, loss=loss or token_crossentropy, **kwargs)

    def token_batches(self, data: Data, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
        def windows(inputs: dict[str, tf.Tensor], offsets: tf.Tensor, *weights: tf.Tensor) -> Batch:
            cut = QuestionWindows(self.tokenizer, **inputs, max_length=self.max_length)
            targets = cut.columns(offsets[:, 0], offsets[:, 1])
            return (cut.features, targets, *(tf.gather(values, cut.row) for values in weights))

        rows = data.in_memory()
        offsets = np.array([(gold.start, gold.end) for gold in rows.targets], np.int32)
        chunks = example_batches(dataclasses.replace(rows, targets=offsets), _CHUNK_ROWS)
        return window_batches(mapped(chunks, windows), batch_size, shuffle_seed)

    def tune_threshold(self, x: Inputs, y: Labels) -> Scores:
        """Set `no_answer_threshold` to what gives the best F1 on this dev data, and return the metrics with it."""
        return self._tune(self.predictor.labelled(x, y).in_memory())

    def validate(self, data: LabelledData) -> Scores:
        return super().validate(data) if all(gold.texts for gold in data.targets) else self._tune(data)

    def _tune(self, data: LabelledData) -> Scores:
        self.no_answer_threshold = None
        answers = self.predictor.all_answers_to(data.columns)
        self.no_answer_threshold = best_threshold(answers, data.targets)
        kept = np.where(answers["no_answer_margin"] <= self._threshold.numpy(), answers["answer"], "")
        return answer_report(kept, answers["score"], data.targets).metrics

    def take_members(self, others: Sequence[Self]) -> None:
        """Margins are averaged along with the logits, so the thresholds are too."""
        super().take_members(others)
        thresholds = [each.no_answer_threshold for each in (self, *others) if each.no_answer_threshold is not None]
        self.no_answer_threshold = float(np.mean(thresholds)) if thresholds else None

    def prepare_for(self, data: Data) -> None:
        if self.no_answer_threshold is None and not all(gold.texts for gold in data.in_memory().targets):
            self.no_answer_threshold = 0.0

    def settings(self) -> Settings:
        return super().settings() | {"no_answer_threshold": self.no_answer_threshold}


class Spans(NamedTuple):
    """A value for each window. A score is a start logit plus an end logit."""

    first: tf.Tensor  # Columns, as floats.
    last: tf.Tensor
    score: tf.Tensor
    null_score: tf.Tensor  # Of the span at [CLS], which means "no answer".
    normalizer: tf.Tensor  # Subtracted from a score, it gives a log probability.


def best_spans(logits: tf.Tensor, features: Features, tokenizer: Tokenizer, max_tokens: int) -> tf.Tensor:
    """From `[windows, 2, length]` to the fields of `Spans` as `[windows, 5]`. A span lies within the context."""
    columns = tf.range(tf.shape(logits)[2])
    in_context = tokenizer.is_context(features)
    is_null = columns == tokenizer.template.summary_column(ragged.count_true(features["padding_mask"]))[:, None]
    starts, ends = tf.unstack(tf.where(tf.expand_dims(in_context, 1), logits, EXCLUDED), 2, axis=1)
    ends = tf.gather(
        tf.pad(ends, [[0, 0], [0, max_tokens]], constant_values=EXCLUDED),
        columns[:, None] + tf.range(max_tokens),
        axis=1,
    )
    scores = tf.reshape(tf.expand_dims(starts, 2) + ends, [tf.shape(logits)[0], -1])  # [windows, length * max_tokens]
    best = tf.argmax(scores, axis=1, output_type=tf.int32)
    candidates = tf.where(tf.expand_dims(in_context | is_null, 1), logits, EXCLUDED)
    spans = Spans(
        first=tf.cast(best // max_tokens, tf.float32),
        last=tf.cast(best // max_tokens + best % max_tokens, tf.float32),
        score=tf.reduce_max(scores, axis=1),
        null_score=tf.reduce_sum(tf.where(tf.expand_dims(is_null, 1), logits, 0.0), axis=[1, 2]),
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
