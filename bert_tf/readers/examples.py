"""Tables of texts, or pairs of texts, with a class, a number or several labels for each."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence

from bert_tf.errors import InputError, listing, quoted
from bert_tf.readers import column_names
from bert_tf.readers.cells import (
    LABEL_SEPARATORS,
    Cell,
    MissingLabelError,
    as_text,
    is_missing,
    is_numeric,
    is_placeholder,
    label_name,
    parse_label_list,
    parse_nested,
    parse_number,
    spelt,
    split_labels,
)
from bert_tf.readers.reading import (
    Parse,
    Reading,
    find_columns,
    is_running_text,
    read_table,
    refuse_numbers,
    verdict_column,
)
from bert_tf.readers.table import NoTextError, Table

_INTEGER = re.compile(r"-?\d{1,18}")
_USUAL_JOINS = LABEL_SEPARATORS + "#"  # doccano's.
_RARE_JOINS = "/+& "  # More often part of a name.
_CACHED = 4096

_FLAGS = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True, "": False}
# Up to this many distinct fractions, such as half stars, are taken for classes.
_MAX_FRACTIONAL_CLASSES = 20


class LabelColumn:
    def __init__(self, table: Table, index: int, may_be_multi_hot: bool = True) -> None:
        self._table, self._index = table, index
        self._known = {label.casefold() for label in table.source.labels}
        self.names = self._file_names()
        rows = [parse_nested(value) for value in table.values[index] if not is_placeholder(value)]
        self._hot_width = len(rows[0] or ()) if may_be_multi_hot and _are_multi_hot(rows) else 0
        if self._hot_width and table.source.labels and len(table.source.labels) != self._hot_width:
            raise InputError(
                f"{table.source.path}: each row of {table.name(index)} has {self._hot_width} zeros and ones, but there"
                f" are {len(table.source.labels)} labels: {listing(table.source.labels)}"
            )
        if self._hot_width:
            self.names = list(table.source.labels) or self.names or list(map(str, range(self._hot_width)))
        self._class_of = functools.lru_cache(_CACHED, typed=True)(self._class)
        self._labels_of = functools.lru_cache(_CACHED, typed=True)(self._labels)

    def one(self, cell: Cell) -> str:
        return self._class(cell) if isinstance(cell, list | dict) else self._class_of(cell)

    def several(self, cell: Cell) -> list[str]:
        return self._labels(cell) if isinstance(cell, list | dict) else list(self._labels_of(cell))

    def name(self, value: Cell) -> str:
        name = label_name(value)
        return self.names[int(name)] if name.isdecimal() and int(name) < len(self.names) else name

    def has_several(self) -> bool:
        """Whether a row may have any number of labels. A list under a name such as `label` may hold just the one."""
        if self._hot_width:
            return True
        values = self._table.distinct(self._index)
        lists = [parse_label_list(value) for value in values if parse_nested(value) is not None]
        is_plural = self._table.keys[self._index] not in ("label", "accept", "cats", "choices")
        # Beside a single name, an empty list is the other answer. Beside several, it may be a row not yet annotated.
        is_yes_or_no = [] in lists and (is_plural or len(lists) <= 2)
        if is_yes_or_no or any(len(labels) > 1 for labels in lists):
            return True
        if lists and is_plural and len(lists) == len(values - {""}):
            return True
        if self._joins:
            return True
        for separator in _USUAL_JOINS:
            if example := _join_evidence(values, separator)[1]:
                raise InputError(
                    f'{self._table.source.path}: "{example:.60}" in {self._table.name(self._index)} may be one label or'
                    " several. Give --task classify or --task multi_label"
                )
        return False

    def _class(self, cell: Cell) -> str:
        if parse_nested(cell) is not None and spelt(cell).casefold() not in self._known:
            if len(labels := self._labels(cell)) > 1:
                raise InputError(
                    f"the row has {len(labels)} labels ({listing(labels, 3)}), so train with --task multi_label"
                )
            if not labels:
                raise MissingLabelError("[]")
            cell = labels[0]
        elif self.names:
            cell = self.name(spelt(cell))
        if self._is_no_label(name := label_name(spelt(cell))):
            raise MissingLabelError(name)
        return name

    def _labels(self, cell: Cell) -> list[str]:
        if isinstance(cell, str) and cell.strip().casefold() in self._known:
            return [cell.strip()]
        if not self._hot_width:
            is_text = parse_nested(cell) is None
            labels = parse_label_list(cell, (is_text and self._joins) or LABEL_SEPARATORS)
            if any(isinstance(label, list | dict) for label in labels):
                raise InputError(f"expected the names of labels, but found {spelt(cell):.60}")
            return list(map(self.name, labels))
        if is_placeholder(spelt(cell)):
            raise MissingLabelError(spelt(cell))
        if not _are_multi_hot([flags := parse_label_list(cell)]) or len(flags) != self._hot_width:
            raise InputError(f"expected {self._hot_width} zeros and ones, as in the first rows, not {spelt(cell):.40}")
        return [name for name, flag in zip(self.names, flags, strict=True) if flag]

    def _is_no_label(self, name: str) -> bool:
        """Data sets write -1 or a dash where there is no label, but those are also the usual names of "negative"."""
        if is_missing(name):
            return True
        if name.casefold() in self._known or not (is_placeholder(name) or name == "-1"):
            return False
        others = {label_name(value) for value in self._table.distinct(self._index) if not is_placeholder(value)}
        if name != "-1":
            return not (name in ("-", "--") and "+" in others)
        if self._table.titles[self._index] in self._table.class_names or len(self._known) == 2:
            return True
        numbers = [int(value) for value in others if _INTEGER.fullmatch(value)]
        return len(others) == 1 or len(numbers) < len(others) or (min(numbers) == -1 and max(numbers) > 1)

    @functools.cached_property
    def _joins(self) -> str:
        """The characters that join labels in a cell, as in "late;broken"."""
        values = self._table.distinct(self._index)
        shares = {separator: _join_evidence(values, separator)[0] for separator in _USUAL_JOINS + _RARE_JOINS}
        usual = "".join(separator for separator in _USUAL_JOINS if shares[separator] > 0.5)
        return usual or "".join(separator for separator in _RARE_JOINS if shares[separator] == 1)[:1]

    def _file_names(self) -> list[str]:
        """Where the model calls as many labels by other names, they are matched by position instead."""
        table = self._table
        names, own = table.class_names.get(table.titles[self._index], []), table.source.labels
        if names and len(names) == len(own) and len(self._known & {name.casefold() for name in names} - {"o"}) == 0:
            matched = listing((f"{name} = {label}" for name, label in zip(names, own, strict=True)), 5)
            table.notes.append(f"The file's labels have other names than the model's, and go by position: {matched}.")
            return list(own)
        return names


def _are_multi_hot(rows: list[list[Cell] | dict[str, Cell] | None]) -> bool:
    if not rows or not all(isinstance(row, list) and all(flag in (0, 1) for flag in row) for row in rows):
        return False
    return len(widths := {len(row or ()) for row in rows}) == 1 and widths != {1} and widths != {0}


def _join_evidence(values: set[str], separator: str) -> tuple[float, str]:
    """The share of the joined names that also stand alone or in another place, and a cell with such a name.

    The parts of "Arts, Crafts" or of "food#price" do neither.
    """
    cells = {value: split_labels(value, separator) for value in values if parse_nested(value) is None}
    joined = {value: names for value, names in cells.items() if len(names) > 1}
    if all(map(is_numeric, joined)) and len({names[-1] for names in joined.values()}) == 1:
        return 0, ""  # Half stars, with a decimal comma.
    places = collections.defaultdict[str, set[int]](set)
    for names in cells.values():
        for place, name in enumerate(names):
            places[name.casefold()].add(min(place, 1) if len(names) > 1 else -1)
    parts = {name.casefold() for names in joined.values() for name in names}
    free = {name for name in parts if len(places[name]) > 1}
    example = next((value for value in sorted(joined) if free.intersection(map(str.casefold, joined[value]))), "")
    return len(free) / max(len(parts), 1), example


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
    column = LabelColumn(table, label := _with_names(table, label))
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
    table: Table, texts: Sequence[int], labels: dict[str, int | None], label: Parse, kept: Sequence[str] = ("accept",)
) -> Reading:
    first, last = texts[0], texts[-1]

    def single(cells: list[Cell]) -> tuple[str]:
        return (text if type(text := cells[first]) is str else as_text(text),)

    def pair(cells: list[Cell]) -> tuple[str, str]:
        return as_text(cells[first]), as_text(cells[last])

    columns = {**dict(zip(("text", "second text"), texts, strict=False)), **labels}
    return read_table(table, columns, pair if len(texts) > 1 else single, label, texts == (table.width - 1,), kept)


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
        return name if spelt(cells[verdict]) == "accept" else f"not {name}"

    return _read(table, texts, {"label": label, "whether it holds": verdict}, answer, kept=("accept", "reject"))


def _with_names(table: Table, label: int) -> int:
    """A file's numbers need not count the labels in the model's order. A column that names them is safer."""
    names = table.source.labels
    if not names or any(map(is_numeric, names)) or table.titles[label] in table.class_names:
        return label
    if not all(label_name(value).isdecimal() for value in table.distinct(label) if not is_placeholder(value)):
        return label
    known = {name.casefold() for name in names}
    for at in table.unused(label) if table.source.label_column is None else ():
        pairs = set(zip(table.values[label], map(str.casefold, table.values[at]), strict=True))
        if known.issuperset(spellings := {name for _, name in pairs}) and len(pairs) == len(spellings):
            return at
    table.notes.append(f"Numbers count the labels: {listing((f'{at} = {name}' for at, name in enumerate(names)), 5)}.")
    return label


def _likely_label(table: Table) -> int | None:
    if (named := table.find("label_column", column_names.ANY_LABEL)) is not None:
        return named
    short = [at for at in table.unused() if not is_running_text(table.values[at])]
    return next(reversed([at for at in short if table.keys[at] not in column_names.TEXT[0]]), None)


def _flag(cell: str) -> int | None:
    return -1 if cell == "-1" else _FLAGS.get(label_name(cell).lower())
