"""Tables of texts, or pairs of texts, with a class, a number or several labels for each."""

import dataclasses
import itertools
from collections.abc import Sequence

from bert_tf.errors import InputError, quoted
from bert_tf.readers import column_names
from bert_tf.readers.cells import (
    Cell,
    MissingLabelError,
    as_text,
    is_numeric,
    label_name,
    parse_nested,
    parse_number,
    spelt,
)
from bert_tf.readers.label_columns import LabelColumn
from bert_tf.readers.reading import Parse, Reading, read_table, verdict_column
from bert_tf.readers.table import NoTextError, Table
from bert_tf.readers.text_columns import find_columns, is_running_text, refuse_numbers

_FLAGS = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True, "": False}
# Up to this many distinct fractions, such as half stars, are taken for classes.
_MAX_FRACTIONAL_CLASSES = 20


def holds_scores(table: Table) -> bool:
    if (label := _likely_label(table)) is None:
        return False
    fractions = {value for value in map(label_name, table.values[label]) if is_numeric(value) and not value.isdecimal()}
    return bool(fractions) if table.keys[label] in column_names.SCORE[0] else len(fractions) > _MAX_FRACTIONAL_CLASSES


def holds_label_lists(table: Table) -> bool:
    if (label := _likely_label(table)) is None or table.keys[label] in column_names.SCORE[0]:
        return False
    return LabelColumn(table, label).has_several()


def read_classes(table: Table) -> Reading:
    verdict = verdict_column(table) if table.has(column_names.LABEL) else None
    texts, label = find_columns(table, column_names.LABEL, [] if verdict is None else [verdict])
    if label is None:
        return _read(table, texts, {}, len)
    column = LabelColumn(table, label)
    if verdict is not None and "reject" in table.values[verdict] and len(table.distinct(label)) == 1:
        return _read_verdicts(table, texts, label, verdict)
    reading = _read(table, texts, {"label": label}, lambda cells: column.one(cells[label]))
    return dataclasses.replace(reading, labels=column.names)


def read_scores(table: Table) -> Reading:
    texts, label = find_columns(table, column_names.SCORE)
    return _read(table, texts, {"score": label}, lambda cells: parse_number(cells[label or 0]))


def read_label_lists(table: Table) -> Reading:
    """A row's labels are in one cell, or each label has a column of zeros and ones."""
    flags = [at for at in table.unused() if table.titles[at] and {*map(_flag, table.values[at])} - {-1} <= {0, 1}]
    named = table.find("label_column", column_names.LABEL_LIST)
    if table.labelled and len(flags) > 1 and (named is None or (named in flags and not table.source.label_column)):
        return _read_flags(table, flags)
    texts, label = find_columns(table, column_names.LABEL_LIST)
    if label is None:
        return _read(table, texts, {}, len)
    column = LabelColumn(table, label)
    reading = _read(table, texts, {"labels": label}, lambda cells: column.several(cells[label]))
    return dataclasses.replace(reading, labels=column.names)


def read_all_text(table: Table) -> Reading:
    """For a corpus: every column of running text. A list holds a text's paragraphs, or its words."""
    columns = [at for flag in ("text_column", "text_pair_column") if (at := table.find(flag, ())) is not None]
    if not columns:
        names = column_names.TEXT[0].union(*column_names.PAIRS)
        texts = {at: [_joined(parse_nested(value) or value) for value in table.values[at]] for at in table.unused()}
        columns = [at for at in texts if is_running_text(texts[at]) or (table.keys[at] in names and any(texts[at]))]
        stems = [table.keys[at] for at in columns if table.keys[at] in names]
        columns = [at for at in columns if not any(table.keys[at].startswith(f"{stem}parse") for stem in stems)]
        try:
            columns = columns or list(find_columns(table, ())[0])
            refuse_numbers(table, columns[0])
        except InputError as error:
            raise NoTextError(str(error)) from None
    roles = {f"text {number}" if number > 1 else "text": at for number, at in enumerate(columns, 1)}

    def texts_of(cells: list[Cell]) -> tuple[str, ...]:
        return tuple(filter(None, (_joined(parse_nested(cells[at]) or cells[at]) for at in columns))) or ("",)

    return read_table(table, dict(roles), texts_of, len, last_is_text=columns[-1] == table.width - 1)


def _joined(cell: Cell) -> str:
    if isinstance(cell, dict):
        cell = [value for name, value in cell.items() if name in ("text", "content", "value")]
    if not isinstance(cell, list):
        return as_text(cell)
    parts = [_joined(part) for part in cell if isinstance(part, str | list | dict)]
    return ("\n" if any(" " in part or len(part) > 20 for part in parts) else " ").join(parts)


def _read(
    table: Table, texts: Sequence[int], labels: dict[str, int | None], label: Parse, verdicts: bool = True
) -> Reading:
    first, last = texts[0], texts[-1]

    def single(cells: list[Cell]) -> tuple[str]:
        return (text if type(text := cells[first]) is str else as_text(text),)

    def pair(cells: list[Cell]) -> tuple[str, str]:
        return as_text(cells[first]), as_text(cells[last])

    columns = {**dict(zip(("text", "second text"), texts, strict=False)), **labels}
    return read_table(table, columns, pair if len(texts) > 1 else single, label, texts == (table.width - 1,), verdicts)


def _read_flags(table: Table, flags: list[int]) -> Reading:
    names = [table.titles[at] for at in flags]
    if len(parents := {name.rpartition(".")[0] for name in names}) == 1 and "" not in parents:
        names = [name.rpartition(".")[2] for name in names]  # The keys of one object.

    def labels(cells: list[Cell]) -> list[str]:
        found = [_flag(spelt(cells[at])) for at in flags]
        if None in found:
            at = flags[found.index(None)]
            raise InputError(f"{table.name(at)} must be 0 or 1, not {quoted(spelt(cells[at]))}")
        if -1 in found:
            raise MissingLabelError("-1")
        return list(itertools.compress(names, found))

    texts, _ = find_columns(table, (), flags)
    return _read(table, texts, {f"label {number}": at for number, at in enumerate(flags, 1)}, labels)


def _read_verdicts(table: Table, texts: Sequence[int], label: int, verdict: int) -> Reading:
    """Where every row was asked about one label, a rejection is the other class."""
    name = table.values[label][0]

    def answer(cells: list[Cell]) -> str:
        if (said := spelt(cells[verdict])) not in ("accept", "reject"):
            raise MissingLabelError(said)
        return name if said == "accept" else f"not {name}"

    return _read(table, texts, {"label": label, "whether it holds": verdict}, answer, verdicts=False)


def _likely_label(table: Table) -> int | None:
    if (named := table.find("label_column", column_names.ANY_LABEL)) is not None:
        return named
    short = [at for at in table.unused() if not is_running_text(table.values[at])]
    return next(reversed([at for at in short if table.keys[at] not in column_names.TEXT[0]]), None)


def _flag(cell: str) -> int | None:
    return -1 if cell == "-1" else _FLAGS.get(label_name(cell).lower())
