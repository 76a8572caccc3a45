"""Words and their tags: CoNLL columns with a word on each line, or a table with a list of words in each row."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator

from absl import logging

from bert_tf.errors import InputError
from bert_tf.readers import column_names
from bert_tf.readers.cells import is_missing, label_name, parse_list, parse_nested
from bert_tf.readers.column_names import key
from bert_tf.readers.examples import parsed, read_classes
from bert_tf.readers.records import READERS
from bert_tf.readers.sources import MAX_TITLE_ROWS, SAMPLE_ROWS, Example, Row, Source
from bert_tf.readers.table import Table, repeats
from bert_tf.readers.tags import OUTSIDE, is_prefixed, retag

_DOCUMENT_START = "-DOCSTART-"
_CONLLU_WIDTH = 10
_ALL_QUOTED = re.compile(r'"[^\t]*"(\t"[^\t]*")+')
_MAX_MEAN_WORD = 9  # Characters.


def read_tagged(source: Source, labelled: bool = True) -> Iterator[Example]:
    """Each row is a list of words; without labels it may be raw text. Tags come in BIO, whatever the file has."""
    if is_conll(source):
        return _read_conll(source, labelled)
    table = Table(source, labelled)
    if labelled and not is_word_list_table(table) and source.suffix not in READERS:
        return _read_conll(source, labelled)
    if not labelled and not is_word_list_table(table):
        return (example._replace(texts=example.texts[0]) for example in read_classes(source, labelled))
    words = table.require("text_column", column_names.WORDS, "list of words")
    tags = table.require("label_column", column_names.TAGS, "list of tags") if labelled else None

    def parse(row: Row) -> Example:
        label = None if tags is None else retag(list(map(label_name, parse_list(row.cell(tags), "tags"))))
        return Example(row.line, list(map(str, parse_list(row.cell(words), "words"))), label)

    return parsed(table, parse)


def is_word_list_table(table: Table) -> bool:
    named = table.source.text_column is not None or table.has(column_names.WORDS)
    words = table.find("text_column", column_names.WORDS) if named else None
    return words is not None and isinstance(parse_nested(table.values[words][0]), list)


def is_conll(source: Source) -> bool:
    """Whether nearly every line is a word and its columns, among blank lines or with tags such as `B-PER`."""
    if source.suffix in READERS:
        return False
    if source.suffix.startswith((".conll", ".iob", ".bio")):
        return True
    file = _Columns(source)
    rows = [row for row in file.sample if len(row.cells) == file.width]
    if file.width < 2 or len(rows) < 0.9 * (len(file.sample) - MAX_TITLE_ROWS * (len(rows) > 10)):
        return False
    cells = [cell for row in rows for index, cell in enumerate(row.cells) if index != file.sentence]
    if sum(" " in cell.strip() for cell in cells) > len(rows) / 10:
        return False
    tags, words = ([row.cell(index) for row in rows] for index in (file.tag, file.word))
    if _are_entity_tags(tags):
        return True
    # Plain tags: only the sentence breaks tell this from a table of short texts with some empty rows.
    breaks = sum(below.line - above.line > 1 for above, below in itertools.pairwise(rows))
    is_table = "text" in map(key, rows[0].cells)
    has_words = sum(map(len, words)) < _MAX_MEAN_WORD * len(words) and repeats(words)
    return not is_table and has_words and max(len(rows) / 60, 1) < breaks < len(rows) / 2


def _are_entity_tags(cells: list[str]) -> bool:
    return sum(cell.upper() == OUTSIDE or is_prefixed(cell) for cell in cells) > 0.9 * len(cells)


class _Columns:
    """The layout of a file with a word on each line."""

    def __init__(self, source: Source) -> None:
        self.source, self._lines = source, source.text_file()
        top = list(itertools.islice(self._lines, SAMPLE_ROWS))
        top = [line for line in top if line.strip() and not line.startswith(("# ", _DOCUMENT_START))]

        def usual_width(separator: str) -> tuple[int, int]:
            widths = collections.Counter(len(_split(line, separator)) for line in top)
            return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 1))

        self._separator = max("\t ;,", key=lambda separator: usual_width(separator)[0] // max(len(top) // 10, 1))
        lines, width = usual_width(self._separator)
        self.width = width if lines > len(top) / 2 else 1
        if self.width == 1:
            self._separator = "\t"
        self.sample = [row for row in itertools.islice(self.rows(), SAMPLE_ROWS) if self.is_word(row)]

        self.header = next(filter(self._is_header, self.sample[:MAX_TITLE_ROWS]), None)
        self.keys = list(map(key, self.header.cells)) if self.header else []
        is_conllu = self.width == _CONLLU_WIDTH and not self.header and self._separator == "\t"
        # Without names, the tags are the last column that looks like tags, and the words the first of the others.
        values = [[row.cell(at) for row in self.sample if len(row.cells) == self.width] for at in range(self.width)]
        tag = max((at for at in range(self.width) if _are_entity_tags(values[at])), default=self.width - 1)
        self.tag = self._find("label_column", column_names.TAGS, 3 if is_conllu else tag)
        others = (at for at in range(self.width) if at != self.tag and not all(map(str.isdecimal, values[at])))
        self.word = self._find("text_column", (*column_names.WORDS, {"text"}), 1 if is_conllu else next(others, 0))
        self.sentence = next((at for at, name in enumerate(self.keys) if name in column_names.SENTENCE_NUMBER), None)
        self._is_conllu = is_conllu

    def rows(self) -> Iterator[Row]:
        return (Row(number, _split(line, self._separator)) for number, line in enumerate(self._lines, 1))

    def is_word(self, row: Row) -> bool:
        """Not a blank line or a comment. `#` may be a word too, but then its line is as wide as the others."""
        if not row.cells or row.cells[0].startswith(_DOCUMENT_START):
            return False
        is_comment = row.cells[0] == "#" or row.cells[0].startswith("# ")
        return not (is_comment and (len(row.cells) != self.width or row.cell(2) == "="))

    def is_annotation(self, row: Row) -> bool:
        """CoNLL-U's lines `3-4` and `5.1` describe a contraction or an ellipsis, and have no tag of their own."""
        return self._is_conllu and not row.cell(0).isdecimal()

    def _is_header(self, row: Row) -> bool:
        """It names both the words and the tags."""
        word_names = {key(self.source.text_column or "text")}.union(*column_names.WORDS)
        tag_names = {key(self.source.label_column or "tag")}.union(*column_names.TAGS)
        keys = {key(cell) for cell in row.cells if not cell.isdecimal()}
        return bool(keys & word_names and keys & tag_names)

    def _find(self, flag: str, groups: tuple[set[str], ...], default: int) -> int:
        if (name := getattr(self.source, flag)) is None:
            return next((at for group in groups for at, found in enumerate(self.keys) if found in group), default)
        if key(name) in self.keys:
            return self.keys.index(key(name))
        # Out of range, the mistake is reported with the first line that lacks the column.
        return int(name) - 1 if name.isdecimal() and int(name) > 0 else self.width


