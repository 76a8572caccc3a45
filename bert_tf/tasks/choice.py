"""The model that picks one of several choices."""

import keras
import tensorflow as tf

from bert_tf.modeling.heads import Head, PooledHead
from bert_tf.modeling.layers import Dropout
from bert_tf.schema.choice import Choosing
from bert_tf.schema.limits import CHOICES, MAX_READ_BYTES, TOKENS
from bert_tf.tasks.fitting import KerasLoss, on_logits
from bert_tf.tasks.model import Answers, TaskModel
from bert_tf.tokenization import ragged
from bert_tf.tokenization.size_checks import limited
from bert_tf.tokenization.tokenizer import TOKEN_GRIDS, Features, read_start

_ABSENT = -1e4  # The logit of a place that holds no choice.


class ChoiceHead(PooledHead):
    """A score for each pair, `[pairs, 1]`; or, given a `choice_mask`, logits as `[contexts, choices]`."""

    def call(self, encoded: Features, features: Features, *, dropout: Dropout) -> tf.Tensor:
        scores = super().call(encoded, features, dropout=dropout)
        return _by_context(scores[:, 0], features["choice_mask"]) if "choice_mask" in features else scores


@keras.saving.register_keras_serializable(package="bert_tf")
class MultipleChoice(TaskModel[Choosing]):
    """Picks the choice that best follows a context. `predict` returns `choice`, `probabilities`, `count`, `truncated`.

    >>> model = bert_tf.MultipleChoice.from_pretrained("google/bert_uncased_L-2_H-128_A-2")
    >>> rows = [("She opens the door and", ["barks.", "walks in."]), ("The dog", ["barks.", "reads.", "drives."])]
    >>> history = model.fit(rows, [1, 0], epochs=30, learning_rate=1e-3, verbose=0)
    >>> model.predict(rows)["choice"].tolist()
    [1, 0]
    """

    task_type = Choosing
    uses_pooler = True
    evaluates_answers = False

    def new_head(self) -> Head:
        return ChoiceHead(self.encoder, 1)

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
        first, second = (self.tokenizer.splitter(read_start(texts)) for texts in (context, choices))
        starts, counts = (tf.gather(each, rows) for each in (first.row_splits, ragged.row_counts(first.row_splits)))
        choice_counts = ragged.row_counts(second.row_splits)
        tokens = tf.reduce_sum(
            tf.minimum(counts + choice_counts + self.tokenizer.template.overhead(2), self.max_length)
        )
        # Truncation needs to know only that a context is too long, and whether it is the longer of the two.
        counts = tf.minimum(limited(counts, TOKENS, [tokens]), tf.maximum(choice_counts + 1, self.max_length))
        repeated = tf.gather(first.ids, ragged.ranges(starts, counts)), ragged.row_splits(counts)
        texts = [tf.zeros_like(choices), choices]
        return self.tokenizer.truncate(texts, [repeated, (second.ids, second.row_splits)], self.max_length)

    def decode(self, values: tf.Tensor, features: Features) -> Answers:
        """Each row is one pair of a context and a choice."""
        return {"score": values[:, 0]}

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

    def compile(
        self, optimizer: keras.Optimizer | str | None = None, loss: KerasLoss | None = None, **kwargs: object
    ) -> None:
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


def _choice_numbers(mask: tf.Tensor) -> tf.Tensor:
    """From 1 over the whole batch, and 0 where there is no choice."""
    return tf.where(mask, tf.reshape(tf.cumsum(tf.reshape(tf.cast(mask, tf.int32), [-1])), tf.shape(mask)), 0)


def _by_context(scores: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.concat([[_ABSENT], scores], axis=0), _choice_numbers(mask))
