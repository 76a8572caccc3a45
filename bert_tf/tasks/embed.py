"""One vector for a whole text."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.checkpoints.pooling_files import POOLINGS, describe_embedder, read_embedder
from bert_tf.data import ragged
from bert_tf.data.batching import TOKEN_GRIDS, Features, in_length_groups, mapped
from bert_tf.data.texts import COLUMNS, Columns, text_columns
from bert_tf.errors import InputError, listing
from bert_tf.modeling.dropout import Dropout
from bert_tf.readers.cells import parse_numbers
from bert_tf.tasks.answering import Answerer
from bert_tf.tasks.fitting import Data
from bert_tf.tasks.headless import HeadlessModel
from bert_tf.tasks.metrics import correlations, ranks
from bert_tf.tasks.regress import sampled_scores
from bert_tf.tasks.reports import Report, numeric_mistakes
from bert_tf.tasks.task import Answers, Task
from bert_tf.training.losses import cosent

_NEEDS_PAIRS = "an embedder is trained and scored on pairs of texts, each with a number for how alike they are"
# Named as in sentence-transformers. Each compares the rows of two `[pairs, size]` arrays.
_SIMILARITIES = {
    "cosine": lambda first, second: _cosines(first, second).numpy(),
    "dot": lambda first, second: (first * second).sum(axis=1),
    "euclidean": lambda first, second: -np.linalg.norm(first - second, axis=1),
    "manhattan": lambda first, second: -np.abs(first - second).sum(axis=1),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Embedding(Task):
    name = "embed"
    metrics = ("pearson", "spearman")
    inputs = COLUMNS

    pooling: str = "mean"
    normalize: bool = False
    layers: str = "last"
    prompt: str = ""  # Goes in front of every text.
    prompts: dict[str, str] = dataclasses.field(default_factory=dict)  # All that the model knows, by name.
    include_prompt: bool = True  # Whether the pooling covers `[CLS]` and the prompt's tokens.
    truncate_dim: int | None = None  # Keeps the first numbers of the embedding, after it was normalized.
    similarity: str = "cosine"  # Of two embeddings, in `score`.

    def __post_init__(self) -> None:
        for name, supported in (("pooling", POOLINGS), ("similarity", _SIMILARITIES)):
            if getattr(self, name) not in supported:
                raise InputError(f'{name} "{getattr(self, name)}" is not one of: {listing(supported)}')
        if self.truncate_dim is not None and self.truncate_dim < 1:
            raise InputError(f"truncate_dim must be at least 1, not {self.truncate_dim}")
        if self.prompt and self.prompt not in self.prompts.values():
            object.__setattr__(self, "prompts", {**self.prompts, "default": self.prompt})

    def columns(self, x: Any) -> Columns:
        if "text_pair" in (columns := super().columns(x)):
            raise InputError(
                "an embedder reads single texts, but was given pairs; on the command line give --text_column"
            )
        return columns

    def labelled_columns(self, x: Any) -> Columns:
        if "text_pair" not in (columns := text_columns(x)):
            raise InputError(_NEEDS_PAIRS)
        return columns

    def truths(self, columns: Columns, y: Sequence[Any]) -> np.ndarray:
        return parse_numbers(y)

    def report(self, model: Answerer, columns: Columns, truths: np.ndarray) -> Report:
        first, second = (model.all_answers_to({"text": columns[name]})["embedding"] for name in COLUMNS)
        found = _SIMILARITIES[self.similarity](first, second)
        errors = np.abs(ranks(truths) - ranks(found)) / len(truths)
        return Report(correlations(truths, found) | {"examples": len(truths)}, numeric_mistakes(truths, found, errors))


@keras.saving.register_keras_serializable(package="bert_tf")
class TextEmbedder(HeadlessModel):
    """`predict` returns `embedding` and `truncated`. A sentence-transformers model keeps its settings.

    >>> model = bert_tf.TextEmbedder.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    >>> cat, kitten, tax = model.predict(["A cat", "A kitten", "Income tax"])["embedding"]
    >>> bool(cat @ kitten > cat @ tax)
    True
    """

    task_type = Embedding

    @classmethod
    def _published_settings(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        return read_embedder(checkpoint.folder) | {"max_length": checkpoint.max_length}

    def _build_head(self) -> None:
        super()._build_head()
        self.size = min(self.size, self.task.truncate_dim or self.size)
        prompt = self.task.prompt
        pieces = self.tokenizer.wordpiece(tf.constant([prompt, "a", f"{prompt}a"]))
        alone, text, joined = np.split(pieces.ids.numpy(), pieces.row_splits[1:-1])
        if [*alone, *text] != [*joined]:
            raise InputError(f"the prompt {prompt!r} would run into a text's first word; end it with a space")
        self._prompt_ids = alone

    def tokenize(self, **inputs: tf.Tensor) -> Features:
        return self._prompted(super().tokenize(**inputs))

    def tokens_from_ids(self, **ids: tf.Tensor) -> Features:
        return self._prompted(super().tokens_from_ids(**ids))

    def _prompted(self, features: Features) -> Features:
        """The prompt goes in as ids, after `[CLS]`, so that callers of `from_ids` and the flatbuffer get it too."""
        if not (count := len(self._prompt_ids)):
            return features
        if count + 2 >= self.max_length:
            raise InputError(f"max_length {self.max_length} leaves no room for text beside a prompt of {count} tokens")
        ids = features["token_ids"]
        prompt = tf.zeros_like(ids[:, :1]) + self._prompt_ids
        length = ragged.count_true(features["padding_mask"]) + count
        ids = tf.concat([ids[:, :1], prompt, ids[:, 1:]], axis=1)
        longer = self.tokenizer.from_ids(ids, length, max_length=self.max_length)
        return longer | {"truncated": features["truncated"] | longer["truncated"]}

    def call(self, inputs: Features, training: bool = False, dropout: Dropout | None = None) -> tf.Tensor:
        """From the tokenizer's output to `[batch, size]`. With `pair_rows`, `[pairs, 2]`, to those rows' cosines."""
        tokens, pooling = {name: inputs[name] for name in TOKEN_GRIDS if name in inputs}, self.task.pooling
        first = len(self._prompt_ids) + 1 if self.task.prompt and not self.task.include_prompt else 0
        if pooling == "cls":
            tokens["positions"] = tf.zeros_like(inputs["token_ids"][:, :1]) + first
        states = self.encoder(tokens, training=training, dropout=dropout, layers=self.task.layers)["sequence_output"]
        states, mask = tf.cast(states, tf.float32), tf.expand_dims(tf.cast(inputs["padding_mask"], tf.bool), 2)
        if first and pooling != "cls":
            states, mask = states[:, first:], mask[:, first:]
        if pooling == "cls":
            embedding = states[:, 0]
        elif pooling == "max":
            embedding = tf.reduce_max(tf.where(mask, states, tf.float32.min), axis=1)
        else:
            count = tf.reduce_sum(tf.cast(mask, tf.float32), axis=1)
            embedding = tf.reduce_sum(states, axis=1) / (count if pooling == "mean" else tf.sqrt(count))
        if "pair_rows" in inputs:
            return _cosines(*tf.unstack(tf.gather(embedding[:, : self.size], inputs["pair_rows"]), 2, axis=1))
        return (tf.nn.l2_normalize(embedding, axis=1) if self.task.normalize else embedding)[:, : self.size]

    def answer_from_tokens(self, features: Features) -> Answers:
        return {"embedding": in_length_groups(self, features, self.size), "truncated": features["truncated"]}

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """Losses and metrics get each pair's score and cosine. The default is CoSENT, which compares their orders."""
        super().compile(optimizer=optimizer, loss=loss or cosent, **kwargs)

    def _prepare_for(self, data: Data) -> None:
        if self.loss is cosent and len(scores := np.unique(sampled_scores(data))) == 1:
            raise InputError(
                f"every pair has the score {scores[0]:g}, but an embedder learns from the order of the scores;"
                " add pairs that are less alike, such as texts of different rows with the score 0"
            )

    def token_batches(self, data: Data, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
        if shuffle_seed is not None and self.loss is cosent and batch_size <= self.step_settings.accumulation_steps:
            raise InputError("an embedder learns by comparing pairs, so each part of a batch needs two or more")

        def tokenize(inputs: dict[str, tf.Tensor], *rest: tf.Tensor) -> tuple[Any, ...]:
            if "text_pair" not in inputs:
                raise InputError(_NEEDS_PAIRS)
            features = self.tokenize(text=tf.reshape(tf.stack([inputs[name] for name in COLUMNS], axis=1), [-1]))
            pair_rows = tf.reshape(tf.range(tf.size(features["truncated"])), [-1, 2])
            truncated = tf.reduce_any(tf.gather(features["truncated"], pair_rows), axis=1)
            return (features | {"pair_rows": pair_rows, "truncated": truncated}, *rest)

        return mapped(data.batches(batch_size, shuffle_seed), tokenize)

    def take_features(self, features: Features, rows: tf.Tensor) -> Features:
        token_rows = tf.reshape(tf.gather(features["pair_rows"], rows), [-1])
        pair_rows = tf.reshape(tf.range(tf.size(token_rows)), [-1, 2])
        return {name: tf.gather(features[name], token_rows) for name in TOKEN_GRIDS} | {"pair_rows": pair_rows}

    def _descriptions(self) -> dict[str, Any]:
        if self.task.layers != "last":  # sentence-transformers has no way to say so.
            return super()._descriptions()
        return super()._descriptions() | describe_embedder(self.settings(), self.encoder.config.hidden_size)


def _cosines(first: Any, second: Any) -> tf.Tensor:
    return tf.reduce_sum(tf.nn.l2_normalize(first, axis=1) * tf.nn.l2_normalize(second, axis=1), axis=1)
