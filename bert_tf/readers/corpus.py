"""Running text, as documents of paragraphs."""

import collections
import dataclasses
import itertools
import logging
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Self

from bert_tf import storage
from bert_tf.errors import InputError, listing, log
from bert_tf.readers.corpus_files import CorpusFile, Kind, find_files, held_out, is_aside, kind_of, unpacked, would_find
from bert_tf.readers.layouts import holds_table, read_texts
from bert_tf.readers.markup import declared_encoding, html_paragraphs, markdown_paragraphs
from bert_tf.readers.sources import SAMPLE_ROWS, Example, Source
from bert_tf.readers.table import NoTextError

_WIKITEXT_TITLE = re.compile(r" = [^=].* =\s*")
_LINE_CHARACTERS = 2**16
_number = operator.itemgetter(0)
_DEEPEST_ARCHIVE = 3
_NAMED_FILES = 20
_FEWEST_LINES, _WIDEST_WRAPPING = 30, 120
_SENTENCE_END = re.compile(r"""[.!?。！？]["'”’)]*$""")
_EACH_LINE = "has no blank lines, so each line is a document."

Paths = str | Path | Sequence[str | Path]
Numbered = Iterator[tuple[int, str]]  # Paragraphs, each with a number that changes from one document to the next.


@dataclasses.dataclass
class RawCorpus:
    """Files of text, in a fixed order. The first pass through them logs what it reads."""

    paths: list[str]
    files: list[CorpusFile]
    encoding: str | None = None
    text_column: str | None = None
    was_read: bool = False
    joins_lines: bool = False  # Never takes a line for a document, as in the corpora that release 0.5.0 began.

    @classmethod
    def find(cls, paths: Paths, encoding: str | None = None, text_column: str | None = None) -> Self:
        """Each path is a file, a folder or a pattern."""
        given = [storage.join(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]
        if not given:
            raise InputError("the corpus is an empty list; give a file, a folder or a pattern")
        corpus = cls(given, find_files(given, encoding), encoding, text_column)
        if not any(file.kind.is_read for file in corpus.files):
            raise corpus.no_text_error()
        return corpus

    def without(self, dev: Self) -> Self:
        files = held_out(self.files, dev.files)
        if not any(file.kind.is_read for file in files):
            raise InputError(
                f"every file of the corpus is also in dev ({listing(dev.paths, 3)}), so none is left to train on."
                " Without dev, a little of the corpus is held out"
            )
        return dataclasses.replace(self, files=files)

    def part(self, part: int, parts: int) -> Self:
        """Every `parts`-th file. Those that are passed over count too, so the rules for that never move a file."""
        if parts == 1:
            return self
        return dataclasses.replace(self, files=[file for file in self.files if file.size is not None][part::parts])

    def sizes(self) -> list[tuple[str, int]]:
        """The name and bytes of each file, read or not. Stored corpora hold a checksum of this."""
        return [(Path(file.path).name, file.size) for file in self.files if file.size is not None]

    def check_output(self, out: str | Path, names: Iterable[str]) -> None:
        """Refuse to write files of those names into `out`, if they would become part of the corpus."""
        for path, name in itertools.product(self.paths, names):
            if would_find(path, file := storage.join(out, name)):
                raise InputError(
                    f"--out is inside the corpus {path}, which would take in {file} next time; give another --out"
                )

    def paragraphs(self) -> Numbered:
        """Each with the number of its document. No document spans two files, and a table has one in each row."""
        reader = _Reader(self, is_quiet=self.was_read)
        self.was_read = True
        return reader.paragraphs()

    def texts(self) -> Iterator[str]:
        """Refuses a corpus that has none."""
        text = None
        for _, text in self.paragraphs():
            yield text
        if text is None:
            raise self.no_text_error()

    def no_text_error(self) -> InputError:
        return InputError(" ".join([f"{listing(self.paths, 3)}: there is no text.", *_passed_over(self.files)]))


class _Reader:
    """One pass through a corpus."""

    def __init__(self, corpus: RawCorpus, is_quiet: bool) -> None:
        self._corpus, self._is_quiet, self._tables = corpus, is_quiet, 0
        self._summaries: set[str] = set()  # A thousand tables with the same columns are described once.

    def paragraphs(self) -> Numbered:
        files = [file for file in self._corpus.files if file.kind.is_read]
        names = listing((_shown(file.path) for file in files), 3)
        self._log(logging.INFO, f"Reading {_counted(len(files), 'file')}: {names}.")
        self._log(logging.WARNING, *_passed_over(self._corpus.files))
        document = -1
        for file in files:
            for _, paragraphs in itertools.groupby(self._of_file(file, file.path, 0), _number):
                document += 1
                for _, text in paragraphs:
                    if names:
                        self._log(logging.INFO, f"The text starts: {text[:200]!r}")
                        names = ""
                    yield document, text
        if self._corpus.text_column and not self._tables:
            self._log(logging.WARNING, f"{listing(self._corpus.paths, 3)} has no table for --text_column to apply to.")
        self._log(logging.INFO, f"Read {_counted(document + 1, 'document')}.")

    def _of_file(self, file: CorpusFile, name: str, depth: int) -> Numbered:
        """`name` is what the user knows the file by, which for an archive's member is not its path."""
        if file.kind in (Kind.TAR, Kind.ZIP):
            return self._of_archive(file, name, depth + 1)
        source = Source(file.path, self._corpus.encoding)
        if file.kind is Kind.HTML:
            page = dataclasses.replace(source, encoding=source.encoding or declared_encoding(file.path)).text_file()
            return _in_pieces(0, html_paragraphs(page.lines(_LINE_CHARACTERS)))
        if file.kind is Kind.MARKDOWN:
            return _in_pieces(0, markdown_paragraphs(source.text_file()))
        source, column = _with_encoding(source), self._corpus.text_column
        table = dataclasses.replace(source, text_column=column)
        if holds_table(source) or (column and self._corpus.paths == [name] and _may_have_column(source, column)):
            return self._of_table(table, name)
        if not self._corpus.joins_lines and _has_document_on_each_line(source):
            if _EACH_LINE not in self._summaries:
                self._summaries.add(_EACH_LINE)
                self._log(logging.INFO, f"{_shown(name)} {_EACH_LINE}")
            return _each_line(source)
        return ((number, example.texts[0]) for number, example in read_paragraphs(source, _LINE_CHARACTERS))

    def _of_table(self, source: Source, name: str) -> Numbered:
        self._tables += 1
        try:
            reading = read_texts(source)
            if (summary := reading.summary()) not in self._summaries and len(self._summaries) < _NAMED_FILES:
                self._summaries.add(summary)
                self._log(logging.INFO, f"{_shown(name)}: {summary}")
            for row, example in enumerate(reading):
                # JSON can spell half of a surrogate pair, which is no character.
                yield from _in_pieces(row, "\n".join(example.texts).encode(errors="ignore").decode().splitlines())
        except NoTextError:
            if name in self._corpus.paths:
                raise
            self._log(logging.WARNING, *_passed_over([CorpusFile(name, Kind.NO_TEXT)]))

    def _of_archive(self, archive: CorpusFile, name: str, depth: int) -> Numbered:
        if depth > _DEEPEST_ARCHIVE:
            raise InputError(f"{archive.path} is an archive inside {_DEEPEST_ARCHIVE} others; unpack them")
        unread, document = list[CorpusFile](), 0
        for member, copy in unpacked(archive.path, is_zip=archive.kind is Kind.ZIP):
            try:
                is_skipped = any(is_aside(part) for part in PurePosixPath(member).parts if part != "..")
                file = CorpusFile(copy, Kind.ASIDE if is_skipped else kind_of(copy, self._corpus.encoding))
                if not file.kind.is_read:
                    unread.append(file._replace(path=f"{name}/{member}"))
                    continue
                for _, paragraphs in itertools.groupby(self._of_file(file, f"{name}/{member}", depth), _number):
                    document += 1
                    yield from ((document, text) for _, text in paragraphs)
            except InputError as error:
                raise InputError(str(error).replace(copy, f"{archive.path}/{member}")) from error
        self._log(logging.WARNING, *_passed_over(unread))

    def _log(self, level: int, *lines: str) -> None:
        for line in () if self._is_quiet else lines:
            log.log(level, "%s", line)


def _passed_over(files: Iterable[CorpusFile]) -> list[str]:
    """A sentence for each reason."""
    paths = collections.defaultdict(list)
    for file in files:
        if not file.kind.is_read:
            paths[file.kind].append(_shown(file.path))
    return [f"Passed over ({kind.value}): {listing(paths[kind], _NAMED_FILES)}." for kind in paths]


def _shown(path: str) -> str:
    return path if path.isprintable() else repr(path)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _in_pieces(number: int, lines: Iterable[str]) -> Numbered:
    return ((number, text) for line in lines for piece in _pieces([line]) if (text := piece.strip()))


def read_running_text(source: Source) -> Iterator[Example]:
    """The texts of a table, or the lines of any other file."""
    if holds_table(source := _with_encoding(source)):
        return iter(read_texts(source))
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


def _has_document_on_each_line(source: Source) -> bool:
    """It has many lines, no blank one between them, and is not prose that was wrapped at a fixed width."""
    lines = source.text_file().lines(_LINE_CHARACTERS)
    first = [line.strip() for line in itertools.islice(filter(str.strip, lines), SAMPLE_ROWS)]
    if len(first) < _FEWEST_LINES or first[0].startswith("<doc "):
        return False
    width = sorted(map(len, first))[len(first) * 19 // 20]
    is_cut = [len(line) > 0.75 * width and not _SENTENCE_END.search(line) for line in first]
    if width <= _WIDEST_WRAPPING and sum(is_cut) > 0.6 * len(first):
        return False
    lines = source.text_file().lines(_LINE_CHARACTERS)
    blocks = (has_text for has_text, _ in itertools.groupby(lines, lambda line: not line.isspace()) if has_text)
    return len(list(itertools.islice(blocks, 2))) == 1


def _each_line(source: Source) -> Numbered:
    for number, line in enumerate(_pieces(source.text_file().lines(_LINE_CHARACTERS))):
        if text := line.strip():
            yield number, text


def _with_encoding(source: Source) -> Source:
    """Finding it may read the whole file, so that is done once."""
    if source.suffix in (".parquet", ".xlsx"):
        return source
    return dataclasses.replace(source, encoding=source.text_file().encoding)


def _may_have_column(source: Source, column: str) -> bool:
    """The flag serves dev too, and either corpus may be prose."""
    return column.isdecimal() or column.lower() in _first_line(source.text_file().lines(_LINE_CHARACTERS)).lower()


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
