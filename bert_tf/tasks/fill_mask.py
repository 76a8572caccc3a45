"""The likeliest tokens for each `[MASK]` in a text."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bert_tf.checkpoints import names
from bert_tf.checkpoints.encoder import BertEncoder
from bert_tf.checkpoints.folder import Checkpoint, Weights
from bert_tf.data import ragged
from bert_tf.data.batching import TOKEN_GRIDS, Features, in_length_groups, mapped
from bert_tf.data.texts import PREDICT_BATCH_SIZE, Columns, in_batches
from bert_tf.errors import InputError
from bert_tf.modeling.dropout import Dropout
from bert_tf.modeling.heads import MaskedTokenHead
from bert_tf.pretraining.masking import choose_positions, mask_tokens
from bert_tf.tasks.answering import Answerer, warn_of_truncation
from bert_tf.tasks.fitting import Data
from bert_tf.tasks.reports import Mistake, Report
from bert_tf.tasks.task import Answers, Task
from bert_tf.tasks.task_model import TaskModel
from bert_tf.tokenization.tokenizer import Tokenizer, read_start
from bert_tf.training.losses import token_crossentropy


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskFilling(Task):
    name = "fill_mask"
    metrics = ("accuracy",)
    listed = ("tokens", "token_ids", "scores")
    needs_labels = False

    mask_id: int  # The tokenizer's. It is recorded so that an export can be scored.
    top_k: int = 5

    def truths(self, columns: Columns, y: Sequence[Any]) -> np.ndarray:
        """A text is its own label."""
        if columns and y is not columns["text"]:
            raise InputError("fill-mask learns from the texts alone, so give no labels")
        return np.zeros(len(y), np.int32)

    def report(self, model: Answerer, columns: Columns, truths: np.ndarray) -> Report:
        """Hide 15% of the tokens, the same ones each time, and count how many come back as the first guess."""
        mistakes, masks, rows, truncated = [], 0, 0, 0
        for batch in in_batches(columns, PREDICT_BATCH_SIZE):
            tokens = model.run("tokenize", batch)
            true, length = tokens["token_ids"], np.minimum(tokens["length"], self.max_length)
            places = np.arange(length.max())
            maskable = (places > 0) & (places < length[:, None] - 1)
            positions, real = map(np.asarray, choose_positions(maskable, tf.constant([0, rows])))
            hidden = np.zeros(true.shape, bool)
            hidden[np.nonzero(real)[0], positions[real]] = True
            request = {"token_ids": np.where(hidden, np.int32(self.mask_id), true), "length": tokens["length"]}
            answers = model.run("from_ids", request)
            for row, column, place in zip(*np.nonzero(hidden), hidden.cumsum(axis=1)[hidden] - 1, strict=True):
                if answers["token_ids"][row, place, 0] != true[row, column]:
                    source = batch["text"][row].decode(errors="replace")[
                        tokens["start"][row, column] : tokens["end"][row, column]
                    ]
                    guess, score = answers["tokens"][row, place, 0], answers["scores"][row, place, 0]
                    mistakes.append(Mistake(rows + int(row), source, guess, float(score)))
            masks, rows, truncated = masks + int(hidden.sum()), rows + len(true), truncated + answers["truncated"].sum()
        warn_of_truncation(truncated, rows)
        return Report({"accuracy": (masks - len(mistakes)) / max(masks, 1), "masks": masks, "examples": rows}, mistakes)

    def samples(self, texts: list[Any]) -> list[Any]:
        return [["The capital of [MASK] is [MASK].", *texts[1:]]]


@keras.saving.register_keras_serializable(package="bert_tf")
class MaskFiller(TaskModel):
    """`predict` returns `tokens`, `token_ids` and `scores` as `[batch, masks, top_k]`. `fit` takes texts alone.

    >>> model = bert_tf.MaskFiller.from_pretrained("google-bert/bert-base-uncased", top_k=1)
    >>> model.predict(["The capital of France is [MASK]."])["tokens"].tolist()
    [[['paris']]]
    """

    task_type = MaskFilling
    transformers_head = "ForMaskedLM"
    has_token_targets = has_padded_targets = True

    def __init__(self, encoder: BertEncoder, tokenizer: Tokenizer, **settings: Any) -> None:
        if tokenizer.mask_id is None:
            raise InputError(f"the vocabulary lacks the special token {tokenizer.config.mask_token}")
        super().__init__(encoder, tokenizer, **settings | {"mask_id": tokenizer.mask_id})
        if not 1 <= self.task.top_k <= (limit := min(len(tokenizer.vocabulary), 1000)):
            raise InputError(f"top_k must be from 1 to {limit}, not {self.task.top_k}")

    @classmethod
    def has_head(cls, checkpoint: Checkpoint) -> bool:
        checkpoint.check_tied()
        return checkpoint.has_layer(f"{names.MASKED_TOKEN_HEAD}.transform") and not checkpoint.config.is_decoder

    def _build_head(self) -> None:
        self.head = MaskedTokenHead(self.encoder.config, dtype="float32", name="masked_token_head")

    def call(self, inputs: Features, training: bool = False, dropout: Dropout | None = None) -> tf.Tensor:
        """From the tokenizer's output, and `positions` if only some are wanted, to `[batch, n, vocabulary]` logits."""
        hidden = self.encoder(inputs, training=training, dropout=dropout)["sequence_output"]
        return self.head.on_grid(hidden, self.encoder.token_table())

    def answer(self, text: tf.Tensor) -> Answers:  # type: ignore[override]
        """The one place where a typed special token is not text."""
        parts = tf.strings.split(read_start(text), self.tokenizer.config.mask_token).with_row_splits_dtype(tf.int32)
        pieces = self.tokenizer.wordpiece(parts.values)
        has_mask = tf.cast(ragged.spread(ragged.row_counts(parts.row_splits))[1] > 0, tf.int32)  # Before the part.
        sizes = ragged.row_counts(pieces.row_splits) + has_mask
        part, place = ragged.spread(sizes)
        place -= tf.gather(has_mask, part)
        sources = tf.where(place < 0, 0, tf.gather(pieces.row_splits, part) + place + 1)
        ids = tf.gather(tf.concat([[self.task.mask_id], pieces.ids], axis=0), sources)
        row_splits = tf.gather(ragged.row_splits(sizes), parts.row_splits)
        return self.answer_from_tokens(self.tokenizer.truncate([text], [(ids, row_splits)], self.max_length))

    def answer_from_tokens(self, features: Features) -> Answers:
        top_k = self.task.top_k

        def guess(group: Features) -> tf.Tensor:
            counts = ragged.count_true(group["wanted"])
            positions = ragged.padded(tf.cast(tf.where(group["wanted"])[:, 1], tf.int32), counts)
            tokens = {name: group[name] for name in TOKEN_GRIDS} | {"positions": positions}
            hidden, _ = ragged.real_cells(self.encoder(tokens)["sequence_output"], counts)
            probabilities = tf.nn.softmax(self.head(hidden, self.encoder.token_table()))[
                :, : len(self.tokenizer.vocabulary)
            ]
            scores, ids = tf.math.top_k(probabilities, top_k)
            return tf.concat([scores, tf.cast(ids, tf.float32)], axis=1)

        wanted = (features["token_ids"] == self.task.mask_id) & features["padding_mask"]
        scores, ids = tf.split(in_length_groups(guess, features | {"wanted": wanted}, 2 * top_k), 2, axis=1)
        ids, count = tf.cast(ids, tf.int32), ragged.count_true(wanted)
        return {
            "tokens": ragged.padded_names(self.tokenizer.vocabulary, ids, count),
            "token_ids": ragged.padded(ids, count),
            "scores": ragged.padded(scores, count),
            "count": count,
            "truncated": features["truncated"],
        }

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """Losses and metrics get the hidden tokens' ids as `[batch, n]`, padded with -1, and logits."""
        super().compile(optimizer=optimizer, loss=loss or token_crossentropy, **kwargs)

    def token_batches(self, data: Data, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
        """Training hides other tokens in each epoch. Without a seed, the same ones are hidden every time."""

        def masked(batch: tuple[Any, ...], draw: tf.Tensor) -> tuple[Any, ...]:
            features, _, *weights = batch
            return (*mask_tokens(features, self.tokenizer, tf.stack([draw, 0])), *weights)

        draws = tf.data.Dataset.random(shuffle_seed or 0, rerandomize_each_iteration=shuffle_seed is not None)
        return mapped(tf.data.Dataset.zip(super().token_batches(data, batch_size, shuffle_seed), draws), masked)

    def _head_weights(self) -> Weights:
        return names.masked_token_weights(self.head)
