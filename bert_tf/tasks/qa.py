"""Extractive question answering, as in SQuAD 1.1 and 2.0."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bert_tf.checkpoints import names
from bert_tf.checkpoints.folder import Checkpoint, Weights
from bert_tf.checkpoints.heads import names_squad_2
from bert_tf.data.batching import Features, in_length_groups, mapped, window_batches
from bert_tf.data.labelled import Labelled
from bert_tf.data.texts import Columns, objects, question_columns
from bert_tf.errors import InputError, RowError
from bert_tf.modeling.dropout import Dropout
from bert_tf.readers.questions import Gold, find_gold
from bert_tf.tasks.answering import Answerer
from bert_tf.tasks.fitting import Data
from bert_tf.tasks.metrics import answer_scores
from bert_tf.tasks.reports import Mistake, Report
from bert_tf.tasks.span_search import Spans, best_spans, best_windows
from bert_tf.tasks.task import Answers, Task
from bert_tf.tasks.task_model import TaskModel
from bert_tf.tokenization.limits import EXCLUDED
from bert_tf.tokenization.questions import QuestionWindows
from bert_tf.tokenization.spans import cut_spans
from bert_tf.training.losses import token_crossentropy

_CHUNK_ROWS = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuestionAnswering(Task):
    name = "qa"
    metrics = ("exact_match", "f1")
    inputs = ("question", "context")
    streams = False
    reads_pairs = True

    max_length: int = 384
    max_answer_length: int = 30  # Tokens.
    # There is no answer where `no_answer_margin` is above this. None always answers.
    no_answer_threshold: float | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.max_answer_length <= 512:
            raise InputError(f"max_answer_length must be from 1 to 512 tokens, not {self.max_answer_length}")

    def columns(self, x: Any) -> Columns:
        return question_columns(x)

    def truths(self, columns: Columns, y: Sequence[Any]) -> np.ndarray:
        golds = []
        for row, (context, answers) in enumerate(zip(columns["context"], y, strict=True)):
            try:
                golds.append(find_gold(context.decode(errors="replace"), answers))
            except InputError as error:
                raise RowError(row, str(error)) from None
        return objects(golds)

    def report(self, model: Answerer, columns: Columns, truths: np.ndarray) -> Report:
        answers = model.all_answers_to(columns)
        return _report(answers["answer"], answers["score"], truths)

    def samples(self, texts: list[Any]) -> list[Any]:
        return [(texts[::-1], texts)]


def _report(answers: np.ndarray, confidences: np.ndarray, golds: Sequence[Gold] | np.ndarray) -> Report:
    scores = np.array([answer_scores(answer, gold.texts) for answer, gold in zip(answers, golds, strict=True)])
    metrics = {"exact_match": float(scores[:, 0].mean()), "f1": float(scores[:, 1].mean()), "examples": len(scores)}
    if 0 < (answerable := np.array([bool(gold.texts) for gold in golds])).sum() < len(golds):
        metrics |= {"answerable_f1": float(scores[answerable, 1].mean())}
        metrics |= {"unanswerable_f1": float(scores[~answerable, 1].mean())}
    mistakes = [
        Mistake(
            row, list(dict.fromkeys(golds[row].texts)), answers[row], float((1 - scores[row, 1]) * confidences[row])
        )
        for row in np.flatnonzero(scores[:, 0] == 0).tolist()
    ]
    return Report(metrics, mistakes)


@keras.saving.register_keras_serializable(package="bert_tf")
class QuestionAnswerer(TaskModel):
    """Finds the span of a context, of any length, that answers a question.

    >>> model = bert_tf.QuestionAnswerer.from_pretrained("distilbert/distilbert-base-cased-distilled-squad")
    >>> answers = model.predict([("Where does the Seine flow?", "The Seine flows through Paris.")])
    >>> answers["answer"].tolist(), answers["start"].tolist()
    (['Paris'], [24])
    """

    task_type = QuestionAnswering
    transformers_head = "ForQuestionAnswering"
    has_token_targets = True

    @classmethod
    def _published_settings(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        length = min(QuestionAnswering.max_length, checkpoint.max_length)
        return {"max_length": length, "no_answer_threshold": 0.0 if names_squad_2(checkpoint.folder) else None}

    def _build_head(self) -> None:
        self.span_logits = self._new_dense(2, "qa_outputs")
        # A weight, so that it stays with the epoch that it was tuned for, and needs no new trace.
        self._threshold = self.add_weight((), "zeros", trainable=False, autocast=False, name="no_answer_threshold")
        self.no_answer_threshold = self.task.no_answer_threshold

    @property
    def no_answer_threshold(self) -> float | None:
        """There is no answer where `no_answer_margin` is above this. None always answers."""
        return None if (threshold := float(self._threshold.numpy())) == math.inf else threshold

    @no_answer_threshold.setter
    def no_answer_threshold(self, threshold: float | None) -> None:
        if threshold is not None and not threshold > -math.inf:
            raise InputError(f"no_answer_threshold must be a number, not {threshold}")
        self._threshold.assign(math.inf if threshold is None else threshold)

    def call(self, inputs: Features, training: bool = False, dropout: Dropout | None = None) -> tf.Tensor:
        """From the tokenizer's output to start and end logits, `[batch, 2, length]`."""
        hidden = self.encoder(inputs, training=training, dropout=dropout)["sequence_output"]
        logits = tf.transpose(tf.cast(self.span_logits.on_grid(hidden), tf.float32), [0, 2, 1])
        return tf.where(tf.expand_dims(tf.cast(inputs["padding_mask"], tf.bool), 1), logits, EXCLUDED)

    def answer(self, question: tf.Tensor, context: tf.Tensor) -> Answers:  # type: ignore[override]
        cut = QuestionWindows(self.tokenizer, question, context, self.max_length)
        window, found = self._search(self.window_spans(cut.features), cut.windows.row, tf.size(context))
        start, end = cut.characters(window, found["start"], found["end"] - 1)
        start, end = (tf.where(found["end"] > 0, offset, 0) for offset in (start, end))
        answer, end = cut_spans(context, tf.range(tf.size(context)), start, end)
        return found | {"answer": answer, "start": start, "end": end, "truncated": cut.truncated}

    def answer_from_tokens(self, features: Features) -> Answers:
        """Each row is one window, and `start` and `end` count tokens."""
        return self.answer_from_spans(self.window_spans(features), features)

    def window_spans(self, features: Features) -> tf.Tensor:
        """The fields of `Spans`, as `[windows, 5]`."""
        return in_length_groups(lambda group: best_spans(self(group), group, self.task.max_answer_length), features, 5)

    def answer_from_spans(self, spans: tf.Tensor, features: Features) -> Answers:
        rows = tf.size(features["truncated"])
        return self._search(spans, tf.range(rows), rows)[1] | {"truncated": features["truncated"]}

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

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """Losses and metrics get the answer's first and last column, which are 0 if a window lacks it, and logits."""
        super().compile(optimizer=optimizer, loss=loss or token_crossentropy, **kwargs)

    def token_batches(self, data: Data, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
        def windows(inputs: dict[str, tf.Tensor], offsets: tf.Tensor, *weights: tf.Tensor) -> tuple[Any, ...]:
            cut = QuestionWindows(self.tokenizer, **inputs, max_length=self.max_length)
            targets = cut.columns(offsets[:, 0], offsets[:, 1])
            return (cut.features, targets, *(tf.gather(values, cut.windows.row) for values in weights))

        held = data.held()
        offsets = np.array([(gold.start, gold.end) for gold in held.truths], np.int32)
        chunks = dataclasses.replace(held, truths=offsets).batches(_CHUNK_ROWS)
        return window_batches(mapped(chunks, windows), batch_size, shuffle_seed)

    def tune_threshold(self, x: Any, y: Any) -> dict[str, float]:
        """Set `no_answer_threshold` to what gives the best F1 on this dev data, and return the metrics with it."""
        return self._tune(self.labelled(x, y).held())

    def validate(self, data: Labelled) -> dict[str, float]:
        return super().validate(data) if all(gold.texts for gold in data.truths) else self._tune(data)

    def _tune(self, data: Labelled) -> dict[str, float]:
        self.no_answer_threshold = None
        answers = self.all_answers_to(data.columns)
        margins = answers["no_answer_margin"]
        gains = [
            answer_scores(answer, gold.texts)[1] - answer_scores("", gold.texts)[1]
            for answer, gold in zip(answers["answer"], data.truths, strict=True)
        ]
        # Raising the threshold answers the questions in the order of their margins. It is put halfway between two.
        distinct, groups = np.unique(margins, return_inverse=True)
        answered = np.argmax(np.cumsum([0, *np.bincount(groups, gains)]))
        self.no_answer_threshold = np.mean([distinct[0] - 1, *distinct, distinct[-1] + 1][answered : answered + 2])
        kept = np.where(margins <= self._threshold.numpy(), answers["answer"], "")
        return _report(kept, answers["score"], data.truths).metrics

    def _prepare_for(self, data: Data) -> None:
        if self.no_answer_threshold is None and not all(gold.texts for gold in data.held().truths):
            self.no_answer_threshold = 0.0

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"no_answer_threshold": self.no_answer_threshold}

    def _head_weights(self) -> Weights:
        return names.layer_weights("qa_outputs", self.span_logits)
