"""The model that returns fixed hidden states for each word or token."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import keras
import tensorflow as tf

from bert_tf.modeling.config import BertConfig
from bert_tf.modeling.encoder import LayerChoice
from bert_tf.modeling.heads import Head
from bert_tf.modeling.layers import Dropout
from bert_tf.schema.features import Extraction
from bert_tf.schema.limits import REPLY_VALUES
from bert_tf.settings import given
from bert_tf.tasks.model import Answers, TaskModel
from bert_tf.tokenization import ragged
from bert_tf.tokenization.size_checks import limited
from bert_tf.tokenization.tokenizer import Features
from bert_tf.tokenization.windows import Words, WordWindows, cut_spans, find_words, given_words, wanting_all


class FeatureHead(Head):
    """`[batch, length, size]`; or, given a `wanted` grid, `[wanted, size]`."""

    def __init__(self, config: BertConfig, layers: str) -> None:
        super().__init__()
        self.layer_choice, self.size = layers, config.hidden_size * LayerChoice(layers, config.num_hidden_layers).width

    def call(self, encoded: Features, features: Features, *, dropout: Dropout) -> tf.Tensor:
        states = encoded["sequence_output"]
        return tf.gather_nd(states, tf.where(features["wanted"])) if "wanted" in features else states


@keras.saving.register_keras_serializable(package="bert_tf")
class FeatureExtractor(TaskModel[Extraction]):
    """Hidden states of the chosen `layers` for each word (its first piece) or token, of a text of any length.

    >>> model = bert_tf.FeatureExtractor.from_pretrained("google/bert_uncased_L-2_H-128_A-2", layers="1,2")
    >>> answers = model.predict(["Unaffable people"])
    >>> answers["words"].tolist(), answers["features"].shape
    ([['Unaffable', 'people']], (1, 2, 256))
    """

    task_type = Extraction
    uses_pooler = None

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | Path,
        *,
        max_length: int | None = None,
        layers: str | None = None,
        unit: str | None = None,
        added_tokens: Sequence[str] | None = None,
    ) -> Self:
        """Load any encoder to extract features with.

        Args:
            name_or_folder: A Hub name, a model folder, or a folder with Google's TF1 checkpoint.
            max_length: The tokens in a window. By default, all that the model has positions for.
            layers: "last", "sum_last_four", "concat_last_four", or numbers to concatenate, as in "0,6,-1".
            unit: Whether a raw text gets a vector for each "word", the default, or for each "token".
            added_tokens: Words or markers to add to the vocabulary, each as one token.
        """
        settings = given(max_length=max_length, layers=layers, unit=unit)
        return cls.from_settings(name_or_folder, settings | given(added_tokens=added_tokens))

    def new_head(self) -> Head:
        return FeatureHead(self.encoder.config, self.task.layers)

    def call(self, inputs: Features) -> tf.Tensor:  # type: ignore[override]
        """From the tokenizer's output to `[batch, length, size]`, without dropout."""
        return self.logits(inputs)

    @property
    def reduced_size(self) -> int:
        return self.head.size

    def reduced_logits(self, features: Features) -> tf.Tensor:
        """A reply that would be too large is refused before the encoder runs."""
        sizes = [tf.size(features["count"]), tf.reduce_max(features["count"]), self.reduced_size]
        return super().reduced_logits(
            features | {"padding_mask": limited(features["padding_mask"], REPLY_VALUES, sizes)}
        )

    def decode(self, values: tf.Tensor, features: Features) -> Answers:
        return {"features": ragged.padded(values, features["count"]), "count": features["count"]}

    def tokens_from_ids(self, **ids: tf.Tensor) -> Features:
        return wanting_all(super().tokens_from_ids(**ids))

    def answer(self, text: tf.Tensor) -> Answers:  # type: ignore[override]
        words, start, end = find_words(self.tokenizer, text, per_piece=self.task.unit == "token")
        spans, end = cut_spans(text, ragged.spread(words.counts)[0], start, end)
        places = {"words": spans, "start": start, "end": end}
        return self._of_words(words) | {name: ragged.padded(values, words.counts) for name, values in places.items()}

    def word_features(self, words: tf.Tensor, length: tf.Tensor) -> Answers:
        return self._of_words(given_words(self.tokenizer, words, length))

    def signatures(self) -> dict[str, Callable[..., Answers]]:
        return super().signatures() | {Extraction.words_signature: self.word_features}

    def _of_words(self, words: Words) -> Answers:
        features = WordWindows(self.tokenizer, words, self.max_length).features | {"count": words.counts}
        return self.decode(self.reduced_logits(features), features)
