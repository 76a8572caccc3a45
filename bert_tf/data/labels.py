"""Label names, and what users write for them."""

import collections
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from bert_tf.errors import InputError, listing

_INTEGER = re.compile(r"[+-]?\d{1,18}(\.0*)?")


def label_name(value: object) -> str:
    """Spell a label as text. A table library may have turned 1 into 1.0, or text into bytes."""
    name = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
    return name.partition(".")[0] if _INTEGER.fullmatch(name) else name


def discover_labels(values: Iterable[object]) -> list[str]:
    """The distinct labels, sorted. Spellings that differ only in case are one label, spelt the commonest way."""
    counts = collections.Counter(map(label_name, values))
    by_key = {name.casefold(): name for name in sorted(counts, key=lambda name: (counts[name], name))}
    numeric = all(_INTEGER.fullmatch(key) for key in by_key)
    return [by_key[key] for key in (sorted(by_key, key=int) if numeric else sorted(by_key))]


def label_ids(
    values: Iterable[object], labels: Sequence[str], where: Callable[[int], str] = "row {}".format
) -> np.ndarray:
    """Look up each value as a name, in any letter case, or as an index, unless the names are numbers themselves."""
    ids: dict[str, int] = {}
    if not any(_INTEGER.fullmatch(label) for label in labels):
        ids |= {str(index): index for index in range(len(labels))}
    ids |= {label.casefold(): index for index, label in enumerate(labels)}
    ids |= {label: index for index, label in enumerate(labels)}

    found = []
    for row, value in enumerate(values):
        name = label_name(value)
        index = ids.get(name, ids.get(name.casefold()))
        if index is None and isinstance(value, bool | np.bool_):
            index = ids.get(str(int(value)))
        if index is None:
            raise InputError(f'{where(row)}: label "{name}" is not one of: {listing(labels)}')
        found.append(index)
    return np.array(found, np.int32)
