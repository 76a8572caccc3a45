"""Tables for a tagger: lists of words and tags, a word in each row, or texts with character spans."""

import dataclasses
import itertools
from collections.abc import Iterator

from absl import logging

from bert_tf.errors import InputError
from bert_tf.readers import column_names
from bert_tf.readers.cells import Cell, MissingLabelError, as_text, is_missing, parse_list, parse_nested, spelt
from bert_tf.readers.label_columns import LabelColumn
from bert_tf.readers.reading import Reading, read_table
from bert_tf.readers.sources import Example
from bert_tf.readers.spans import OverlapError, Span, is_span, parse_spans
from bert_tf.readers.table import Lines, Table
from bert_tf.readers.tags import Scheme
from bert_tf.readers.text_columns import find_columns

_PREDICTED = ("start", "end", "type")  # The lists in which `predict` gives its entities.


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

    def label(cells: list[Cell]) -> list[Span] | OverlapError:
        spans = {table.keys[at]: parse_nested(cells[at]) for at in columns} if is_predicted else cells[columns[0]]
        try:
            return parse_spans(spans, as_text(cells[text]))
        except OverlapError as error:
            return error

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
            logging.warning("%s: %s. The longest are kept.", source.path, found)

    return dataclasses.replace(rows, examples=examples)


def _span_columns(table: Table) -> list[int]:
    def has_spans(at: int) -> bool:
        cell = next(filter(None, map(parse_nested, table.values[at])), None)
        first = cell.get("entities") if isinstance(cell, dict) else cell
        return isinstance(first, list) and bool(first) and is_span(first[0])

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
