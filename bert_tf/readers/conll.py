"""CoNLL's columns: a word and its tags on each line, and a blank line after each sentence."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from bert_tf.errors import InputError, listing, quoted
from bert_tf.readers import column_names
from bert_tf.readers.cells import is_missing
from bert_tf.readers.column_names import Names, key
from bert_tf.readers.delimited import allow_long_cells
from bert_tf.readers.reading import Reading
from bert_tf.readers.sources import MAX_TITLE_ROWS, SAMPLE_ROWS, Example, Source
from bert_tf.readers.table import NoLabelsError, repeats
from bert_tf.readers.tags import OUTSIDE, Scheme, looks_prefixed, parse_tag

_DOCUMENT_START = "-DOCSTART-"
_CONLLU_WIDTH = 10
_ALL_QUOTED = re.compile(r'"[^\t]*"(\t"[^\t]*")+')
_MAX_MEAN_WORD = 9  # Characters.
_NOUN_PHRASES = {"NP", "NC"}  # They show a column of chunks, as CoNLL-2003 has before its entities.


class _Line(NamedTuple):
    number: int
    cells: list[str]

    def cell(self, index: int) -> str:
        return self.cells[index].strip() if index < len(self.cells) else ""


class ConllFile:
    """Works out the columns from the first lines, and streams the sentences."""

    def __init__(self, source: Source) -> None:
        allow_long_cells()
        self.source, self._text = source, source.text_file()
        top = list(itertools.islice(self._text, SAMPLE_ROWS))
        top = [line for line in top if line.strip() and not line.startswith(("# ", _DOCUMENT_START))]

        def usual_width(separator: str) -> tuple[int, int]:
            widths = collections.Counter(len(_split(line, separator)) for line in top)
            return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 1))

        self._separator = max("\t ;,", key=lambda separator: usual_width(separator)[0] // max(len(top) // 10, 1))
        lines, width = usual_width(self._separator)
        self._width = width if lines > len(top) / 2 else 1
        if self._width == 1:
            self._separator = "\t"
        self._sample = [line for line in itertools.islice(self._lines(), SAMPLE_ROWS) if self._is_word(line)]
        self._header = next(filter(self._is_header, self._sample[:MAX_TITLE_ROWS]), None)
        self._keys = list(map(key, self._header.cells)) if self._header else []
        self._is_conllu = self._width == _CONLLU_WIDTH and not self._header and self._separator == "\t"
        self._whole = [line for line in self._sample if len(line.cells) == self._width]
        below = [line for line in self._whole if not self._header or line.number > self._header.number]
        self._values = [[line.cell(at) for line in below] for at in range(self._width)]

        # Without names, the tags are the column of entities or else the last, and the words the first of the others.
        tagged = [at for at, values in enumerate(self._values) if _are_entity_tags(values)]
        types = {at: {parse_tag(tag).type for tag in self._values[at]} - {""} for at in tagged}
        self._entity_columns = [at for at in tagged if types[at] and not types[at] & _NOUN_PHRASES]
        default = 3 if self._is_conllu else (self._entity_columns or tagged or [self._width - 1])[-1]
        self._tag = self._find("label_column", column_names.TAGS, default)
        others = (at for at, values in enumerate(self._values) if not all(map(str.isdecimal, values)))
        default = 1 if self._is_conllu else next((at for at in others if at != self._tag and at not in tagged), 0)
        self._word = self._find("text_column", (*column_names.WORDS, {"text"}), default)

    def is_conll(self, plain_tags: bool = True) -> bool:
        """Whether nearly every line is a word and its columns, among blank lines or with tags such as `B-PER`."""
        if self.source.suffix.startswith((".conll", ".iob", ".bio", ".bmes")):
            return True
        rows = self._whole
        if self._width < 2 or len(rows) < 0.9 * (len(self._sample) - MAX_TITLE_ROWS * (len(rows) > 10)):
            return False
        if sum(" " in cell.strip() for row in rows for cell in row.cells) > len(rows) / 10:
            return False
        tags, words = ([row.cell(index) for row in rows] for index in (self._tag, self._word))
        if _are_entity_tags(tags[bool(self._header) :]):
            return True
        # Plain tags: only the sentence breaks tell this from a table of short texts with some empty rows.
        breaks = sum(below.number - above.number > 1 for above, below in itertools.pairwise(rows))
        is_table = "text" in map(key, rows[0].cells)
        has_words = sum(map(len, words)) < _MAX_MEAN_WORD * len(words) and repeats(words)
        return plain_tags and not is_table and has_words and max(len(rows) / 60, 1) < breaks < len(rows) / 2

    @property
    def has_header(self) -> bool:
        return self._header is not None

    def reading(self, labelled: bool) -> Reading:
        path = self.source.path
        if not self._whole:
            raise InputError(f"{path} is empty")
        if labelled and self._width == 1:
            raise NoLabelsError(
                f"{path}: expected a word and its tag on each line, columns of word and tag lists, or character spans"
            )
        is_named = self.source.label_column or any(group.intersection(self._keys) for group in column_names.TAGS)
        if labelled and len(self._entity_columns) > 1 and not is_named:
            found = [
                f"{at + 1} ({sum(tag != OUTSIDE for tag in self._values[at])} tagged words at the top)"
                for at in self._entity_columns
            ]
            raise InputError(f"{path}: several columns mark entities. Give --label_column one of: {listing(found)}")
        used = {"words": self._word} | ({"tags": self._tag} if labelled else {})
        names = [quoted(self._header.cell(at)) if self._header else f"column {at + 1}" for at in range(self._width)]
        columns = {role: names[at] for role, at in used.items() if at < self._width}
        ignored = [name for at, name in enumerate(names) if at not in used.values()]
        # Above a header anything is a title. Without one, a title is set off from the words by its width.
        top = (self._header or self._whole[0]).number
        notes = [f"What is above line {top} is skipped as a title."] if self._sample[0].number < top else []

        def examples() -> Iterator[Example]:
            sentences = self._sentences(top + bool(self._header), labelled)
            if not self.source.document_context:
                return (sentence for _, sentence in sentences)
            documents = itertools.groupby(sentences, lambda numbered: numbered[0])
            return (_joined([sentence for _, sentence in document]) for _, document in documents)

        return Reading(self.source, examples, columns, ignored, notes)

    def _sentences(self, first_line: int, labelled: bool) -> Iterator[tuple[int, Example]]:
        """Yield each sentence with the number of its document."""
        scheme = Scheme(set(self._values[self._tag]) if labelled and self._tag < self._width else ())
        words, document = list[_Line](), 0
        for line in itertools.chain(self._lines(), [_Line(0, [])]):
            starts_document = line.cell(0).startswith((_DOCUMENT_START, "# newdoc"))
            if words and (starts_document or not line.cells):
                try:
                    tags = scheme.in_bio([word.cell(self._tag) for word in words]) if labelled else None
                except InputError as error:
                    raise InputError(
                        f"{self.source.path}, in the sentence at line {words[0].number}: {error}"
                    ) from None
                yield document, Example(words[0].number, [word.cell(self._word) for word in words], tags)
                words = []
            document += starts_document
            # CoNLL-U's lines `3-4` and `5.1` describe a contraction or an ellipsis, and have no tag of their own.
            if (
                line.number < first_line
                or not self._is_word(line)
                or (self._is_conllu and not line.cell(0).isdecimal())
            ):
                continue
            if (
                len(line.cells) != self._width
                or self._word >= self._width
                or (labelled and is_missing(line.cell(self._tag)))
            ):
                raise InputError(
                    f"{self.source.place(line.number)}: expected {self._width} columns, with the word in column"
                    f" {self._word + 1} and its tag in column {self._tag + 1}, but found: {' '.join(line.cells):.60}"
                )
            words.append(line)

    def _lines(self) -> Iterator[_Line]:
        return (_Line(number, _split(line, self._separator)) for number, line in enumerate(self._text, 1))

    def _is_word(self, line: _Line) -> bool:
        """Not a blank line or a comment. `#` may be a word too, but then its line is as wide as the others."""
        if not line.cells or line.cells[0].startswith(_DOCUMENT_START):
            return False
        is_comment = line.cells[0] == "#" or line.cells[0].startswith("# ")
        return not (is_comment and (len(line.cells) != self._width or line.cell(2) == "="))

    def _is_header(self, line: _Line) -> bool:
        """It names both the words and the tags."""
        word_names = {key(self.source.text_column or "text")}.union(*column_names.WORDS)
        tag_names = {key(self.source.label_column or "tag")}.union(*column_names.TAGS)
        keys = {key(cell) for cell in line.cells if not cell.isdecimal()}
        return bool(keys & word_names and keys & tag_names)

    def _find(self, flag: str, groups: Names, default: int) -> int:
        if (name := getattr(self.source, flag)) is None:
            return next((at for group in groups for at, found in enumerate(self._keys) if found in group), default)
        if key(name) in self._keys:
            return self._keys.index(key(name))
        # Out of range, the mistake is reported with the first line that lacks the column.
        return int(name) - 1 if name.isdecimal() and int(name) > 0 else self._width


def _are_entity_tags(cells: list[str]) -> bool:
    return sum(cell.upper() == OUTSIDE or looks_prefixed(cell) for cell in cells) > 0.9 * len(cells)


def _split(line: str, separator: str) -> list[str]:
    line = line.rstrip("\r\n")
    if separator == " ":
        return list(filter(None, line.replace("\t", " ").split(" ")))
    cells = line.split("\t") if separator == "\t" else next(csv.reader([line], delimiter=separator), [])
    if separator == "\t" and '"' in line and (cells[0] == '""""' or _ALL_QUOTED.fullmatch(line)):
        cells = next(csv.reader([line], delimiter=separator))  # As a spreadsheet saves it. Otherwise quotes are words.
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _joined(sentences: list[Example]) -> Example:
    words = [word for sentence in sentences for word in sentence.texts]
    tags = None if sentences[0].label is None else [tag for sentence in sentences for tag in sentence.label]
    return Example(sentences[0].line, words, tags)
