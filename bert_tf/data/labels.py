"""Label names, and what users write for them."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bert_tf.errors import InputError, RowError, listing
from bert_tf.readers.cells import label_name

_INTEGER = re.compile(r"[+-]?\d{1,18}")


def discover_labels(values: Iterable[object]) -> list[str]:
    """The distinct labels, sorted. Spellings that differ only in case are one label, spelt the commonest way."""
    counts = collections.Counter(map(label_name, values))
    by_key = {_key(name): name for name in sorted(counts, key=lambda name: (counts[name], name))}
    numeric = all(_INTEGER.fullmatch(key) for key in by_key)
    return [by_key[key] for key in (sorted(by_key, key=int) if numeric else sorted(by_key))]


def label_names(labels: Sequence[Any]) -> list[str]:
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


def _key(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
