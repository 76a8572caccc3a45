"""The feature-based approach (the paper's section 5.3): fixed hidden states for each word or token."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from bert_tf.data import ragged
from bert_tf.data.batching import Features, in_length_groups
from bert_tf.data.size_checks import limited
from bert_tf.data.texts import Columns
from bert_tf.errors import InputError
from bert_tf.tasks.headless import HeadlessModel
from bert_tf.tasks.task import Answers
from bert_tf.tasks.word_task import WordTask
from bert_tf.tokenization.limits import REPLY_VALUES
from bert_tf.tokenization.spans import cut_spans
from bert_tf.tokenization.words import WordWindows, find_words, given_words


@dataclasses.dataclass(frozen=True, kw_only=True)
class Extraction(WordTask):
    name = "features"
    metrics = ()
    listed = ("features", "words", "start", "end")
    needs_labels = False
    words_signature = "word_features"

    layers: str = "last"
    unit: str = "word"  # Of raw text. Words that the caller split always get one vector each.

    def __post_init__(self) -> None:
        if self.unit not in ("word", "token"):
            raise InputError(f'unit must be "word" or "token", not "{self.unit}"')

    def labelled_columns(self, x: Any) -> Columns:
        raise InputError("features are fixed, so there is nothing to train or score; train your own layers on them")


@keras.saving.register_keras_serializable(package="bert_tf")
class FeatureExtractor(HeadlessModel):
    """Hidden states of the chosen `layers` for each word (its first piece) or token, of a text of any length.

    >>> model = bert_tf.FeatureExtractor.from_pretrained("google/bert_uncased_L-2_H-128_A-2", layers="1,2")
    >>> answers = model.predict(["Unaffable people"])
    >>> answers["words"].tolist(), answers["features"].shape
    ([['Unaffable', 'people']], (1, 2, 256))
    """

    task_type = Extraction

    def call(self, inputs: Features) -> tf.Tensor:
        """From the tokenizer's output to `[batch, length, size]`."""
        return self.encoder(inputs, training=False, layers=self.task.layers)["sequence_output"]

    def answer(self, text: tf.Tensor) -> Answers:  # type: ignore[override]
        words, start, end = find_words(self.tokenizer, text, per_piece=self.task.unit == "token")
        spans, end = cut_spans(text, ragged.spread(words.counts)[0], start, end)
        places = {
            name: ragged.padded(values, words.counts)
            for name, values in (("words", spans), ("start", start), ("end", end))
        }
        return self._features(WordWindows(self.tokenizer, words, self.max_length).features, words.counts) | places

    def word_features(self, words: tf.Tensor, length: tf.Tensor) -> Answers:
        given = given_words(self.tokenizer, words, length)
        return self._features(WordWindows(self.tokenizer, given, self.max_length).features, given.counts)

    def answer_from_tokens(self, features: Features) -> Answers:
        """A vector for every token, `[CLS]` and `[SEP]` among them."""
        mask = features["padding_mask"]
        return self._features(features | {"wanted": mask}, ragged.count_true(mask)) | {
            "truncated": features["truncated"]
        }

    def signatures(self) -> dict[str, Callable[..., Answers]]:
        return super().signatures() | {Extraction.words_signature: self.word_features}

    def _features(self, features: Features, counts: tf.Tensor) -> Answers:
        # A reply that would be too large is refused before the encoder runs.
        mask = limited(features["padding_mask"], REPLY_VALUES, [tf.size(counts), tf.reduce_max(counts), self.size])
        states = in_length_groups(
            lambda group: tf.gather_nd(self(group), tf.where(group["wanted"])),
            features | {"padding_mask": mask},
            self.size,
        )
        return {"features": ragged.padded(states, counts), "count": counts}
