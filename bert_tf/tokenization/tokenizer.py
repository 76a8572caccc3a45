"""The tokenizer in the graph: a splitter cuts text into pieces, and a template lays them out in rows."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf
from tokenizers import decoders

from bert_tf import storage
from bert_tf.errors import InputError
from bert_tf.hub import DESCRIPTIONS, locate
from bert_tf.schema.limits import MAX_READ_BYTES, REPLY_VALUES
from bert_tf.settings import Settings, stable_values, stated_values
from bert_tf.tokenization import ragged
from bert_tf.tokenization.pipeline import CONTINUATION, Pipeline
from bert_tf.tokenization.size_checks import limited
from bert_tf.tokenization.splitters import BertSplitter, PipelineSplitter
from bert_tf.tokenization.template import Template
from bert_tf.tokenization.vocabulary import (
    FIRST_SETTINGS,
    TokenizerConfig,
    read_vocabulary,
    write_tokens,
    write_vocabulary,
)
from bert_tf.tokenization.words import BYTE_SPACE

Features = dict[str, tf.Tensor]  # What the encoder reads: `[batch, length]` grids, padded on the right.
type Texts = str | Sequence[str | bytes] | np.ndarray | tf.Tensor

TOKEN_GRIDS = ("token_ids", "segment_ids", "padding_mask")
_VALUES_PER_CELL = 3  # An id and two offsets; or, for the encoder, an id, a segment and a mask.


class Segment(NamedTuple):
    """Row `i` gets `ids[first[i] : first[i] + count[i]]`."""

    ids: tf.Tensor
    first: tf.Tensor
    count: tf.Tensor


class Grid:
    """Says, for each cell of `[batch, longest]`, which special token or piece the template puts there."""

    def __init__(self, template: Template, segments: Sequence[Segment]) -> None:
        self._template, self._segments = template, segments
        self.length = tf.add_n([segment.count for segment in segments]) + template.overhead(len(segments))
        width = tf.maximum(tf.reduce_max(self.length), 1)
        self.columns = tf.range(limited(width, REPLY_VALUES, [tf.size(self.length), width, _VALUES_PER_CELL]))[None]
        # Cells index padding, the template's tokens, and then the pieces of each segment.
        self._specials = (template.pad, *template.start, *template.middle, *template.end)
        runs, first_piece = [(1, len(template.start))], len(self._specials)
        for number, (ids, first, count) in enumerate(segments):
            runs += [(1 + len(template.start), len(template.middle))] if number else []
            runs.append((first_piece + first[:, None], count[:, None]))
            first_piece += tf.size(ids)
        runs.append((len(self._specials) - len(template.end), len(template.end)))
        self._cells, column = 0, 0
        for source, count in runs:  # Each run overwrites the rest of the row.
            self._cells = tf.where(self.columns >= column, source + self.columns - column, self._cells)
            column += count
        self.padding_mask = self.columns < self.length[:, None]
        self._cells = tf.where(self.padding_mask, self._cells, 0)

    def features(self) -> Features:
        is_second = self.columns >= self._template.second_column(self._segments[0].count[:, None])
        segment_ids = tf.cast(self.padding_mask & is_second, tf.int32) * self._template.second_segment
        if last := self._template.last_segment:
            segment_ids = tf.where(self.columns == self.length[:, None] - 1, last, segment_ids)
        return {
            "token_ids": self._fill(self._specials, [segment.ids for segment in self._segments]),
            "segment_ids": segment_ids,
            "padding_mask": self.padding_mask,
        }

    def place(self, values: tf.Tensor) -> tf.Tensor:
        """An integer for each piece of a lone segment, with 0 at special tokens and padding."""
        return self._fill([0] * len(self._specials), [values])

    def _fill(self, specials: Sequence[int], values: list[tf.Tensor]) -> tf.Tensor:
        return tf.gather(tf.concat([specials, *values], axis=0), self._cells)


class Tokenizer:
    """A model's tokenizer as TensorFlow ops: it runs eagerly, in `tf.data` and in a SavedModel.

    Args:
        vocabulary: The tokens, by id.
        config: The rules of case and accents, and the special tokens. By default, those of uncased BERT.
            For other tokenizers than BERT's, use `from_pretrained`.

    >>> tokenizer = bert_tf.Tokenizer.from_pretrained("google-bert/bert-base-uncased")
    >>> tokenizer(["Hello, world"])["token_ids"].numpy().tolist()
    [[101, 7592, 1010, 2088, 102]]
    """

    def __init__(self, vocabulary: Sequence[str], config: TokenizerConfig | None = None) -> None:
        self.vocabulary = tuple(vocabulary)
        self.config = config = config or TokenizerConfig()
        ids = {token: index for index, token in enumerate(self.vocabulary)}
        for token in (config.pad_token, config.unk_token, config.cls_token, config.sep_token):
            if token not in ids:
                raise InputError(f"the vocabulary lacks the special token {token}")
        self.unk_id, self.mask_id = ids[config.unk_token], ids.get(config.mask_token)
        pipeline = Pipeline(config.pipeline) if config.pipeline else None
        self.template = config.template(ids, pipeline)
        self.splitter = (
            PipelineSplitter(pipeline, config.special_tokens) if pipeline else BertSplitter(self.vocabulary, config)
        )

    @classmethod
    def from_pretrained(cls, name_or_folder: str | Path) -> Self:
        """Read the vocabulary and settings of a Hub model or a folder, or a file with a token on each line."""
        file = Path(name_or_folder).expanduser()
        if storage.is_remote(name_or_folder) and file.suffix == ".txt":
            file = storage.local_folder(os.path.split(name_or_folder)[0], [file.name, *DESCRIPTIONS]) / file.name
            if not file.is_file():
                raise InputError(f"{name_or_folder}: no such file")
        return cls(*read_vocabulary(file if file.is_file() else locate(name_or_folder, weights=False)))

    def save_pretrained(self, path: str | Path) -> None:
        """Write the tokenizer's files to a folder; or, if it is BERT's, the tokens alone to a `.txt` file."""
        folder, name = os.path.split(path) if str(path).endswith(".txt") else (path, "")
        own, other = ("tokenizer.json", "vocab.txt")[:: 1 if self.config.pipeline else -1]
        if name and self.config.pipeline:
            raise InputError("a file of tokens cannot describe this tokenizer; give a folder")
        has_other = not name and storage.exists(storage.join(folder, other))
        if has_other and Tokenizer.from_pretrained(folder).vocabulary != self.vocabulary:
            raise InputError(f"{folder} holds another tokenizer's {other}; give another folder")
        with storage.published(folder or ".", last=name or own) as local:
            if name:
                write_tokens(local / name, self.vocabulary)
            else:
                write_vocabulary(local, self.vocabulary, self.config)

    @functools.cached_property
    def spellings(self) -> list[str]:
        """Each token as it reads in a text. BERT's keep their `##`."""
        if not self.config.pipeline or (pipeline := Pipeline(self.config.pipeline)).model["type"] == "WordPiece":
            return list(self.vocabulary)
        is_bytes, added = pipeline.model["type"] == "BPE", {token.content for token in pipeline.added_tokens}
        decode = (decoders.ByteLevel() if is_bytes else decoders.Metaspace()).decode
        return [token if token in added else decode([token]).strip(" \0") for token in self.vocabulary]

    @functools.cached_property
    def continues_word(self) -> list[bool]:
        """For each token, whether it goes on with a word. By its id alone, that is a guess for all but WordPiece."""
        if not self.config.pipeline or Pipeline(self.config.pipeline).model["type"] == "WordPiece":
            return [token.startswith(CONTINUATION) for token in self.vocabulary]
        return [token[:1].isalnum() and not token.startswith(BYTE_SPACE) for token in self.vocabulary]

    @property
    def splitting(self) -> list[object]:
        """What decides a text's tokens, as JSON values. Prepared corpora store a digest of it."""
        if self.config.pipeline:
            return [self.vocabulary, Pipeline(self.config.pipeline).digest(), dataclasses.astuple(self.template)]
        config = dataclasses.replace(self.config, strip_accents=self.config.strips_accents)
        return [self.vocabulary, stable_values(config, FIRST_SETTINGS)]

    def get_config(self) -> Settings:
        return {"vocabulary": list(self.vocabulary), **stated_values(self.config, FIRST_SETTINGS)}

    @classmethod
    def from_config(cls, config: Settings) -> Self:
        settings = {name: value for name, value in config.items() if name != "vocabulary"}
        return cls(config["vocabulary"], TokenizerConfig(**settings))

    def __call__(self, text: Texts, text_pair: Texts | None = None, max_length: int = 512) -> Features:
        """Encode a batch for the encoder.

        Args:
            text: The texts.
            text_pair: A second text for each. Of a pair, the longer text is cut first.
            max_length: The most tokens in a row, with the special ones.

        Returns:
            `token_ids`, `segment_ids` and `padding_mask` as `[batch, longest]`, and `truncated` as `[batch]`.
        """
        texts = [_as_batch(column) for column in (text, text_pair) if column is not None]
        segments = [self.splitter(read_start(column)) for column in texts]
        return self.truncate(texts, [(pieces.ids, pieces.row_splits) for pieces in segments], max_length)

    def truncate(self, texts: list[tf.Tensor], pieces: list[tuple[tf.Tensor, tf.Tensor]], max_length: int) -> Features:
        """The rest of a call, given the ids and row splits of `read_start` of each of the texts."""
        counts = [ragged.row_counts(row_splits) for _, row_splits in pieces]
        kept = self.template.kept(counts, max_length, tf)
        unread = [tf.strings.length(column) > MAX_READ_BYTES for column in texts]
        segments = [Segment(ids, splits[:-1], count) for (ids, splits), count in zip(pieces, kept, strict=True)]
        truncated = (sum(kept) < sum(counts)) | tf.reduce_any(unread, axis=0)
        return Grid(self.template, segments).features() | {"truncated": truncated}

    def tokenize(self, text: Texts) -> Features:
        """Tokenize whole texts, with the special tokens.

        Returns `token_ids`, `start` and `end` as `[batch, longest]`, and `length` as `[batch]`. Offsets count
        code points, so `text[start:end]` is a token's source; special tokens and padding are at 0, 0.
        """
        pieces = self.splitter.with_offsets(_as_batch(text))
        grid = Grid(self.template, [Segment(pieces.ids, pieces.row_splits[:-1], ragged.row_counts(pieces.row_splits))])
        return {
            "token_ids": tf.where(grid.padding_mask, grid.features()["token_ids"], 0),  # As all replies are padded.
            "start": grid.place(pieces.start),
            "end": grid.place(pieces.end),
            "length": grid.length,
        }

    def from_ids(
        self, token_ids: tf.Tensor, length: tf.Tensor, segment_ids: tf.Tensor | None = None, max_length: int = 512
    ) -> Features:
        """Like calling the tokenizer, for rows that are ids already. Cells past a row's `length` are ignored.

        A row over `max_length` keeps its first tokens and the special ones at its end.
        """
        inside = (length >= 1) & (length <= tf.shape(token_ids)[1]) & (tf.size(length) == tf.shape(token_ids)[0])
        check = tf.Assert(tf.reduce_all(inside), ["each row needs a length from 1 to its width"])
        with tf.control_dependencies([check]):
            kept = tf.minimum(length, max_length)[:, None]
        columns = tf.range(tf.minimum(tf.shape(token_ids)[1], max_length))
        from_end = length[:, None] + tf.minimum(columns - kept, -1)
        source = tf.where(columns < kept - len(self.template.end), columns, from_end)
        if segment_ids is None:
            is_last, last = tf.range(tf.shape(token_ids)[1]) == length[:, None] - 1, self.template.last_segment
            segment_ids = tf.cast(is_last, tf.int32) * last if last else tf.zeros_like(token_ids)
        grids = {"token_ids": token_ids, "segment_ids": segment_ids}
        features = {name: tf.gather(grid, source, batch_dims=1) for name, grid in grids.items()}
        return {**features, "padding_mask": columns < kept, "truncated": length > max_length}

    def with_segments(self, features: Features) -> Features:
        """For rows of ids that came without segments."""
        if not self.template.second_segment:
            return features
        return features | {
            "segment_ids": tf.maximum(features["segment_ids"], tf.cast(self._is_second(features), tf.int32))
        }

    def is_context(self, features: Features) -> tf.Tensor:
        """The cells of the second text itself."""
        mask = features["padding_mask"]
        is_second = features["segment_ids"] == 1 if self.template.second_segment else self._is_second(features)
        return is_second & (tf.range(tf.shape(mask)[1]) < ragged.count_true(mask)[:, None] - len(self.template.end))

    def _is_second(self, features: Features) -> tf.Tensor:
        """The second text starts after the first separators."""
        middle = self.template.middle
        passed = tf.cumsum(tf.cast(features["token_ids"] == middle[-1], tf.int32), axis=1, exclusive=True)
        return (passed >= middle.count(middle[-1])) & features["padding_mask"]

    def is_text(self, features: Features) -> tf.Tensor:
        """The cells that are neither special tokens nor padding."""
        is_special = tf.reduce_any(features["token_ids"][..., None] == self.template.special_ids, axis=-1)
        return features["padding_mask"] & ~is_special


def read_start(text: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(text, 0, MAX_READ_BYTES)


def _as_batch(text: Texts) -> tf.Tensor:
    return tf.reshape(tf.convert_to_tensor(text, tf.string), [-1])
