"""A prepared corpus: a vocabulary, shards, and for each part a list of its shards that is written last."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from bert_tf import formats, storage
from bert_tf.errors import InputError, listing
from bert_tf.formats import read_json
from bert_tf.tokenization.tokenizer import Tokenizer

STAMP = formats.CORPUS.stamp
VOCABULARY_FILES = ("vocab.txt", "tokenizer_config.json")


class Shard(NamedTuple):
    name: str
    tokens: int
    documents: int


class PreparedCorpus:
    """What `bert_tf.prepare` wrote."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = folder
        if not (stamp := read_corpus_stamp(folder)):
            raise InputError(f"{folder} is not a prepared corpus, as it has no {STAMP}")
        lists = [part_file(part) for part in range(stamp["parts"])]
        with storage.fetched(folder, [*lists, *VOCABULARY_FILES]) as local:
            if missing := [part for part, name in enumerate(lists) if not (local / name).is_file()]:
                raise InputError(f"{folder} is unfinished; run `bert-tf prepare` again for part {listing(missing)}")
            self.shards = [Shard(**shard) for name in lists for shard in read_json(local / name, list)]
            self.tokenizer = Tokenizer.from_pretrained(local)
        if missing_shards := {shard.name for shard in self.shards} - set(storage.names_in(folder)):
            raise InputError(f"{folder} lacks {listing(sorted(missing_shards), 3)}; run `bert-tf prepare` again")

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self.shards)

    @property
    def checksum(self) -> str:
        """A shard's name has a checksum of its text."""
        return digest([self.shards, vocabulary_digest(self.tokenizer)])


def is_prepared(path: str | Path) -> bool:
    return STAMP in storage.names_in(path)


def read_corpus_stamp(folder: str | Path) -> dict[str, Any]:
    with storage.fetched(folder, [STAMP]) as local:
        return formats.CORPUS.read(local)


def part_file(part: int) -> str:
    return f"part-{part:05}.json"


def vocabulary_digest(tokenizer: Tokenizer) -> str:
    config = dataclasses.replace(tokenizer.config, strip_accents=tokenizer.config.strips_accents)
    return digest([tokenizer.vocabulary, dataclasses.astuple(config)])


def digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
