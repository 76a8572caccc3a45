"""Running text, as documents of paragraphs."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import tensorflow as tf

from bert_tf import storage
from bert_tf.errors import InputError
from bert_tf.readers.examples import read_texts
from bert_tf.readers.records import READERS
from bert_tf.readers.sources import SAMPLE_ROWS, Example, Source

_WIKITEXT_TITLE = re.compile(r" = [^=].* =\s*")
_JSON_OBJECT = re.compile(r'\s*\{\s*"')
_LINE_CHARACTERS = 2**16
_NOT_CORPUS = re.compile(r"[._].*|(readme|license)(\.\w+)?", re.IGNORECASE)

Paths = str | Path | Sequence[str | Path]


@dataclasses.dataclass(frozen=True)
class RawCorpus:
    """Files of text, in a fixed order."""

    files: tuple[Source, ...]

    @classmethod
    @storage.plain_errors()
    def find(cls, paths: Paths, encoding: str | None = None, text_column: str | None = None) -> "RawCorpus":
        """Each path is a file, a folder or a pattern. In a folder, hidden files, READMEs and licences are not text."""
        files = []
        for path in map(storage.join, [paths] if isinstance(paths, str | Path) else paths):
            matches = [path] if storage.exists(path) else sorted(tf.io.gfile.glob(path))
            if not (found := [file for match in matches for file in _files_under(match)]):
                raise InputError(f"{path}: {'the folder has no files' if matches else 'no such file or folder'}")
            files += found
        return cls(tuple(Source(file, encoding, text_column=text_column) for file in dict.fromkeys(files)))

    def paragraphs(self) -> Iterator[tuple[int, str]]:
        """Each with the number of its document. No document spans two files, and a table has one in each row."""
        document = -1
        for source in map(_with_encoding, self.files):
            if table := _as_table(source):
                texts = _row_paragraphs(table)
            else:
                texts = ((number, example.texts[0]) for number, example in read_paragraphs(source, _LINE_CHARACTERS))
            for _, paragraphs in itertools.groupby(texts, key=lambda numbered: numbered[0]):
                document += 1
                yield from ((document, text) for _, text in paragraphs)
        if document < 0:
            raise InputError(f"{self.files[0].path}{' and the other files' * (len(self.files) > 1)}: there is no text")

    def texts(self) -> Iterator[str]:
        return (text for _, text in self.paragraphs())

    def sizes(self) -> list[tuple[str, int]]:
        """The name and bytes of each file."""
        return [(Path(source.path).name, tf.io.gfile.stat(str(source.path)).length) for source in self.files]


def read_running_text(source: Source) -> Iterator[Example]:
    """The texts of a table, or the lines of any other file."""
    if table := _as_table(source := _with_encoding(source)):
        return read_texts(table)
    return (paragraph for _, paragraph in read_paragraphs(source))


def read_paragraphs(source: Source, longest: int = -1) -> Iterator[tuple[int, Example]]:
    """Yield each line that has text, with the number of its document. Lines over `longest` come in pieces.

    Documents end at `</doc>` in WikiExtractor's output, before a title in WikiText, and otherwise at a blank line.
    """
    file = source.text_file()
    first = _first_line(file.lines(_LINE_CHARACTERS))
    is_extracted, is_wikitext = first.startswith("<doc "), bool(_WIKITEXT_TITLE.fullmatch(first))
    lines = _pieces(file.lines(longest)) if longest > 0 else file
    document, above = 0, ""
    for number, (line, below) in enumerate(itertools.pairwise(itertools.chain(lines, [""])), 1):
        text = line.strip()
        if is_extracted:
            document += text.startswith("<doc ")
            text = "" if text.startswith("<doc ") or text == "</doc>" else text
        elif is_wikitext:
            document += bool(_WIKITEXT_TITLE.fullmatch(line)) and not above.strip() and not below.strip()
        else:
            document += bool(text) and not above.strip()
        if text:
            yield document, Example(number, (text,))
        above = line


def _with_encoding(source: Source) -> Source:
    """Finding it may read the whole file, so that is done once."""
    return source if source.suffix in READERS else dataclasses.replace(source, encoding=source.text_file().encoding)


def _as_table(source: Source) -> Source | None:
    if source.suffix in (*READERS, ".csv", ".tsv"):
        return source
    if _JSON_OBJECT.match(_first_line(source.text_file().lines(_LINE_CHARACTERS))):  # As `WikiExtractor --json` writes.
        return dataclasses.replace(source, format=".jsonl")
    return source if source.text_column else None


def _row_paragraphs(table: Source) -> Iterator[tuple[int, str]]:
    for row, example in enumerate(read_texts(table)):
        # JSON can spell half of a surrogate pair, which is no character.
        lines = "\n".join(example.texts).encode(errors="ignore").decode().splitlines()
        yield from ((row, text) for line in lines for piece in _pieces([line]) if (text := piece.strip()))


def _first_line(lines: Iterable[str]) -> str:
    return next(filter(str.strip, itertools.islice(lines, SAMPLE_ROWS)), "")


def _pieces(parts: Iterable[str]) -> Iterator[str]:
    """Cut long lines, which may come in several parts, at a space."""
    rest = ""
    for part in parts:
        text, start = rest + part, 0
        while len(text) - start > _LINE_CHARACTERS:
            end = text.rfind(" ", start + 1, start + _LINE_CHARACTERS - 1)
            yield text[start : (start := end if end > 0 else start + _LINE_CHARACTERS - 1)]
        rest = text[start:]
        if len(part) != _LINE_CHARACTERS or part.endswith("\n"):
            yield rest
            rest = ""
    if rest:
        yield rest


def _files_under(path: str) -> Iterator[str]:
    if not tf.io.gfile.isdir(path):
        yield path
        return
    for name in storage.names_in(path):
        if not _NOT_CORPUS.fullmatch(name):
            yield from _files_under(storage.join(path, name))
