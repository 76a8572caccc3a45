"""Tables of texts, or pairs of texts, with a label, a number or several labels for each."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from absl import logging

from bert_tf.errors import InputError, listing
from bert_tf.readers import column_names
from bert_tf.readers.cells import label_name, parse_label, parse_label_list, parse_number
from bert_tf.readers.sources import Example, Row, Source
from bert_tf.readers.table import Table, is_numeric, repeats

_FLAGS = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True, "": False}
_SHOWN_LINES = 5


def read_classes(source: Source, labelled: bool = True) -> Iterator[Example]:
    """Stream every row, in order, with its label. What is skipped or mended on the way is logged."""
    return _read(Table(source, labelled), column_names.LABEL if labelled else None, parse_label)


def read_texts(source: Source) -> Iterator[Example]:
    """The running text of each row of a table, for a corpus."""
    return read_classes(source, labelled=False)


def read_scores(source: Source, labelled: bool = True) -> Iterator[Example]:
    return _read(Table(source, labelled), column_names.SCORE if labelled else None, parse_number)


def read_label_lists(source: Source, labelled: bool = True) -> Iterator[Example]:
    """A row's labels are in one cell, or each label has a column of zeros and ones."""
    table = Table(source, labelled)
    flags = [
        index for index in table.unused() if table.titles[index] and set(map(_flag, table.values[index])) <= {0, 1}
    ]
    if not labelled or len(flags) < 2 or table.find("label_column", column_names.LABEL_LIST) is not None:
        return _read(table, column_names.LABEL_LIST if labelled else None, parse_label_list)

    def labels(row: Row) -> list[str]:
        if unclear := [index for index in flags if _flag(row.cell(index)) is None]:
            raise InputError(f'"{table.titles[unclear[0]]}" must be 0 or 1, not "{row.cell(unclear[0])}"')
        return [table.titles[index] for index in flags if _flag(row.cell(index))]

    texts = _named_texts(table)
    if texts[0] is None:
        texts = (_only(table, table.unused(*flags), "text"), *texts[1:])
    return _examples(table, texts, labels)


def parsed(table: Table, parse: Callable[[Row], Example], last_is_text: bool = False) -> Iterator[Example]:
    """Apply `parse` to each row, adding the file and line to what it refuses, and note the rows with an empty text."""
    count, blank, lines = 0, 0, list[int]()
    for row in table.rows(last_is_text):
        try:
            example = parse(row)
        except InputError as error:
            raise InputError(f"{table.source.place(row.line)}: {error}") from None
        count, blank = count + 1, blank + (isinstance(example.texts, tuple) and not all(example.texts))
        if len(lines) < min(blank, _SHOWN_LINES):
            lines.append(row.line)
        yield example
    if blank == count:
        raise InputError(f"{table.source.path}: the text is empty in every row; check --text_column")
    if blank:
        logging.warning(
            "%s: %d rows have an empty text, and are kept: line %s.", table.source.path, blank, listing(lines)
        )


def _read(table: Table, names: Sequence[set[str]] | None, parse: Callable[[str], Any]) -> Iterator[Example]:
    texts, label = _find_columns(table, names)
    return _examples(table, texts, lambda row: None if label is None else parse(row.cell(label)))


def _examples(table: Table, texts: Sequence[Any], label: Callable[[Row], Any]) -> Iterator[Example]:
    def parse(row: Row) -> Example:
        example = Example(row.line, tuple(map(row.cell, texts)), label(row))
        if isinstance(example.label, float) and not any(example.texts):
            raise InputError("there is a number but no text; if the row is a total, delete it")
        return example

    return parsed(table, parse, last_is_text=tuple(texts) == (table.width - 1,))


def _find_columns(table: Table, label_names: Sequence[set[str]] | None) -> tuple[tuple[int, ...], int | None]:
    """Without a telling name, a column is taken only when no other could be meant."""
    text, *text_pair = _named_texts(table)
    label = None if label_names is None else table.find("label_column", label_names)
    if _is_cola(table):
        text, label = 3 if text is None else text, 1 if label is None and label_names else label
    if text is None:
        others = sorted(table.unused(*text_pair, label), key=lambda index: sum(map(len, table.values[index])))
        # Of two columns, the shorter may be a label: one that every row has, and that comes again or is a number.
        if len(others) == 2 and label is None:
            values = table.values[others[0]]
            is_label = repeats(values) or (label_names is column_names.SCORE and all(map(is_numeric, values)))
            if is_label and (label_names or all(len(row.cells) == table.width for row in table.sample)):
                del others[0]
        text = _only(table, others, "text")
    texts = (text, *(index for index in text_pair if index is not None))
    if label_names and label is None:
        label = _only(table, table.unused(*texts), "label")
    if len({*texts, label}) <= len(texts):
        raise table.unclear("one column cannot serve twice", "text_column")
    return texts, label


def _named_texts(table: Table) -> tuple[int | None, ...]:
    pair = next((names for names in column_names.PAIRS if set(names) <= set(table.keys)), None)
    if pair and table.source.text_column is None:
        text, text_pair = table.find("text_column", [{pair[0]}]), table.find("text_pair_column", [{pair[1]}])
    else:
        text, text_pair = table.find("text_column", column_names.TEXT), table.find("text_pair_column", [])
    return (text,) if text_pair is None else (text, text_pair)


def _only(table: Table, candidates: list[int], role: str) -> int:
    if len(candidates) != 1:
        raise table.unclear(f"it is not clear which column holds the {role}", f"{role}_column")
    return candidates[0]


def _is_cola(table: Table) -> bool:
    """GLUE's one file without a header: source, label, the author's mark (such as "*"), sentence."""
    if table.header or table.width != 4:
        return False
    return set(table.values[1]) <= {"0", "1"} and not any(map(str.isalnum, "".join(table.values[2])))


def _flag(cell: str) -> bool | None:
    return _FLAGS.get(label_name(cell).lower())
