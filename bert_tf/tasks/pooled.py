"""What the tasks that read the pooled `[CLS]` state share."""

import dataclasses

import tensorflow as tf

from bert_tf.data import ragged
from bert_tf.data.batching import TOKEN_GRIDS, Features
from bert_tf.data.texts import check_pairs
from bert_tf.modeling.dropout import Dropout
from bert_tf.modeling.layers import Dense
from bert_tf.tasks.fitting import Data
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

    def _prepare_for(self, data: Data) -> None:
        check_pairs(self.pairs, data.columns)
        self.task = dataclasses.replace(self.task, pairs="text_pair" in data.columns)

    def token_batches(self, data: Data, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
        check_pairs(self.pairs, data.columns)
        return super().token_batches(data, batch_size, shuffle_seed)
