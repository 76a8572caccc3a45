"""From files of text to a prepared corpus."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import itertools
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tqdm
from absl import logging

from bert_tf import formats, storage
from bert_tf.checkpoints.vocabulary import write_vocabulary
from bert_tf.errors import InputError
from bert_tf.formats import write_json
from bert_tf.modeling.config import BertConfig
from bert_tf.pretraining import prepared
from bert_tf.pretraining.prepared import STAMP, PreparedCorpus, Shard
from bert_tf.pretraining.sentences import split_sentences
from bert_tf.pretraining.shards import Text, read_shard, write_shard
from bert_tf.readers.corpus import Paths, RawCorpus
from bert_tf.tokenization.learning import learn_tokenizer
from bert_tf.tokenization.tokenizer import Tokenizer

SHARD_CHARACTERS = 2**21  # A shard ends with the document that passes this, or inside it at twice this.
_CALL_CHARACTERS = 2**17  # Bounds the tokenizer's working memory.
_PART_BITS = 40  # A document's number starts with its part.

Corpus = Paths | RawCorpus | PreparedCorpus
Paragraphs = list[tuple[int, str]]


def learn_vocabulary(
    corpus: Paths | RawCorpus, vocab_size: int = BertConfig.vocab_size, cased: bool = False
) -> Tokenizer:
    """Learn a WordPiece vocabulary from files of text. A small corpus may give fewer than `vocab_size` tokens."""
    logging.info("Learning a vocabulary.")
    return learn_tokenizer(_found(corpus).texts, vocab_size, cased)


def prepare(
    corpus: Paths | RawCorpus, folder: str | Path, tokenizer: Tokenizer, part: int = 0, parts: int = 1
) -> dict[str, int]:
    """Tokenize files of text into `folder`, and return the counts. The same call finishes one that was cut short.

    With `parts`, only every `parts`-th file is done, so that as many machines can share the work.
    """
    corpus = _found(corpus)
    if not 0 <= part < parts <= len(corpus.files):
        raise InputError(f"part must be from 0 to parts - 1, and parts at most the {len(corpus.files)} files")
    _claim(folder, corpus, tokenizer, parts)
    writer = _ShardWriter(folder, tokenizer, part)
    paragraphs = RawCorpus(corpus.files[part::parts]).paragraphs()
    shards = []
    with tqdm.tqdm(desc="Preparing", unit=" tokens", unit_scale=True, disable=None) as bar:
        for shard in _in_threads(writer.write, enumerate(_in_shards(paragraphs))):
            shards += [shard] * (shard.tokens > 0)
            bar.update(shard.tokens)
    if not shards:
        raise InputError(f"{corpus.files[part].path}: there is no text")
    with storage.published(folder, name := prepared.part_file(part)) as local:
        write_json(local / name, [shard._asdict() for shard in shards])
    current = {shard.name for shard in shards}
    for stale in [name for name in writer.existing if f"{writer.prefix}-" in name and name not in current]:
        storage.remove(storage.join(folder, stale))
    totals = {name: sum(getattr(shard, name) for shard in shards) for name in ("documents", "tokens")}
    return totals | {"shards": len(shards)}


@contextlib.contextmanager
def opened(corpus: Corpus, tokenizer: Tokenizer) -> Iterator[PreparedCorpus]:
    """Files of text are prepared for the while."""
    with tempfile.TemporaryDirectory() as temporary:
        if isinstance(corpus, str | Path) and prepared.is_prepared(corpus):
            corpus = PreparedCorpus(corpus)
        elif not isinstance(corpus, PreparedCorpus):
            prepare(corpus, temporary, tokenizer)
            corpus = PreparedCorpus(temporary)
        if prepared.vocabulary_digest(corpus.tokenizer) != prepared.vocabulary_digest(tokenizer):
            raise InputError(f"{corpus.folder} was prepared with another vocabulary than the model's")
        yield corpus


def _found(corpus: Paths | RawCorpus) -> RawCorpus:
    return corpus if isinstance(corpus, RawCorpus) else RawCorpus.find(corpus)


def _claim(folder: str | Path, corpus: RawCorpus, tokenizer: Tokenizer, parts: int) -> None:
    """Start a corpus, or make sure that the one in the folder is this one."""
    files = prepared.digest(corpus.sizes())
    stamp = {"files": files, "vocabulary": prepared.vocabulary_digest(tokenizer), "parts": parts}
    if stored := prepared.read_corpus_stamp(folder):
        if changed := [name for name in stamp if stored[name] != stamp[name]]:
            raise InputError(f"{folder} was prepared with other {' and '.join(changed)}; give another folder")
        return
    ours = (*prepared.VOCABULARY_FILES, STAMP)
    if any(name not in ours and not name.startswith(".") for name in storage.names_in(folder)):
        raise InputError(f"{folder} already exists; give another folder, or delete it")
    with storage.fetched(folder, prepared.VOCABULARY_FILES) as local:
        if (local / "vocab.txt").is_file() and Tokenizer.from_pretrained(local).vocabulary != tokenizer.vocabulary:
            raise InputError(f"{folder} holds another vocabulary; give another folder")
    with storage.published(folder, STAMP) as local:
        write_vocabulary(local, tokenizer.vocabulary, tokenizer.config)
        formats.CORPUS.write(local, stamp)


@dataclasses.dataclass
class _Chunk:
    paragraphs: Paragraphs
    continues: bool  # Whether its first document began in the shard before.


def _in_shards(paragraphs: Iterable[tuple[int, str]]) -> Iterator[_Chunk]:
    chunk, size = _Chunk([], continues=False), 0
    for document, text in paragraphs:
        if size >= SHARD_CHARACTERS:
            continues = document == chunk.paragraphs[-1][0]
            if not continues or size >= 2 * SHARD_CHARACTERS:
                yield chunk
                chunk, size = _Chunk([], continues), 0
        chunk.paragraphs.append((document, text))
        size += len(text)
    yield chunk


class _ShardWriter:
    def __init__(self, folder: str | Path, tokenizer: Tokenizer, part: int) -> None:
        self.prefix, self.existing = f"part-{part:05}", set(storage.names_in(folder))
        self._folder, self._first_document = folder, part << _PART_BITS

        def tokenize(sentences: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            pieces = tokenizer.wordpiece(sentences)
            return pieces.ids, pieces.row_splits

        self._tokenize = tf.function(tokenize, autograph=False).get_concrete_function(tf.TensorSpec([None], tf.string))

    def write(self, number: int, chunk: _Chunk) -> Shard:
        """A shard is named for its text, so one that is there already is not tokenized again."""
        documents, paragraphs = zip(*chunk.paragraphs, strict=True)
        checksum = zlib.crc32("\n".join(paragraphs).encode(), zlib.crc32(np.array(documents, "<i8").tobytes()))
        path = storage.join(self._folder, name := f"{self.prefix}-{number:06}-{checksum:08x}.tfrecord")
        if name in self.existing:
            text = read_shard(path)
        else:
            calls = np.cumsum(list(map(len, paragraphs))) // _CALL_CHARACTERS
            splits = np.flatnonzero(np.diff(calls, prepend=-1, append=-1))
            text = Text.join([self._text(chunk.paragraphs[start:end]) for start, end in itertools.pairwise(splits)])
            if len(text.tokens):
                write_shard(path, text)
        return Shard(name, len(text.tokens), len(text.document_splits()) - 1 - chunk.continues)

    def _text(self, paragraphs: Paragraphs) -> Text:
        split = [split_sentences(text) for _, text in paragraphs]
        ids, row_splits = self._tokenize(tf.constant(list(itertools.chain.from_iterable(split))))
        lengths = np.diff(row_splits.numpy())
        documents = np.repeat([self._first_document + document for document, _ in paragraphs], list(map(len, split)))
        return Text(ids.numpy(), lengths[lengths > 0], documents[lengths > 0])


def _in_threads(function: Any, calls: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
    """The results in order. `Executor.map` would read all of `calls` first."""
    threads = os.cpu_count() or 1
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        waiting = collections.deque[concurrent.futures.Future]()
        for arguments in calls:
            waiting.append(pool.submit(function, *arguments))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
