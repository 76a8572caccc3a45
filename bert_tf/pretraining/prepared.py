"""A prepared corpus: a vocabulary, shards, and for each part a list of its shards that is written last."""

import concurrent.futures
import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import tqdm
from absl import logging

from bert_tf import formats, storage
from bert_tf.errors import InputError, listing
from bert_tf.pretraining.shards import Text, damaged, read_shard
from bert_tf.settings import fill_settings, stable_values
from bert_tf.tokenization.tokenizer import Tokenizer

STAMP = formats.CORPUS.stamp
VOCABULARY_FILES = ("vocab.txt", "tokenizer_config.json")
_FIRST_SETTINGS = (
    *("do_lower_case", "strip_accents", "tokenize_chinese_chars"),
    *("pad_token", "unk_token", "cls_token", "sep_token", "mask_token"),
)
_SHOWN_TOKENS = 40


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
        if lost := {*VOCABULARY_FILES, *(shard.name for shard in self.shards)} - names:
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

    def log_summary(self) -> None:
        first = [token for shard in self.shards[:1] for token in shard.read(self.folder).tokens[:_SHOWN_TOKENS]]
        logging.info(
            "The corpus has %s documents and %s tokens. The first are: %r",
            *(f"{count:,}" for count in (self.documents, self.tokens)),
            " ".join(self.tokenizer.vocabulary[token] for token in first),
        )


def is_prepared(path: str | Path) -> bool:
    """A folder of text may have a `corpus.json` too."""
    names = storage.names_in(path)
    return STAMP in names and any(name == "tokenizer_config.json" or name.endswith(".tfrecord") for name in names)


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
    config = dataclasses.replace(tokenizer.config, strip_accents=tokenizer.config.strips_accents)
    return digest([tokenizer.vocabulary, stable_values(config, _FIRST_SETTINGS)])


def file_checksum(path: str) -> str:
    with storage.reading(path) as file:
        return hashlib.sha256(file.read()).hexdigest()


def digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
