"""What a column's cells mean as labels: classes, integers that the file names, lists of them, or no label."""

import collections
import functools
import re

from bert_tf.errors import InputError, listing
from bert_tf.readers.cells import (
    LABEL_SEPARATORS,
    Cell,
    MissingLabelError,
    is_missing,
    is_numeric,
    is_placeholder,
    label_name,
    parse_label_list,
    parse_nested,
    spelt,
    split_labels,
)
from bert_tf.readers.table import Table

_INTEGER = re.compile(r"-?\d{1,18}")
_USUAL_JOINS = LABEL_SEPARATORS + "#"  # doccano's.
_RARE_JOINS = "/+& "  # More often part of a name.
_CACHED = 4096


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
        if lists and (any(len(labels) != 1 for labels in lists) or (is_plural and len(lists) == len(values - {""}))):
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
                raise InputError(f"the row has {len(labels)} labels ({listing(labels, 3)}); give --task multi_label")
            cell = labels[0] if labels else ""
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
            return list(map(self.name, parse_label_list(cell, (is_text and self._joins) or LABEL_SEPARATORS)))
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
