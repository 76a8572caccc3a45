"""A prepared corpus on disk: its stamp, and TFRecord shards with a `tf.train.Example` for each document."""

import concurrent.futures
import dataclasses
import hashlib
import itertools
import json
import os
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf
import tqdm

from bert_tf import storage
from bert_tf.errors import InputError, listing
from bert_tf.schema import formats
from bert_tf.schema.formats import VOCABULARY_FILES, is_prepared
from bert_tf.settings import fill_settings
from bert_tf.tokenization.tokenizer import Tokenizer

_FEATURES = {
    "document": tf.io.FixedLenFeature([], tf.int64),
    "token_ids": tf.io.RaggedFeature(tf.int64),
    "sentence_lengths": tf.io.RaggedFeature(tf.int64),
}

STAMP = formats.CORPUS.stamp


class Text(NamedTuple):
    tokens: np.ndarray  # [tokens]
    lengths: np.ndarray  # [sentences], none of them 0
    documents: np.ndarray  # [sentences], the number of each one's document

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def sentence_splits(self) -> np.ndarray:
        """`[sentences + 1]` places in `tokens`."""
        return np.concatenate([[0], np.cumsum(self.lengths)])

    def document_splits(self) -> np.ndarray:
        """`[documents + 1]` places in `lengths`."""
        return np.flatnonzero(np.diff(self.documents, prepend=-1, append=-1))

    def sentences(self, first: int, end: int | None = None) -> Self:
        start, lengths = self.lengths[:first].sum(), self.lengths[first:end]
        return type(self)(self.tokens[start : start + lengths.sum()], lengths, self.documents[first:end])

    def passage_splits(self, longest: int | None) -> np.ndarray:
        """`[passages + 1]` places in `lengths`. A passage is a document, or about `longest` tokens of a longer one."""
        if longest is None:
            return self.document_splits()
        documents, places = self.document_splits(), self.sentence_splits()
        pieces = (places[:-1] - np.repeat(places[documents[:-1]], np.diff(documents))) // longest
        return np.union1d(documents, np.flatnonzero(np.diff(pieces)) + 1)

    def passages(self, longest: int | None = None) -> list[bytes]:
        """Each in a form that can be compared and hashed."""
        places = self.sentence_splits()[self.passage_splits(longest)].tolist()
        return [self.tokens[start:end].tobytes() for start, end in itertools.pairwise(places)]

    def keeping(self, is_kept: Sequence[bool], longest: int | None = None) -> Self:
        """`is_kept` has a value for each passage."""
        kept = np.repeat(np.array(is_kept, bool), np.diff(self.passage_splits(longest)))  # [sentences]
        return type(self)(self.tokens[np.repeat(kept, self.lengths)], self.lengths[kept], self.documents[kept])

    def without(self, passages: Container[bytes], longest: int | None = None) -> Self:
        return self.keeping([tokens not in passages for tokens in self.passages(longest)], longest)


def write_shard(path: str, text: Text) -> None:
    sentences = text.document_splits()
    tokens = text.sentence_splits()[sentences]
    with storage.writing(path) as aside, tf.io.TFRecordWriter(aside) as writer:
        for first, end, start, stop in zip(sentences, sentences[1:], tokens, tokens[1:], strict=False):
            example = tf.train.Example()
            values = (text.documents[first : first + 1], text.tokens[start:stop], text.lengths[first:end])
            for name, numbers in zip(_FEATURES, values, strict=True):
                example.features.feature[name].int64_list.value.extend(numbers.tolist())
            writer.write(example.SerializeToString())


def read_shard(path: str) -> Text:
    try:
        return Text(*(values.numpy() for values in _read(tf.constant(path))))
    except tf.errors.OpError as error:
        raise damaged(path, "its records cannot be read") from error


def damaged(path: str, problem: str) -> InputError:
    return InputError(f"{path} is missing or damaged: {problem}. Copy it again, or run `bert-tf prepare` again")


@tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
def _read(path: tf.Tensor) -> list[tf.Tensor]:
    records = tf.data.TFRecordDataset(path).batch(2**31).get_single_element()
    found = tf.io.parse_example(records, _FEATURES)
    lengths = found["sentence_lengths"]
    documents = tf.gather(found["document"], lengths.value_rowids())
    return [tf.cast(found["token_ids"].values, tf.int32), lengths.values, documents]


