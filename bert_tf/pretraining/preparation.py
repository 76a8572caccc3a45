"""From files of text to a prepared corpus."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import itertools
import math
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf
import tqdm

from bert_tf import storage
from bert_tf.errors import InputError, listing, log
from bert_tf.modeling.config import BertConfig
from bert_tf.pretraining import prepared
from bert_tf.pretraining.prepared import STAMP, PreparedCorpus, Shard, Stamp, Text, read_shard, write_shard
from bert_tf.readers.corpus import Paths, RawCorpus
from bert_tf.schema import formats
from bert_tf.schema.formats import VOCABULARY_FILES, is_prepared, refuse_prepared
from bert_tf.tokenization.learning import learn_tokenizer
from bert_tf.tokenization.tokenizer import Tokenizer
from bert_tf.tokenization.vocabulary import check_unknown, write_vocabulary

SHARD_CHARACTERS = 2**21  # A shard ends with the document that passes this, or inside it at twice this.
_CALL_CHARACTERS = 2**17  # Bounds the tokenizer's working memory.
_PART_BITS = 40  # A document's number starts with its part.

_PART_FILE = re.compile(r"part-\d+(\.json|-\d+-[0-9a-f]{8}\.tfrecord)")
WRITTEN_FILES = (STAMP, *VOCABULARY_FILES, prepared.part_file(0), "part-00000-000000-00000000.tfrecord")
UNKNOWN_REMEDY = (
    "Learn a vocabulary from this text (no --model or --vocab, or a larger --vocab_size), or start from a model for its"
    " language, such as google-bert/bert-base-multilingual-cased"
)

Corpus = Paths | RawCorpus | PreparedCorpus
Weighted = Mapping[str | Path | PreparedCorpus, float]
Paragraphs = list[tuple[int, str]]

_ABBREVIATIONS = (r"[A-Z]", r"[A-Za-z]\.[A-Za-z]", r"(?:Mr|Ms|Dr|St|Jr|Sr|Mt|No|vs)", r"(?:Mrs|Inc|Ltd|Fig)", "Prof")
# It starts with a set of characters, which lets the search skip all others quickly.
_END = re.compile(
    r"[.!?।؟。！？]"
    + "".join(rf"(?<!\b{abbreviation}\.)" for abbreviation in _ABBREVIATIONS)
    + r"""(?:(?<=[。！？])[”’」』）]*|["'”’)\]]*\s+)"""
)


class OtherCorpusError(InputError):
    """The folder holds a corpus that was prepared from something else."""

    def __init__(self, folder: str | Path, differing: str, remedy: str = "delete it") -> None:
        super().__init__(f"{folder} was prepared with other {differing}; give another folder, or {remedy}")
        self.differing = differing


def learn_vocabulary(
    corpus: Paths | RawCorpus,
    vocab_size: int = BertConfig.vocab_size,
    cased: bool = False,
    *,
    strip_accents: bool = False,
    text_column: str | None = None,
    encoding: str | None = None,
) -> Tokenizer:
    """Learn a WordPiece vocabulary from files of text. A small corpus may give fewer than `vocab_size` tokens.

    Args:
        corpus: Files, folders or patterns.
        vocab_size: The most tokens.
        cased: Whether to keep letter case.
        strip_accents: Whether to drop accents and other marks, as English BERT does.
        text_column: The column to read from tables. By default, all that hold running text.
        encoding: That of the files, if it is not UTF-8, UTF-16 or Windows-1252.

    For example, `bert_tf.learn_vocabulary("my_texts/", 8000).save_pretrained("vocabulary")`.
    """
    corpus = found(corpus, encoding, text_column)
    log.info("Learning a vocabulary.")
    return learn_tokenizer(corpus.texts, vocab_size, cased, strip_accents)


def prepare(
    corpus: Paths | RawCorpus,
    folder: str | Path,
    tokenizer: Tokenizer,
    part: int = 0,
    parts: int = 1,
    *,
    text_column: str | None = None,
    encoding: str | None = None,
) -> dict[str, int]:
    """Tokenize files of text into `folder`, and return the counts.

    The same call finishes a corpus that was cut short, and mends one that is damaged.

    Args:
        corpus: Files, folders or patterns.
        folder: Where the shards go.
        tokenizer: That of the model to pretrain.
        part: Which of the machines this is, from 0. It takes every `parts`-th file.
        parts: How many machines share the files.
        text_column: As for `learn_vocabulary`.
        encoding: As for `learn_vocabulary`.

    For example, `bert_tf.prepare("my_texts/", "prepared", bert_tf.Tokenizer.from_pretrained("vocabulary"))`.
    """
    corpus = found(corpus, encoding, text_column)
    with claimed(folder, corpus, part, parts), _begun(folder, corpus, tokenizer, parts):
        if (stamp := Stamp.read(folder)) and not stamp.reading:
            corpus = dataclasses.replace(corpus, joins_lines=True)
        writer, shards = _ShardWriter(folder, tokenizer, part), list[Shard]()
        chunks = _in_shards(corpus.part(part, parts).paragraphs())
        with tqdm.tqdm(desc="Preparing", unit=" tokens", unit_scale=True, disable=None) as bar:
            for shard in _in_threads(writer.write, chunks):
                shards += [shard] * (shard.tokens > 0)
                bar.update(shard.tokens)
        if not shards and parts == 1:
            raise corpus.no_text_error()
        check_unknown(
            sum(writer.unknown_counts), sum(shard.tokens for shard in shards), listing(corpus.paths, 3), UNKNOWN_REMEDY
        )
        writer.finish(shards)
    totals = {name: sum(getattr(shard, name) for shard in shards) for name in ("documents", "tokens")}
    return totals | {"shards": len(shards)}


@contextlib.contextmanager
def claimed(folder: str | Path, corpus: RawCorpus, part: int = 0, parts: int = 1) -> Iterator[None]:
    """Lock the folder, or with several parts this part's list; and refuse one that holds anything but this corpus."""
    if not 0 <= part < parts <= len(corpus.sizes()):
        raise InputError(f"part must be from 0 to parts - 1, and parts at most the {len(corpus.sizes())} files")
    corpus.check_output(folder, WRITTEN_FILES)
    with storage.locked(folder if parts == 1 else storage.join(folder, prepared.part_file(part))):
        names = storage.names_in(folder)  # First, as another machine may begin the corpus meanwhile.
        if stored := Stamp.read(folder):
            ours = _stamp(corpus, stored.vocabulary, parts)
            before, now = (
                {"files": stamp.files, "parts": stamp.parts} | (stamp.reading or {}) for stamp in (stored, ours)
            )
            if changed := [name for name in before if before[name] != now.get(name)]:
                raise OtherCorpusError(folder, " and ".join(changed))
        elif storage.exists(folder) and not storage.is_folder(folder):
            raise InputError(f"{folder} already exists, and is a file; give a folder")
        elif held := _in_the_way(folder, names, corpus):
            raise InputError(f"{folder} already exists, and holds {held}; give another folder")
        storage.check_writable(folder)
        yield


def found(corpus: Paths | RawCorpus, encoding: str | None = None, text_column: str | None = None) -> RawCorpus:
    if isinstance(corpus, RawCorpus):
        return corpus
    paths = [corpus] if isinstance(corpus, str | Path) else list(corpus)
    refuse_prepared(paths)
    return RawCorpus.find(paths, encoding, text_column)


def located(corpus: Corpus, encoding: str | None = None, text_column: str | None = None) -> RawCorpus | PreparedCorpus:
    if isinstance(corpus, RawCorpus | PreparedCorpus):
        return corpus
    paths = [corpus] if isinstance(corpus, str | Path) else list(corpus)
    if len(paths) == 1 and is_prepared(paths[0]):
        return PreparedCorpus(paths[0])
    return found(paths, encoding, text_column)


def weighted(corpus: Corpus | Weighted) -> list[tuple[RawCorpus | PreparedCorpus, float]]:
    weights = corpus.items() if isinstance(corpus, Mapping) else [(corpus, 1.0)]
    if not weights or not all(isinstance(weight, int | float) and 0 < weight < math.inf for _, weight in weights):
        raise InputError("each corpus needs a weight, which is a number above 0")
    return [(located(source), weight) for source, weight in weights]


def without_dev(
    corpus: RawCorpus | PreparedCorpus, dev: RawCorpus | PreparedCorpus | None
) -> RawCorpus | PreparedCorpus:
    return corpus.without(dev) if isinstance(corpus, RawCorpus) and isinstance(dev, RawCorpus) else corpus


@contextlib.contextmanager
def opened(
    corpus: RawCorpus | PreparedCorpus, tokenizer: Tokenizer, joins_lines: bool = False
) -> Iterator[PreparedCorpus]:
    """Files of text are prepared for the while. `joins_lines` is as for `RawCorpus`."""
    with tempfile.TemporaryDirectory() as temporary:
        if isinstance(corpus, RawCorpus):
            # Under a hidden name, as the temporary folder may be inside the corpus's.
            prepare(
                dataclasses.replace(corpus, joins_lines=joins_lines), folder := Path(temporary, ".corpus"), tokenizer
            )
            corpus = PreparedCorpus(folder)
        if prepared.vocabulary_digest(corpus.tokenizer) != prepared.vocabulary_digest(tokenizer):
            raise InputError(f"{corpus.folder} was prepared with another vocabulary than the model's")
        yield corpus


def _in_the_way(folder: str | Path, names: list[str], corpus: RawCorpus) -> str:
    """A vocabulary and a user's own files, such as a log, may be there."""
    own = {os.path.realpath(file.path) for file in corpus.files} if names else set()
    taken = [name for name in names if name == STAMP or _PART_FILE.fullmatch(name)]
    texts = [name for name in names if os.path.realpath(storage.join(folder, name)) in own]
    others = [name for name in formats.model_files_in(folder) if name not in VOCABULARY_FILES]
    return (formats.kind_of(folder) if names else None) or listing([*taken, *texts, *others], 3)


def _stamp(corpus: RawCorpus, vocabulary: str, parts: int) -> Stamp:
    reading = {"text_column": corpus.text_column, "encoding": corpus.encoding}
    return Stamp(prepared.digest(corpus.sizes()), vocabulary, parts, reading)


@contextlib.contextmanager
def _begun(folder: str | Path, corpus: RawCorpus, tokenizer: Tokenizer, parts: int) -> Iterator[None]:
    """Write the stamp and the vocabulary. If a new corpus's text is then refused, they go again with its shards."""
    stored, before, is_new = Stamp.read(folder), set(storage.names_in(folder)), not storage.exists(folder)
    stamp = stored or _stamp(corpus, prepared.vocabulary_digest(tokenizer), parts)
    if stamp.vocabulary != prepared.vocabulary_digest(tokenizer):
        raise OtherCorpusError(folder, "vocabulary", f"go on with its own: --vocab {folder}")
    has_tokens = bool({"vocab.txt", "tokenizer.json"} & before)
    if not stored and has_tokens and prepared.stored_vocabulary(folder).vocabulary != tokenizer.vocabulary:
        raise InputError(f"{folder} holds another vocabulary; give another folder")
    with storage.published(folder, STAMP) as local:
        write_vocabulary(local, tokenizer.vocabulary, tokenizer.config)
        formats.CORPUS.write(local, stamp._asdict())
    try:
        yield
    except InputError:
        if not stored and parts == 1:  # Or the folder would refuse the mended text.
            for name in set(storage.names_in(folder)) - before:
                if name in WRITTEN_FILES or _PART_FILE.fullmatch(name):
                    storage.remove(storage.join(folder, name))
            if is_new and not storage.names_in(folder):
                storage.remove(folder)
        raise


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
    if chunk.paragraphs:
        yield chunk


class _ShardWriter:
    """Writes one part. A shard is named for its text, so one that is there, and whole, is not tokenized again."""

    def __init__(self, folder: str | Path, tokenizer: Tokenizer, part: int) -> None:
        self._folder, self._part, self._unknown_id = folder, part, tokenizer.unk_id
        self._prefix, self._existing = f"part-{part:05}-", set(storage.names_in(folder))
        self.unknown_counts: list[int] = []  # Of each shard.
        self._finished: dict[str, Shard] | None = None
        if prepared.part_file(part) in self._existing:
            with contextlib.suppress(InputError):  # A damaged list is written anew.
                self._finished = {shard.name: shard for shard in prepared.read_part(folder, part)}

        def tokenize(sentences: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            pieces = tokenizer.splitter(sentences)
            return pieces.ids, pieces.row_splits

        self._tokenize = tf.function(tokenize, autograph=False).get_concrete_function(tf.TensorSpec([None], tf.string))

    def write(self, number: int, chunk: _Chunk) -> Shard:
        documents, paragraphs = zip(*chunk.paragraphs, strict=True)
        checksum = zlib.crc32("\n".join(paragraphs).encode(), zlib.crc32(np.array(documents, "<i8").tobytes()))
        path = storage.join(self._folder, name := f"{self._prefix}{number:06}-{checksum:08x}.tfrecord")
        if not (text := self._stored_text(name, last_document=documents[-1])):
            calls = np.cumsum(list(map(len, paragraphs))) // _CALL_CHARACTERS
            splits = np.flatnonzero(np.diff(calls, prepend=-1, append=-1))
            text = Text.join([self._text(chunk.paragraphs[start:end]) for start, end in itertools.pairwise(splits)])
            if not len(text.tokens):
                return Shard(name, 0, 0)
            if self._finished is not None and name not in self._finished:
                raise OtherCorpusError(self._folder, "text")
            write_shard(path, text)
        self.unknown_counts.append(int(np.sum(text.tokens == self._unknown_id)))
        documents_begun = len(text.document_splits()) - 1 - chunk.continues
        return Shard(name, len(text.tokens), documents_begun, prepared.file_checksum(path))

    def finish(self, shards: list[Shard]) -> None:
        names = {shard.name for shard in shards}
        if self._finished is not None and self._finished.keys() != names:
            raise OtherCorpusError(self._folder, "text")
        with storage.published(self._folder, listed := prepared.part_file(self._part)) as local:
            formats.write_json(local / listed, [dataclasses.asdict(shard) for shard in shards])
        for name in self._existing - names:
            if name.startswith(self._prefix) and _PART_FILE.fullmatch(name):
                storage.remove(storage.join(self._folder, name))

    def _stored_text(self, name: str, last_document: int) -> Text | None:
        if name not in self._existing:
            return None
        try:
            if listed := (self._finished or {}).get(name):
                listed.verify(self._folder)
            text = read_shard(storage.join(self._folder, name))
        except InputError:
            return None
        return text if (self._part << _PART_BITS) + last_document in text.documents[-1:] else None

    def _text(self, paragraphs: Paragraphs) -> Text:
        split = [split_sentences(text) for _, text in paragraphs]
        ids, row_splits = self._tokenize(tf.constant(list(itertools.chain.from_iterable(split))))
        lengths = np.diff(row_splits.numpy())
        numbers = [(self._part << _PART_BITS) + document for document, _ in paragraphs]
        documents = np.repeat(numbers, list(map(len, split)))
        return Text(ids.numpy(), lengths[lengths > 0], documents[lengths > 0])


def _in_threads(write: Callable[[int, _Chunk], Shard], chunks: Iterable[_Chunk]) -> Iterator[Shard]:
    """The results in order. `Executor.map` would read all of `chunks` first."""
    threads = os.cpu_count() or 1
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        waiting = collections.deque[concurrent.futures.Future[Shard]]()
        for number, chunk in enumerate(chunks):
            waiting.append(pool.submit(write, number, chunk))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def split_sentences(paragraph: str) -> list[str]:
    """The parts join up to the paragraph. Pretraining only needs likely places to cut a text, so a rule is enough."""
    ends = [match.end() for match in _END.finditer(paragraph)]
    return [paragraph[start:end] for start, end in zip([0, *ends], [*ends, len(paragraph)], strict=True) if end > start]
