"""BERT's input format: `[CLS] text [SEP]`, or `[CLS] text [SEP] text_pair [SEP]`."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import tensorflow as tf

from bert_tf import storage
from bert_tf.checkpoints.hub import DESCRIPTIONS, locate
from bert_tf.checkpoints.vocabulary import TokenizerConfig, read_vocabulary, write_tokens, write_vocabulary
from bert_tf.data import ragged
from bert_tf.errors import InputError
from bert_tf.tokenization.characters import character_table
from bert_tf.tokenization.grid import Grid, Segment
from bert_tf.tokenization.limits import MAX_READ_BYTES
from bert_tf.tokenization.wordpiece import WordPiece


class Tokenizer:
    """WordPiece as TensorFlow ops: it runs eagerly, in `tf.data` and in a SavedModel.

    >>> tokenizer = bert_tf.Tokenizer.from_pretrained("google-bert/bert-base-uncased")
    >>> tokenizer(["Hello, world"])["token_ids"].numpy().tolist()
    [[101, 7592, 1010, 2088, 102]]
    """

    def __init__(self, vocabulary: Sequence[str], **settings: Any) -> None:
        """`vocabulary` lists the tokens by id; `settings` are the fields of `TokenizerConfig`."""
        self.vocabulary = tuple(vocabulary)
        self.config = config = TokenizerConfig(**settings)
        ids = {token: index for index, token in enumerate(self.vocabulary)}
        for token in (config.pad_token, config.unk_token, config.cls_token, config.sep_token):
            if token not in ids:
                raise InputError(f"the vocabulary lacks the special token {token}")
        self.pad_id, self.cls_id, self.sep_id = ids[config.pad_token], ids[config.cls_token], ids[config.sep_token]
        self.unk_id, self.mask_id = ids[config.unk_token], ids.get(config.mask_token)
        table = character_table(config.do_lower_case, config.strips_accents, config.tokenize_chinese_chars)
        self.wordpiece = WordPiece(self.vocabulary, config.unk_token, table)

    @classmethod
    def from_pretrained(cls, name_or_folder: str | Path) -> Self:
        """Read the vocabulary and settings of a Hub model or a folder, or a file with a token on each line."""
        file = Path(name_or_folder).expanduser()
        if storage.is_remote(name_or_folder) and file.suffix == ".txt":
            file = storage.local_folder(os.path.split(name_or_folder)[0], [file.name, *DESCRIPTIONS]) / file.name
            if not file.is_file():
                raise InputError(f"{name_or_folder}: no such file")
        vocabulary, config = read_vocabulary(file if file.is_file() else locate(name_or_folder, weights=False))
        return cls(vocabulary, **dataclasses.asdict(config))

    def save_pretrained(self, path: str | Path) -> None:
        """Write `vocab.txt` and `tokenizer_config.json` to a folder; or the tokens alone to a `.txt` file."""
        folder, name = os.path.split(path) if str(path).endswith(".txt") else (path, "")
        with storage.published(folder or ".", last=name or "vocab.txt") as local:
            if name:
                write_tokens(local / name, self.vocabulary)
            else:
                write_vocabulary(local, self.vocabulary, self.config)

    def get_config(self) -> dict[str, Any]:
        return {"vocabulary": list(self.vocabulary), **dataclasses.asdict(self.config)}

    def __call__(self, text: Any, text_pair: Any = None, max_length: int = 512) -> dict[str, tf.Tensor]:
        """Encode a batch for the encoder, cutting the longer text of a pair first.

        Returns `token_ids`, `segment_ids` and `padding_mask` as `[batch, longest]`, and `truncated` as `[batch]`.
        """
        texts = [_as_batch(column) for column in (text, text_pair) if column is not None]
        segments = [self.wordpiece(read_start(column)) for column in texts]
        return self.truncate(texts, [(pieces.ids, pieces.row_splits) for pieces in segments], max_length)

    def truncate(
        self, texts: list[tf.Tensor], pieces: list[tuple[tf.Tensor, tf.Tensor]], max_length: int
    ) -> dict[str, tf.Tensor]:
        """The rest of a call, given the ids and row splits of `read_start` of each of the texts."""
        room = max_length - 1 - len(texts)
        if room < len(texts):
            raise InputError(f"max_length {max_length} leaves no room for text beside [CLS] and [SEP]")
        counts = [ragged.row_counts(row_splits) for _, row_splits in pieces]
        kept = [tf.minimum(counts[0], room)] if len(texts) == 1 else _longest_first(counts[0], counts[1], room)
        unread = [tf.strings.length(column) > MAX_READ_BYTES for column in texts]
        grid = Grid([Segment(ids, splits[:-1], count) for (ids, splits), count in zip(pieces, kept, strict=True)])
        return {**self.encoder_inputs(grid), "truncated": (sum(kept) < sum(counts)) | tf.reduce_any(unread, axis=0)}

    def encoder_inputs(self, grid: Grid) -> dict[str, tf.Tensor]:
        specials = (self.pad_id, self.cls_id, self.sep_id)
        return {
            "token_ids": grid.fill([segment.ids for segment in grid.segments], specials),
            "segment_ids": tf.cast(grid.padding_mask & (grid.columns > grid.segments[0].count[:, None] + 1), tf.int32),
            "padding_mask": grid.padding_mask,
        }

    def tokenize(self, text: Any) -> dict[str, tf.Tensor]:
        """Tokenize whole texts, with `[CLS]` and `[SEP]`.

        Returns `token_ids`, `start` and `end` as `[batch, longest]`, and `length` as `[batch]`. Offsets count
        code points, so `text[start:end]` is a token's source; special tokens and padding are at 0, 0.
        """
        pieces = self.wordpiece(_as_batch(text))
        grid = Grid([Segment(pieces.ids, pieces.row_splits[:-1], ragged.row_counts(pieces.row_splits))])
        return {
            "token_ids": self.encoder_inputs(grid)["token_ids"],
            "start": grid.fill([pieces.start]),
            "end": grid.fill([pieces.end]),
            "length": grid.length,
        }

    def from_ids(
        self, token_ids: tf.Tensor, length: tf.Tensor, segment_ids: tf.Tensor | None = None, max_length: int = 512
    ) -> dict[str, tf.Tensor]:
        """Like calling the tokenizer, for rows that are ids already. Cells past a row's `length` are ignored.

        A row over `max_length` keeps its first tokens and its last, which is `[SEP]`.
        """
        inside = (length >= 1) & (length <= tf.shape(token_ids)[1]) & (tf.size(length) == tf.shape(token_ids)[0])
        with tf.control_dependencies(
            [tf.Assert(tf.reduce_all(inside), ["each row needs a length from 1 to its width"])]
        ):
            kept = tf.minimum(length, max_length)[:, None]
        columns = tf.range(tf.minimum(tf.shape(token_ids)[1], max_length))
        padding_mask = columns < kept
        source = tf.where(columns < kept - 1, columns, length[:, None] - 1)
        grids = {
            "token_ids": token_ids,
            "segment_ids": tf.zeros_like(token_ids) if segment_ids is None else segment_ids,
        }
        features = {name: tf.gather(grid, source, batch_dims=1) for name, grid in grids.items()}
        return {**features, "padding_mask": padding_mask, "truncated": length > max_length}


def read_start(text: tf.Tensor, spare: int = 0) -> tf.Tensor:
    """With a `spare` byte, it still shows whether the text was longer."""
    return tf.strings.substr(text, 0, MAX_READ_BYTES + spare)


def _as_batch(text: Any) -> tf.Tensor:
    return tf.reshape(tf.convert_to_tensor(text, tf.string), [-1])


def _longest_first(first: tf.Tensor, second: tf.Tensor, room: int) -> list[tf.Tensor]:
    """Each text may keep half of the room, and whatever the other leaves. An odd place goes to the longer one."""
    share = (room + tf.cast(first > second, tf.int32)) // 2
    first = tf.minimum(first, tf.maximum(share, room - second))
    return [first, tf.minimum(second, room - first)]
