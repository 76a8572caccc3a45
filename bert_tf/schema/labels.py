"""Labels: their names, what users write for them, and rows that have them."""

import collections
import contextlib
import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from bert_tf.errors import InputError, RowError, listing, log, quoted
from bert_tf.readers.cells import label_name
from bert_tf.schema.inputs import Columns, row_count

_INTEGER = re.compile(r"[+-]?\d{1,18}")


def discover_labels(values: Iterable[object]) -> list[str]:
    """The distinct labels, sorted. Spellings that differ only in case are one label, spelt the commonest way."""
    counts = collections.Counter(map(label_name, values))
    by_key = {_key(name): name for name in sorted(counts, key=lambda name: (counts[name], name))}
    numeric = all(_INTEGER.fullmatch(key) for key in by_key)
    return [by_key[key] for key in (sorted(by_key, key=int) if numeric else sorted(by_key))]


def label_names(labels: Sequence[object]) -> list[str]:
    """Check the list of labels that a model is made with."""
    names = [] if isinstance(labels, str | int) else [label_name(label) for label in labels]
    if len(set(names)) < max(len(names), 2):
        raise InputError(f"labels must list two or more distinct names, not: {listing(names) or repr(labels)}")
    return names


def label_id_lists(rows: Sequence[Sequence[object]], labels: Sequence[str]) -> list[np.ndarray]:
    """`label_ids` for rows that hold several labels each."""
    ends = np.cumsum([len(row) for row in rows], dtype=int)
    try:
        return np.split(label_ids((value for row in rows for value in row), labels), ends)[:-1]
    except RowError as error:
        raise RowError(int(np.searchsorted(ends, error.row, side="right")), error.problem) from None


def label_ids(values: Iterable[object], labels: Sequence[str]) -> np.ndarray:
    """Look up each value as a name, in any letter case, or as an index, unless the names are numbers themselves."""
    ids: dict[str, int] = {}
    if not any(_INTEGER.fullmatch(label) for label in labels):
        ids |= {str(index): index for index in range(len(labels))}
    ids |= {_key(label): index for index, label in enumerate(labels)}
    ids |= {label: index for index, label in enumerate(labels)}

    found = []
    for row, value in enumerate(values):
        name = label_name(value)
        index = ids.get(name, ids.get(_key(name)))
        if index is None and isinstance(value, bool | np.bool_):
            index = ids.get(str(int(value)))
        if index is None:
            raise RowError(row, f'label "{name}" is not one of: {listing(labels)}')
        found.append(index)
    return np.array(found, np.int32)


def known_labels(labels: Sequence[str], stored: Sequence[str]) -> dict[str, int]:
    """Those that a stored head has, in any letter case, with their places in it."""
    places = {_key(label): place for place, label in enumerate(stored)}
    return {
        label: stored.index(label) if label in stored else places[_key(label)]
        for label in labels
        if _key(label) in places
    }


def _key(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def placeholder_labels(count: int) -> list[str]:
    """What transformers calls the outputs of a head that has no names."""
    return [f"LABEL_{index}" for index in range(count)]


def class_labels(
    rows: Sequence[Sequence[str]], lines: Sequence[int], named: Sequence[str], stored: list[str]
) -> list[str]:
    """The labels of a head for these rows: the `stored` head's if they fit, else those `named` or found in the file."""
    found = discover_labels(label for row in rows for label in row)
    if len(found) < 2:
        raise InputError(f"a classifier needs two or more labels, and the file has: {listing(found) or 'none'}")
    ids = label_ids((label for row in rows for label in row), found).tolist()
    places = zip(ids, (line for line, row in zip(lines, rows, strict=True) for _ in row), strict=True)
    counts = collections.Counter(ids)
    if lone := [f"{quoted(found[index])} (line {line})" for index, line in places if counts[index] == 1]:
        log.warning("Labels that occur only once may be typing mistakes: %s", listing(lone, 5))
    labels = list(named) or found
    with contextlib.suppress(InputError):
        if sorted(label_ids(labels, stored)) == list(range(len(stored))):
            return stored
    return labels


@dataclasses.dataclass(frozen=True)
class LabelledData:
    """Checked rows in memory."""

    columns: Columns
    targets: np.ndarray
    weights: np.ndarray | None = None

    def __post_init__(self) -> None:
        rows = row_count(self.columns)
        for name, values in (("labels", self.targets), ("sample weights", self.weights)):
            if values is not None and len(values) != rows:
                raise InputError(f"there are {rows} texts, but {len(values)} {name}")
        if rows == 0:
            raise InputError("there are no texts")

    def in_memory(self) -> Self:
        return self

    def take(self, rows: np.ndarray) -> Self:
        columns = {name: column[rows] for name, column in self.columns.items()}
        return type(self)(columns, self.targets[rows], None if self.weights is None else self.weights[rows])

    def split(self, fraction: float, seed: int) -> list[Self]:
        """Return the part to train on and the part held out. Where targets are classes, each gives its share."""
        are_classes = self.targets.ndim == 1 and self.targets.dtype.kind == "i"
        strata = self.targets if are_classes else np.zeros(len(self.targets))
        return list(map(self.take, stratified_split(strata, fraction, seed)))


def stratified_split(strata: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to train on and those to hold out. Each stratum gives its share, and keeps one row at least."""
    if not 0 < fraction < 1:
        raise InputError(f"validation_split must be between 0 and 1, not {fraction}")
    rows = np.random.default_rng(seed).permutation(len(strata))
    rows = rows[np.argsort(strata[rows], kind="stable")]
    eligible = rows[1:][strata[rows[1:]] == strata[rows[:-1]]]
    count = min(max(round(fraction * len(rows)), 1), len(eligible))
    if count == 0:
        raise InputError(f"validation_split needs more than one row of some label, and there are {len(rows)} rows")
    held_out = eligible[((np.arange(count) + 0.5) * len(eligible) / count).astype(int)]
    return np.setdiff1d(rows, held_out), np.sort(held_out)