def _split(line: str, separator: str) -> list[str]:
    line = line.rstrip("\n")
    if separator == " ":
        cells = line.replace("\t", " ").split(" ")
        return [cell for cell in cells if cell]
    cells = line.split("\t") if separator == "\t" else next(csv.reader([line], delimiter=separator), [])
    if separator == "\t" and '"' in line and (cells[0] == '""""' or _ALL_QUOTED.fullmatch(line)):
        cells = next(csv.reader([line], delimiter=separator))  # As a spreadsheet saves it. Otherwise quotes are words.
    return Row(0, cells).trimmed().cells if any(map(str.strip, cells)) else []


def _read_conll(source: Source, labelled: bool) -> Iterator[Example]:
    file = _Columns(source)
    if not file.sample:
        raise InputError(f"{source.path} is empty")
    if labelled and file.width == 1:
        raise InputError(f"{source.path}: expected a word and its tag on each line, or columns of word and tag lists")
    sentences = _sentences(file, labelled)
    if not source.document_context:
        return (sentence for _, sentence in sentences)
    return (_joined([sentence for _, sentence in group]) for _, group in itertools.groupby(sentences, lambda s: s[0]))


def _sentences(file: _Columns, labelled: bool) -> Iterator[tuple[int, Example]]:
    """Yield each sentence with the number of its document."""
    source, rows, document, number = file.source, list[Row](), 0, ""
    # Above a header anything is a title. Without one, a title is set off from the words by its width.
    first_line = (
        file.header.line + 1 if file.header else next(r.line for r in file.sample if len(r.cells) == file.width)
    )
    if file.sample[0].line < first_line - bool(file.header):
        logging.warning("%s: the words start at line %d; what is above them is skipped.", source.path, first_line)

    for row in itertools.chain(file.rows(), [Row(0, [])]):
        starts_document = row.cell(0).startswith((_DOCUMENT_START, "# newdoc"))
        renumbered = file.sentence is not None and row.cell(file.sentence) not in ("", number)
        if rows and (starts_document or renumbered or not row.cells):
            tags = retag([row.cell(file.tag) for row in rows]) if labelled else None
            yield document, Example(rows[0].line, [row.cell(file.word) for row in rows], tags)
            rows = []
        document += starts_document
        if file.sentence is not None and renumbered:
            number = row.cell(file.sentence)
        if row.line < first_line or not file.is_word(row) or file.is_annotation(row):
            continue
        if len(row.cells) != file.width or (labelled and is_missing(row.cell(file.tag))):
            raise InputError(
                f"{source.place(row.line)}: expected {file.width} columns, with the word in column {file.word + 1}"
                f" and its tag in column {file.tag + 1}, but found: {' '.join(row.cells):.60}"
            )
        rows.append(row)


def _joined(sentences: list[Example]) -> Example:
    words = [word for sentence in sentences for word in sentence.texts]
    tags = None if sentences[0].label is None else [tag for sentence in sentences for tag in sentence.label]
    return Example(sentences[0].line, words, tags)
