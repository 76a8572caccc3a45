"""Files for a tagger: CoNLL's columns, lists of words and tags, a word in each row, or texts with spans."""

import collections
import csv
import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from bert_tf.errors import InputError, listing, log, quoted
from bert_tf.readers import column_names
from bert_tf.readers.cells import Cell, MissingLabelError, as_text, is_missing, parse_list, parse_nested, spelt
from bert_tf.readers.column_names import Names, key
from bert_tf.readers.delimited import allow_long_cells
from bert_tf.readers.entities import (
    OUTSIDE,
    OverlapError,
    Scheme,
    Span,
    is_span,
    looks_prefixed,
    parse_spans,
    parse_tag,
)
from bert_tf.readers.examples import LabelColumn
from bert_tf.readers.reading import Reading, find_columns, read_table
from bert_tf.readers.sources import MAX_TITLE_ROWS, SAMPLE_ROWS, Example, Source
from bert_tf.readers.table import Lines, NoLabelsError, Table, repeats

_DOCUMENT_START = "-DOCSTART-"
_CONLLU_WIDTH = 10
_ALL_QUOTED = re.compile(r'"[^\t]*"(\t"[^\t]*")+')
_MAX_MEAN_WORD = 9  # Characters.
_NOUN_PHRASES = {"NP", "NC"}  # They show a column of chunks, as CoNLL-2003 has before its entities.

_PREDICTED = ("start", "end", "type")  # The lists in which `predict` gives its entities.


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


def holds_word_lists(table: Table) -> bool:
    """Prodigy and spaCy list tokens too, but as objects beside the text's spans."""
    named = table.source.text_column is not None or table.has(column_names.WORDS)
    if not named or (words := table.find("text_column", column_names.WORDS)) is None:
        return False
    first = next(filter(None, map(parse_nested, table.values[words][:50])), None)
    if not isinstance(first, list) or isinstance(first[0], dict):
        return False
    if table.labelled and (spans := _span_columns(table)):
        tags = table.find("label_column", column_names.TAGS)
        return tags is not None and tags not in spans
    return True


def read_word_lists(table: Table) -> Reading:
    words = table.require("text_column", column_names.WORDS, "list of words")

    def texts(cells: list[Cell]) -> list[str]:
        return [] if is_missing(spelt(cells[words])[:9]) else list(map(as_text, parse_list(cells[words], "words")))

    if not table.labelled:
        return read_table(table, {"words": words}, texts, len)
    tags = table.require("label_column", column_names.TAGS, "list of tags")
    column = LabelColumn(table, tags, may_be_multi_hot=False)
    scheme = Scheme({column.name(tag) for value in table.values[tags] for tag in parse_nested(value) or ()})

    def label(cells: list[Cell]) -> list[str]:
        if not isinstance(cell := cells[tags], list) and is_missing(spelt(cell)):
            raise MissingLabelError(spelt(cell))
        return scheme.in_bio(list(map(column.name, parse_list(cell, "tags"))))

    return read_table(table, {"words": words, "tags": tags}, texts, label)


def holds_word_rows(table: Table) -> bool:
    """A word in each row, and a column that numbers the sentences."""
    if _sentence_column(table) is None or not table.has(column_names.WORDS):
        return False
    words = table.values[table.require("", column_names.WORDS, "words")]
    return sum(" " in word for word in words) <= len(words) / 10 and parse_nested(words[0]) is None


def read_word_rows(table: Table) -> Reading:
    sentence, word = _sentence_column(table) or 0, table.require("text_column", column_names.WORDS, "words")
    tag = table.require("label_column", column_names.TAGS, "tags") if table.labelled else None
    scheme = Scheme(() if tag is None else set(table.values[tag]))

    def label(cells: list[Cell]) -> str:
        if is_missing(name := spelt(cells[tag or 0])):
            raise InputError("the word has no tag")
        scheme.in_bio([name])
        return name

    columns = {"sentence number": sentence, "word": word, "tag": tag}
    words = read_table(table, columns, lambda cells: [spelt(cells[sentence]), spelt(cells[word])], label)

    def numbered() -> Iterator[tuple[str, Example]]:
        number = ""
        for example in words:
            if any(example.texts):  # Some files write the number only beside the first word.
                yield (number := example.texts[0] or number), example

    def sentences() -> Iterator[Example]:
        for number, group in itertools.groupby(numbered(), lambda pair: pair[0]):
            rows = [example for _, example in group]
            tags = None if tag is None else scheme.in_bio([row.label for row in rows])
            yield Example(rows[0].line, [row.texts[1] for row in rows], tags, number)

    return dataclasses.replace(words, examples=sentences, columns=words.columns | {"id": table.name(sentence)})


