"""The model that guesses masked tokens."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import keras
import tensorflow as tf

from bert_tf.errors import InputError
from bert_tf.modeling.heads import Head, MaskedTokenHead
from bert_tf.modeling.layers import Dropout
from bert_tf.schema.fill_mask import MASK, MaskFilling
from bert_tf.schema.inputs import Inputs
from bert_tf.schema.labels import LabelledData
from bert_tf.schema.metrics import Scores
from bert_tf.settings import given
from bert_tf.tasks.fitting import KerasLoss, token_crossentropy
from bert_tf.tasks.model import Answers, TaskModel
from bert_tf.tokenization import ragged
from bert_tf.tokenization.added_tokens import AddedTokens
from bert_tf.tokenization.pipeline import AddedToken
from bert_tf.tokenization.text import Text
from bert_tf.tokenization.tokenizer import Features, read_start
from bert_tf.training.batching import IGNORED, Batch, Data, mapped
from bert_tf.training.masking import mask_tokens
from bert_tf.training.strategies import on_this_host

_SCORED_ROWS = 16


class MaskHead(MaskedTokenHead):
    """`[batch, length or positions, vocabulary]`; or, given a `wanted` grid, `[wanted, vocabulary]`."""

    def positions(self, features: Features) -> tf.Tensor | None:
        if "wanted" not in features:
            return super().positions(features)
        return ragged.padded(
            tf.cast(tf.where(features["wanted"])[:, 1], tf.int32), ragged.count_true(features["wanted"])
        )

    def call(self, encoded: Features, features: Features, *, dropout: Dropout) -> tf.Tensor:
        if "wanted" not in features:
            return super().call(encoded, features, dropout=dropout)
        return self.on_tokens(ragged.real_cells(encoded["sequence_output"], ragged.count_true(features["wanted"]))[0])


@keras.saving.register_keras_serializable(package="bert_tf")
class MaskFiller(TaskModel[MaskFilling]):
    """`predict` returns `tokens`, `token_ids` and `scores` as `[batch, masks, top_k]`. `fit` takes texts alone.

    >>> model = bert_tf.MaskFiller.from_pretrained("google-bert/bert-base-uncased", top_k=1)
    >>> model.predict(["The capital of France is [MASK]."])["tokens"].tolist()
    [[['paris']]]
    """

    task_type = MaskFilling
    has_token_targets = has_padded_targets = True

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | Path,
        *,
        max_length: int | None = None,
        top_k: int | None = None,
        added_tokens: Sequence[str] | None = None,
    ) -> Self:
        """Load a pretrained model with its masked-token head.

        Args:
            name_or_folder: A Hub name, a model folder, or a folder with Google's TF1 checkpoint.
            max_length: Tokens that the encoder reads at once. By default, all that it has positions for.
            top_k: The guesses for each mask; 5 by default.
            added_tokens: Words or markers to add to the vocabulary, each as one token.
        """
        settings = given(max_length=max_length, top_k=top_k)
        return cls.from_settings(name_or_folder, settings | given(added_tokens=added_tokens))

    def new_head(self) -> Head:
        tokenizer = self.tokenizer
        if tokenizer.mask_id is None:
            raise InputError(f"the vocabulary lacks the special token {tokenizer.config.mask_token}")
        limit = min(len(tokenizer.vocabulary), 1000)
        if not 1 <= self.task.top_k <= limit:
            raise InputError(f"top_k must be from 1 to {limit}, not {self.task.top_k}")
        self.task = dataclasses.replace(self.task, mask_id=tokenizer.mask_id)
        return MaskHead(self.encoder)

    @property
    def reduced_size(self) -> int:
        return 2 * self.task.top_k

    def reduce(self, logits: tf.Tensor, features: Features) -> tf.Tensor:
        """For each mask, the best guesses' probabilities and then their ids."""
        scores, ids = tf.math.top_k(tf.nn.softmax(logits)[:, : len(self.tokenizer.vocabulary)], self.task.top_k)
        return tf.concat([scores, tf.cast(ids, tf.float32)], axis=1)

    def decode(self, values: tf.Tensor, features: Features) -> Answers:
        scores, ids = tf.split(values, 2, axis=1)
        ids, count = tf.cast(ids, tf.int32), ragged.count_true(features["wanted"])
        return {
            "tokens": ragged.padded_names(self.tokenizer.spellings, ids, count),
            "token_ids": ragged.padded(ids, count),
            "scores": ragged.padded(scores, count),
            "count": count,
        }

    def tokens_from_ids(self, **ids: tf.Tensor) -> Features:
        return self._wanting_masks(super().tokens_from_ids(**ids))

    def _wanting_masks(self, features: Features) -> Features:
        return features | {"wanted": (features["token_ids"] == self.task.mask_id) & features["padding_mask"]}

    def answer(self, text: tf.Tensor) -> Answers:  # type: ignore[override]
        """The one place where a typed special token is not text."""
        names = dict.fromkeys((MASK, self.tokenizer.config.mask_token))
        masks = [AddedToken(self.task.mask_id, name, lstrip=True) for name in names]
        pieces = AddedTokens(masks, self.tokenizer.splitter.split)(Text.decode(read_start(text)))
        tokens = self.tokenizer.truncate([text], [(pieces.ids, pieces.row_splits)], self.max_length)
        return self.answer_from_tokens(self._wanting_masks(tokens))

    def compile(
        self, optimizer: keras.Optimizer | str | None = None, loss: KerasLoss | None = None, **kwargs: object
    ) -> None:
        """Losses and metrics get the hidden tokens' ids as `[batch, n]`, padded with -1, and logits."""
        super().compile(optimizer=optimizer, loss=loss or token_crossentropy, **kwargs)

    def perplexity(self, x: Inputs) -> float:
        """On 15% of the texts' tokens, masked as in pretraining and the same each time."""
        return self.logit_scores(self.predictor.labelled(x).in_memory())["perplexity"]

    @on_this_host
    def logit_scores(self, data: LabelledData) -> Scores:
        batches, total, count = self.token_batches(data, _SCORED_ROWS, None), 0.0, 0
        logits_of = tf.function(self.logits, batches.element_spec[:1], autograph=False)
        for features, targets, *_ in batches:
            masks = int(tf.math.count_nonzero(targets != IGNORED))
            total += float(tf.reduce_mean(token_crossentropy(targets, logits_of(features)))) * masks
            count += masks
        return {"perplexity": math.exp(total / max(count, 1))}

    def token_batches(self, data: Data, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
        """Training hides other tokens in each epoch. Without a seed, the same ones are hidden every time."""

        def masked(batch: Batch, draw: tf.Tensor) -> Batch:
            features, _, *weights = batch
            return (*mask_tokens(features, self.tokenizer, tf.stack([draw, 0])), *weights)

        draws = tf.data.Dataset.random(shuffle_seed or 0, rerandomize_each_iteration=shuffle_seed is not None)
        return mapped(tf.data.Dataset.zip(super().token_batches(data, batch_size, shuffle_seed), draws), masked)
