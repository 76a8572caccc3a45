"""Texts as callers hold them (lists, pairs, NumPy, pandas, `tf.data`), turned into named columns."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bert_tf.data.batching import shuffled
from bert_tf.errors import InputError, RowError, listing

# Each column is an array of objects, one a row: bytes, or an array of bytes.
Columns = dict[str, np.ndarray]

COLUMNS = ("text", "text_pair")
# Rows are sorted by length within a call, so a larger batch wastes less.
PREDICT_BATCH_SIZE = 256
# Inputs that hold a list in each row, and the input that says how long each list is.
LIST_LENGTHS = {"words": "length", "choices": "choice_count"}
# Some outputs are as large as the rows of a call times its longest one, so a long row gets fewer companions.
_MAX_PADDED_BYTES = 2**22
_WORD_BYTES = 6


def text_columns(texts: Any, names: Sequence[str] = COLUMNS) -> Columns:
    """Accept one string, a sequence of strings or of pairs, a tuple of two columns, a dict or a DataFrame."""
    if isinstance(texts, Mapping) or names[0] in getattr(texts, "columns", ()):
        columns = _named_columns(texts, names)
    elif isinstance(texts, tuple) and len(texts) == 2 and not isinstance(texts[0], str | bytes | tuple):
        columns = list(texts)
    elif isinstance(texts, list) and texts and isinstance(texts[0], Mapping):
        columns = list(zip(*(_named_columns(row, names) for row in texts), strict=False))
    else:
        rows = np.atleast_1d(np.asarray(texts, dtype=object))
        if rows.ndim > 2 or (rows.ndim == 2 and rows.shape[1] not in (1, 2)):
            raise InputError(f"expected a text or a pair of texts in each row, but the input has shape {rows.shape}")
        columns = list(rows.T) if rows.ndim == 2 else [rows]
    return equally_long({name: strings(column, name) for name, column in zip(names, columns, strict=False)})


def equally_long(columns: Columns) -> Columns:
    if len({len(column) for column in columns.values()}) > 1:
        raise InputError(", but ".join(f"{name} has {len(column)} rows" for name, column in columns.items()))
    return columns


def strings(column: Any, name: str) -> np.ndarray:
    values = np.atleast_1d(np.asarray(column, dtype=object)).tolist()
    for row, value in enumerate(values):
        if isinstance(value, str):
            values[row] = _encode(value)
        elif not isinstance(value, bytes):
            raise RowError(row, f"{name} must be a string, not {value!r:.60}")
    return objects(values)


def string_lists(column: Any, name: str) -> np.ndarray:
    lists = []
    for row, values in enumerate(column):
        try:
            if isinstance(values, str | bytes):
                raise RowError(row, f"{name} must be a list of strings, not one string")
            lists.append(strings(values, f"each of the {name}"))
        except RowError as error:
            raise RowError(row, error.problem) from None
    return objects(lists)


def objects(values: Sequence[Any]) -> np.ndarray:
    """An array with one axis, even of lists that happen to be equally long."""
    return np.fromiter(values, object, len(values))


def row_count(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def as_request(columns: Columns) -> dict[str, np.ndarray]:
    """The dense inputs of a signature: lists are padded, and their lengths added."""
    request = dict(columns)
    for name in LIST_LENGTHS.keys() & columns.keys():
        lengths = request[LIST_LENGTHS[name]] = np.array(list(map(len, columns[name])), np.int32)
        request[name] = np.full((len(lengths), lengths.max(initial=1)), b"", object)
        for padded, values in zip(request[name], columns[name], strict=True):
            padded[: len(values)] = values
    return request


def in_batches(columns: Columns, batch_size: int) -> Iterator[Columns]:
    """Consecutive runs of rows. No rows make one empty batch."""
    sizes = sum(
        np.fromiter(map(len, column), int) * (_WORD_BYTES if name in LIST_LENGTHS else 1)
        for name, column in columns.items()
    )
    start = 0
    while start == 0 or start < row_count(columns):
        longest = np.maximum.accumulate(np.asarray(sizes)[start : start + batch_size])
        end = start + max(int(np.count_nonzero(longest * np.arange(1, len(longest) + 1) <= _MAX_PADDED_BYTES)), 1)
        yield {name: column[start:end] for name, column in columns.items()}
        start = end


def check_pairs(pairs: bool | None, columns: Mapping[str, Any]) -> None:
    """Refuse single texts for a model of pairs, and the reverse. A model whose `pairs` is None takes either."""
    if pairs not in (None, "text_pair" in columns):
        expected, found = ("pairs of texts", "single texts") if pairs else ("single texts", "pairs")
        raise InputError(f"this model reads {expected}, but was given {found}")


def text_batches(
    dataset: tf.data.Dataset, batch_size: int, shuffle_seed: int | None = None, names: Sequence[str] = COLUMNS
) -> tf.data.Dataset:
    """Bring `texts`, `(texts, labels)` or `(texts, labels, weights)` to batches of `(columns, ...)`.

    A data set that is batched already keeps its batches and its order.
    """

    def standardize(*element: Any) -> tuple[Any, ...]:
        texts, *rest = element
        if isinstance(texts, Mapping):
            columns = _named_columns(texts, names)
        elif isinstance(texts, tuple):
            columns = list(texts)
        elif texts.shape == [2] and not rest:
            raise InputError(f"elements of two strings could be pairs or batches; yield dicts of {listing(names)}")
        else:
            columns = tf.unstack(texts, axis=-1) if _has_column_axis(texts, rest) else [texts]
        if len(columns) > len(names) or any(column.dtype != tf.string for column in columns):
            raise InputError(f"expected strings for {listing(names)} in each element, not {dataset.element_spec}")
        return (dict(zip(names, columns, strict=False)), *rest)

    elements = dataset.map(standardize)
    if elements.element_spec[0][names[0]].shape.rank != 0:
        return elements
    return shuffled(elements, shuffle_seed).batch(batch_size)


def _has_column_axis(texts: tf.Tensor, rest: list[tf.Tensor]) -> bool:
    return texts.shape.rank == 2 or (texts.shape.rank == 1 and bool(rest) and rest[0].shape.rank == 0)


def _named_columns(texts: Any, names: Sequence[str]) -> list[Any]:
    if names[0] not in texts:
        raise InputError(f"expected the keys {listing(names)}, but found: {listing(texts)}")
    return [texts[name] for name in names if name in texts]


def _encode(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:  # Half of a surrogate pair. It must stay one character, or later offsets would shift.
        return re.sub("[\ud800-\udfff]", "\ufffd", text).encode()
