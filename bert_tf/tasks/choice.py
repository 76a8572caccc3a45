"""Multiple choice, as for SWAG: each choice is scored as a pair with the context, and the scores compete."""

import dataclasses
import string
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bert_tf.checkpoints import names
from bert_tf.checkpoints.folder import Weights
from bert_tf.data import ragged
from bert_tf.data.batching import TOKEN_GRIDS, Features, in_length_groups
from bert_tf.data.size_checks import limited
from bert_tf.data.texts import Columns, choice_columns
from bert_tf.errors import RowError
from bert_tf.modeling.dropout import Dropout
from bert_tf.readers.cells import label_name
from bert_tf.tasks.answering import Answerer
from bert_tf.tasks.pooled import PooledModel
from bert_tf.tasks.reports import Mistake, Report
from bert_tf.tasks.task import Answers, Task
from bert_tf.tokenization.limits import CHOICES, MAX_READ_BYTES, TOKENS
from bert_tf.tokenization.tokenizer import read_start
from bert_tf.training.losses import on_logits

_ABSENT = -1e4  # The logit of a place that holds no choice.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choosing(Task):
    name = "choice"
    metrics = ("accuracy",)
    inputs = ("context", "choices")
    listed = ("probabilities",)
    streams = False
    reads_pairs = True

    def columns(self, x: Any) -> Columns:
        return choice_columns(x)

    def truths(self, columns: Columns, y: Sequence[Any]) -> np.ndarray:
        """The right choice's index from 0, its text, or its letter."""
        truths = []
        for row, (choices, label) in enumerate(zip(columns["choices"], map(label_name, y), strict=True)):
            letters = {
                name: at
                for at, letter in enumerate(string.ascii_uppercase[: len(choices)])
                for name in (letter, letter.lower())
            }
            texts = {choice.decode(errors="replace").strip(): at for at, choice in enumerate(choices)}
            if (index := (letters | texts | {str(at): at for at in range(len(choices))}).get(label)) is None:
                raise RowError(
                    row, f'label "{label:.40}" is not the index (0 to {len(choices) - 1}), letter or text of a choice'
                )
            truths.append(index)
        return np.array(truths, np.int32)

    def report(self, model: Answerer, columns: Columns, truths: np.ndarray) -> Report:
        answers = model.all_answers_to(columns)
        mistakes = [
            Mistake(row, int(truths[row]), int(answers["choice"][row]), float(answers["probabilities"][row].max()))
            for row in np.flatnonzero(answers["choice"] != truths).tolist()
        ]
        return Report({"accuracy": 1 - len(mistakes) / len(truths), "examples": len(truths)}, mistakes)

    def samples(self, texts: list[Any]) -> list[Any]:
        return [[(text, texts[: row + 1]) for row, text in enumerate(texts)]]


