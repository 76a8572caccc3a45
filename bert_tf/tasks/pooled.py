"""What the tasks that read the pooled `[CLS]` state share."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.data import ragged
from bert_tf.data.batching import TOKEN_GRIDS, Features
from bert_tf.data.texts import check_pairs
from bert_tf.formats import Settings
from bert_tf.lite.model import PAIRS_SIGNATURE
from bert_tf.modeling.dropout import Dropout
from bert_tf.modeling.layers import Dense
from bert_tf.tasks.fitting import Data
from bert_tf.tasks.task import Answers
from bert_tf.tasks.task_model import TaskModel


class PooledModel(TaskModel):
    transformers_head = "ForSequenceClassification"
    uses_pooler = True
    classifier: Dense

    def call(self, inputs: Features, training: bool = False, dropout: Dropout | None = None) -> tf.Tensor:
        """From the tokenizer's output to logits, `[batch, outputs]`."""
        return self._logits(inputs, dropout or self.encoder.new_dropout(training))

    def _logits(self, inputs: Features, dropout: Dropout) -> tf.Tensor:
        tokens = {name: inputs[name] for name in TOKEN_GRIDS if name in inputs}
        column = tf.zeros_like(inputs["token_ids"][:, :1])
        if self.encoder.config.is_decoder:  # Only its last token has seen the whole text.
            column = tf.maximum(ragged.count_true(tf.cast(inputs["padding_mask"], tf.bool))[:, None] - 1, 0)
        pooled = self.encoder({**tokens, "positions": column}, dropout=dropout)["pooled_output"]
        return tf.cast(self.classifier(self._classifier_dropout(pooled, dropout)), tf.float32)


class TextModel(PooledModel):
    """One answer for a text, or for a pair of texts."""

    @property
    def pairs(self) -> bool | None:
        """Whether the model reads two texts. While it is None either is accepted, and `fit` settles it."""
        return self.task.pairs

    @classmethod
    def _published_settings(cls, checkpoint: Checkpoint) -> Settings:
        has_one_segment = checkpoint.config.type_vocab_size == 1
        return super()._published_settings(checkpoint) | ({"pairs": False} if has_one_segment else {})

    def signatures(self) -> dict[str, Callable[..., Answers]]:
        """A signature's inputs are fixed, so a model that takes either has one more."""
        return super().signatures() | ({PAIRS_SIGNATURE: self.answer} if self.pairs is None else {})

    def tokens_from_ids(self, **ids: tf.Tensor) -> Features:
        """A model that takes either is given no segments, and starts the second after the first `[SEP]`."""
        features = super().tokens_from_ids(**ids)
        if self.pairs is not None or "segment_ids" in ids:
            return features
        is_sep = tf.cast(features["token_ids"] == self.tokenizer.sep_id, tf.int32)
        is_second = (tf.cumsum(is_sep, axis=1, exclusive=True) > 0) & features["padding_mask"]
        return features | {"segment_ids": tf.cast(is_second, tf.int32)}

    def _prepare_for(self, data: Data) -> None:
        check_pairs(self.pairs, data.columns)
        self.task = dataclasses.replace(self.task, pairs="text_pair" in data.columns)

    def token_batches(self, data: Data, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
        check_pairs(self.pairs, data.columns)
        return super().token_batches(data, batch_size, shuffle_seed)