@dataclasses.dataclass(frozen=True)
class Shard:
    name: str
    tokens: int
    documents: int
    sha256: str | None = None  # Release 0.5.0 stored none.

    def read(self, folder: str | Path) -> Text:
        """A TFRecord file checks each record, but not that all are there."""
        text = read_shard(path := storage.join(folder, self.name))
        if len(text.tokens) != self.tokens:
            raise damaged(path, f"it has {len(text.tokens):,} tokens, and should have {self.tokens:,}")
        return text

    def verify(self, folder: str | Path) -> None:
        if self.sha256 is None:
            self.read(folder)
        elif file_checksum(path := storage.join(folder, self.name)) != self.sha256:
            raise damaged(path, "its checksum is not the stored one")


class Stamp(NamedTuple):
    """What a corpus was prepared from."""

    files: str
    vocabulary: str
    parts: int
    reading: dict[str, str | None] | None = None  # How the files were read. Release 0.5.0 did not say.

    @classmethod
    def read(cls, folder: str | Path) -> "Stamp | None":
        if not is_prepared(folder):
            return None
        stored = formats.CORPUS.read(folder)
        if not isinstance(stored.get("parts"), int) or not {"files", "vocabulary"} <= stored.keys():
            raise InputError(f"{storage.join(folder, STAMP)} is damaged; prepare the corpus again, into a new folder")
        return cls(**{name: stored[name] for name in cls._fields if name in stored})


class PreparedCorpus:
    """What `bert_tf.prepare` wrote."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = folder
        if not (stamp := Stamp.read(folder)):
            raise InputError(f"{folder} is not a prepared corpus, as it has no {STAMP}")
        self.stamp, names = stamp, set(storage.names_in(folder))
        if missing := [part for part in range(stamp.parts) if part_file(part) not in names]:
            raise InputError(f"{folder} is unfinished; run `bert-tf prepare` again for part {listing(missing)}")
        self.shards = [shard for part in range(stamp.parts) for shard in read_part(folder, part)]
        if lost := {*formats.vocabulary_files(names), *(shard.name for shard in self.shards)} - names:
            raise InputError(f"{folder} lacks {listing(sorted(lost), 3)}; run `bert-tf prepare` again")
        self.tokenizer = stored_vocabulary(folder)
        if vocabulary_digest(self.tokenizer) != stamp.vocabulary:
            raise InputError(
                f"{' or '.join(VOCABULARY_FILES)} in {folder} has changed since the text was tokenized. Undo that,"
                " or run `bert-tf prepare` with the new vocabulary and another --out"
            )

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self.shards)

    @property
    def checksum(self) -> str:
        """A shard's name has a checksum of its text. Checkpoints hold this value."""
        shards = [(shard.name, shard.tokens, shard.documents) for shard in self.shards]
        return digest([shards, vocabulary_digest(self.tokenizer)])

    def verify(self) -> None:
        """Read every shard now, so that a run does not meet a damaged one days later."""
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            checks = pool.map(lambda shard: shard.verify(self.folder), self.shards)
            list(tqdm.tqdm(checks, "Checking", len(self.shards), leave=False, unit=" shards", disable=None))


def part_file(part: int) -> str:
    return f"part-{part:05}.json"


def read_part(folder: str | Path, part: int) -> list[Shard]:
    with storage.fetched(folder, [name := part_file(part)]) as local:
        listed = formats.read_json(local / name, list)
    try:
        return [fill_settings(Shard, shard, storage.join(folder, name)) for shard in listed]
    except (TypeError, AttributeError) as error:
        raise damaged(storage.join(folder, name), "it is not a list of shards") from error


def stored_vocabulary(folder: str | Path) -> Tokenizer:
    with storage.fetched(folder, VOCABULARY_FILES) as local:
        return Tokenizer.from_pretrained(local)


def vocabulary_digest(tokenizer: Tokenizer) -> str:
    return digest(tokenizer.splitting)


def file_checksum(path: str) -> str:
    with storage.reading(path) as file:
        return hashlib.sha256(file.read()).hexdigest()


def digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