@keras.saving.register_keras_serializable(package="bert_tf")
class MultipleChoice(PooledModel):
    """Picks the choice that best follows a context. `predict` returns `choice`, `probabilities`, `count`, `truncated`.

    >>> model = bert_tf.MultipleChoice.from_pretrained("google/bert_uncased_L-2_H-128_A-2")
    >>> rows = [("She opens the door and", ["barks.", "walks in."]), ("The dog", ["barks.", "reads.", "drives."])]
    >>> history = model.fit(rows, [1, 0], epochs=30, learning_rate=1e-3, verbose=0)
    >>> model.predict(rows)["choice"].tolist()
    [1, 0]
    """

    task_type = Choosing
    transformers_head = "ForMultipleChoice"
    evaluates_answers = False

    def _build_head(self) -> None:
        self.classifier = self._new_dense(1, "classifier")

    def tokenize(self, context: tf.Tensor, choices: tf.Tensor, choice_count: tf.Tensor) -> Features:  # type: ignore[override]
        """A row of tokens for each choice; and, with a row for each context, `choice_mask` and `truncated`."""
        flat, counts = ragged.real_cells(choices, choice_count)
        counts = limited(counts, CHOICES, [tf.reduce_max(counts)])
        features = self._pairs(context, flat, ragged.spread(counts)[0])
        is_unread = (tf.strings.length(context) > MAX_READ_BYTES) & (counts > 0)
        return features | {
            "choice_mask": ragged.padded(tf.ones_like(flat, tf.bool), counts),
            "truncated": tf.reduce_any(ragged.padded(features["truncated"], counts), axis=1) | is_unread,
        }

    def _pairs(self, context: tf.Tensor, choices: tf.Tensor, rows: tf.Tensor) -> Features:
        """Choice `i` after context `rows[i]`. A context is tokenized once, and its pieces are repeated."""
        first, second = (self.tokenizer.wordpiece(read_start(texts)) for texts in (context, choices))
        starts, counts = (tf.gather(each, rows) for each in (first.row_splits, ragged.row_counts(first.row_splits)))
        choice_counts = ragged.row_counts(second.row_splits)
        tokens = tf.reduce_sum(tf.minimum(counts + choice_counts + 3, self.max_length))
        # Truncation needs to know only that a context is too long, and whether it is the longer of the two.
        counts = tf.minimum(limited(counts, TOKENS, [tokens]), tf.maximum(choice_counts + 1, self.max_length))
        repeated = tf.gather(first.ids, ragged.ranges(starts, counts)), ragged.row_splits(counts)
        texts = [tf.zeros_like(choices), choices]
        return self.tokenizer.truncate(texts, [repeated, (second.ids, second.row_splits)], self.max_length)

    def call(self, inputs: Features, training: bool = False, dropout: Dropout | None = None) -> tf.Tensor:
        """From the output of `tokenize` to logits, `[contexts, choices]`."""
        return _by_context(super().call(inputs, training, dropout)[:, 0], inputs["choice_mask"])

    def answer_from_tokens(self, features: Features) -> Answers:
        """Each row is one pair of a context and a choice."""
        scores = in_length_groups(lambda group: self._logits(group, Dropout()), features, 1)
        return {"score": scores[:, 0], "truncated": features["truncated"]}

    def answer(self, **inputs: tf.Tensor) -> Answers:
        features = self.tokenize(**inputs)
        mask = features["choice_mask"]
        logits = _by_context(self.answer_from_tokens(features)["score"], mask)
        return {
            "choice": tf.where(mask[:, 0], tf.argmax(logits, axis=1, output_type=tf.int32), -1),
            "probabilities": tf.where(mask, tf.nn.softmax(logits), 0.0),
            "count": ragged.count_true(mask),
            "truncated": features["truncated"],
        }

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """The defaults are cross-entropy and accuracy. Losses and metrics get the right choice's index, and logits."""
        loss = on_logits(loss, keras.losses.SparseCategoricalCrossentropy)
        accuracy = keras.metrics.SparseCategoricalAccuracy("accuracy")
        super().compile(optimizer=optimizer, loss=loss, **{"metrics": [accuracy], **kwargs})

    def take_features(self, features: Features, rows: tf.Tensor) -> Features:
        mask = features["choice_mask"]
        numbers, taken = tf.gather(_choice_numbers(mask), rows), tf.gather(mask, rows)
        # The real choices come first, and the rest only keep the shape from depending on the data.
        order = tf.argsort(tf.cast(~tf.reshape(taken, [-1]), tf.int32), stable=True)
        token_rows = tf.maximum(tf.gather(tf.reshape(numbers, [-1]), order) - 1, 0)
        return {name: tf.gather(features[name], token_rows) for name in TOKEN_GRIDS} | {"choice_mask": taken}

    def _head_weights(self) -> Weights:
        return names.layer_weights("classifier", self.classifier)


def _choice_numbers(mask: tf.Tensor) -> tf.Tensor:
    """From 1 over the whole batch, and 0 where there is no choice."""
    return tf.where(mask, tf.reshape(tf.cumsum(tf.reshape(tf.cast(mask, tf.int32), [-1])), tf.shape(mask)), 0)


def _by_context(scores: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.concat([[_ABSENT], scores], axis=0), _choice_numbers(mask))
