"""The tokenizer in the graph: a splitter cuts text into pieces, and a template lays them out in rows."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from bert_tf import storage
from bert_tf.errors import InputError
from bert_tf.hub import DESCRIPTIONS, locate
from bert_tf.schema.limits import MAX_READ_BYTES, REPLY_VALUES
from bert_tf.settings import Settings
from bert_tf.tokenization import ragged
from bert_tf.tokenization.size_checks import limited
from bert_tf.tokenization.template import Template
from bert_tf.tokenization.vocabulary import TokenizerConfig, read_vocabulary, write_tokens, write_vocabulary
from bert_tf.tokenization.wordpiece import WordPiece, character_table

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
        return {
            "token_ids": self._fill(self._specials, [segment.ids for segment in self._segments]),
            "segment_ids": tf.cast(self.padding_mask & is_second, tf.int32),
            "padding_mask": self.padding_mask,
        }

    def place(self, values: tf.Tensor) -> tf.Tensor:
        """An integer for each piece of a lone segment, with 0 at special tokens and padding."""
        return self._fill([0] * len(self._specials), [values])

    def _fill(self, specials: Sequence[int], values: list[tf.Tensor]) -> tf.Tensor:
        return tf.gather(tf.concat([specials, *values], axis=0), self._cells)


class Tokenizer:
    """BERT's tokenizer as TensorFlow ops: it runs eagerly, in `tf.data` and in a SavedModel.

    Args:
        vocabulary: The tokens, by id.
        config: The rules of case and accents, and the special tokens. By default, those of uncased BERT.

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
        self.template = Template.of(ids, config)
        table = character_table(config.do_lower_case, config.strips_accents, config.tokenize_chinese_chars)
        self.splitter = WordPiece(self.vocabulary, config.unk_token, table)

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
        """Write `vocab.txt` and `tokenizer_config.json` to a folder; or the tokens alone to a `.txt` file."""
        folder, name = os.path.split(path) if str(path).endswith(".txt") else (path, "")
        with storage.published(folder or ".", last=name or "vocab.txt") as local:
            if name:
                write_tokens(local / name, self.vocabulary)
            else:
                write_vocabulary(local, self.vocabulary, self.config)

    @property
    def splitting(self) -> tuple[object, ...]:
        """What decides a text's tokens."""
        return self.vocabulary, dataclasses.replace(self.config, strip_accents=self.config.strips_accents)

    def get_config(self) -> Settings:
        return {"vocabulary": list(self.vocabulary), **dataclasses.asdict(self.config)}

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
        pieces = self.splitter(_as_batch(text))
        grid = Grid(self.template, [Segment(pieces.ids, pieces.row_splits[:-1], ragged.row_counts(pieces.row_splits))])
        return {
            "token_ids": grid.features()["token_ids"],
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
        grids = {
            "token_ids": token_ids,
            "segment_ids": tf.zeros_like(token_ids) if segment_ids is None else segment_ids,
        }
        features = {name: tf.gather(grid, source, batch_dims=1) for name, grid in grids.items()}
        return {**features, "padding_mask": columns < kept, "truncated": length > max_length}

    def with_segments(self, features: Features) -> Features:
        """For rows of ids that came without segments: the second text starts after the first separators."""
        middle = self.template.middle
        passed = tf.cumsum(tf.cast(features["token_ids"] == middle[-1], tf.int32), axis=1, exclusive=True)
        is_second = (passed >= middle.count(middle[-1])) & features["padding_mask"]
        return features | {"segment_ids": tf.cast(is_second, tf.int32)}

    def is_text(self, features: Features) -> tf.Tensor:
        """The cells that are neither special tokens nor padding."""
        is_special = tf.reduce_any(features["token_ids"][..., None] == self.template.special_ids, axis=-1)
        return features["padding_mask"] & ~is_special


def read_start(text: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(text, 0, MAX_READ_BYTES)


def _as_batch(text: Texts) -> tf.Tensor:
    return tf.reshape(tf.convert_to_tensor(text, tf.string), [-1])