def holds_spans(table: Table) -> bool:
    return table.labelled and bool(_span_columns(table))


def read_spans(table: Table) -> Reading:
    """Each example is a raw text. Its label, if the table has them, is a list of `Span`."""
    source, columns = table.source, _span_columns(table) if table.labelled else []
    if table.labelled and not columns:
        columns = [table.require("label_column", column_names.SPANS, "tags or spans")]
    is_predicted = [table.keys[at] for at in columns] == list(_PREDICTED)
    if len(columns) > 1 and not is_predicted:
        raise table.unclear("several columns hold spans", "label_column")
    text = table.find("text_column", column_names.TEXT[:1])
    if text is None:
        text, *second = find_columns(table, (), columns)[0]
        if second:
            raise table.unclear("a tagger reads one text", "text_column")

    entity = table.keys.index("entity") if is_predicted and "entity" in table.keys else None

    def label(cells: list[Cell]) -> list[Span] | OverlapError:
        spans = {table.keys[at]: parse_nested(cells[at]) for at in columns} if is_predicted else cells[columns[0]]
        try:
            found = parse_spans(spans, as_text(cells[text]))
        except OverlapError as error:
            return error
        if entity is not None:
            _check_entities(parse_list(cells[entity], "entities"), found, as_text(cells[text]))
        return found

    roles = dict(zip(_PREDICTED if is_predicted else ["spans"], columns, strict=False))
    rows = read_table(
        table, {"text": text, **roles}, lambda cells: as_text(cells[text]), label, text == table.width - 1
    )

    def examples() -> Iterator[Example]:
        overlapping, first = Lines(), ""
        for example in rows:
            if isinstance(example.label, OverlapError):
                overlapping.add(example.line)
                first, example = first or str(example.label), example._replace(label=example.label.longest)
            yield example
        found = f"Spans overlap in {overlapping.rows}: {overlapping.of(source)}"
        if overlapping and not source.keep_longest_span:
            raise InputError(
                f"{source.place(overlapping.first[0])}: {first}, and a word can have one tag. {found}."
                " Mend them, or give --keep_longest_span"
            )
        if overlapping:
            log.warning("%s: %s. The longest are kept.", source.path, found)

    return dataclasses.replace(rows, examples=examples)


def _check_entities(stated: list[Cell], spans: list[Span], text: str) -> None:
    """Whoever corrects `predict`'s output may change an entity's words and leave its offsets."""
    marked = [text[span.start : span.end] for span in spans]
    if sorted(as_text(each).strip() for each in stated) != sorted(marked):
        raise InputError(
            f'"entity" has {listing(map(quoted, stated)) or "nothing"}, but "start" and "end" mark'
            f' {listing(map(quoted, marked)) or "nothing"}. Make them agree, or delete "entity" from every row'
        )


def _span_columns(table: Table) -> list[int]:
    def has_spans(at: int) -> bool:
        cells = itertools.islice(filter(None, map(parse_nested, table.values[at])), 50)
        lists = (cell.get("entities") if isinstance(cell, dict) else cell for cell in cells)
        return any(isinstance(spans, list) and any(map(is_span, spans)) for spans in lists)

    if table.source.label_column is not None:
        return list(filter(has_spans, [table.require("label_column", (), "spans")]))
    if set(_PREDICTED) <= set(table.keys) and table.values[table.keys.index("start")][0].startswith("["):
        return list(map(table.keys.index, _PREDICTED))
    lists = [at for at, values in enumerate(table.values) if any(value.startswith(("[", "{", "(")) for value in values)]
    return [at for at in lists if table.keys[at] not in ("tokens", "answers") and has_spans(at)]


def _sentence_column(table: Table) -> int | None:
    def numbers_sentences(at: int) -> bool:
        values = table.values[at]
        runs = [value for value, _ in itertools.groupby(filter(None, values))]
        are_numbers = all(len(value) < 40 and any(map(str.isdigit, value)) for value in runs)
        return are_numbers and 0 < len(runs) < 0.7 * len(values)

    named = [at for at, name in enumerate(table.keys) if name and column_names.SENTENCE_NUMBER.fullmatch(name)]
    return next(filter(numbers_sentences, sorted(named, key=lambda at: not table.keys[at].startswith("sent"))), None)
