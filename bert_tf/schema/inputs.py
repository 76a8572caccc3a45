"""A model's inputs and outputs as NumPy arrays: from texts as callers hold them to requests, and back from replies."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from bert_tf.errors import InputError, RowError, listing, log
from bert_tf.readers.column_names import LABEL, SCORE, key

if TYPE_CHECKING:
    import tensorflow as tf

# Each column is an array of objects, one a row: bytes, or an array of bytes.
Columns = dict[str, np.ndarray]

Arrays = dict[str, np.ndarray]  # A signature's inputs or outputs by name, each with a row per example.
Row = dict[str, Any]  # One example's outputs by name: numbers, strings, lists and arrays.
# What callers pass as `x`. Each task says what a row is. A pandas DataFrame counts as a mapping of columns.
type Inputs = "str | Iterable[object] | Mapping[str, Iterable[object]] | tf.data.Dataset"
type Labels = Sequence[object] | np.ndarray  # One for each row. A pandas Series will do.

_Table = Mapping[str, Iterable[object]]

COLUMNS = ("text", "text_pair")
# Rows are sorted by length within a call, so a larger batch wastes less.
PREDICT_BATCH_SIZE = 256
# Inputs that hold a list in each row, and the input that says how long each list is.
LIST_LENGTHS = {"words": "length", "choices": "choice_count"}
# Some outputs are as large as the rows of a call times its longest one, so a long row gets fewer companions.
_MAX_PADDED_BYTES = 2**22
_WORD_BYTES = 6


def text_columns(texts: Inputs, names: Sequence[str] = COLUMNS) -> Columns:
    """Accept one string, a sequence of strings or of pairs, a tuple of two columns, a dict or a DataFrame."""
    if isinstance(texts, Mapping) or names[0] in getattr(texts, "columns", ()):
        columns = named_columns(texts, names)
        note_ignored(texts, names)
    elif isinstance(texts, tuple) and len(texts) == 2 and not isinstance(texts[0], str | bytes | tuple):
        columns = cast(list[Iterable[object]], list(texts))
    elif isinstance(texts, list) and texts and isinstance(texts[0], Mapping):
        columns = list(zip(*(named_columns(row, names) for row in texts), strict=False))
        note_ignored(texts[0], names)
    elif labels := [name for name in getattr(texts, "columns", ()) if key(str(name)) in set().union(*LABEL, *SCORE)]:
        raise InputError(f'the column "{labels[0]}" holds labels, not texts; pass it as the second argument')
    else:
        rows = np.atleast_1d(np.asarray(texts, dtype=object))
        if rows.ndim > 2 or (rows.ndim == 2 and rows.shape[1] not in (1, 2)):
            raise InputError(f"expected a text or a pair of texts in each row, but the input has shape {rows.shape}")
        columns = list(rows.T) if rows.ndim == 2 else [rows]
    return equally_long({name: strings(column, name) for name, column in zip(names, columns, strict=False)})


def word_columns(x: Inputs) -> Columns:
    """Strings are raw text, and lists of strings are words. A dict or a DataFrame has `text` or `words`."""
    if isinstance(x, list) and x and all(isinstance(row, Mapping) for row in x):
        x = {name: [row.get(name) for row in x] for name in x[0]}
    if isinstance(x, Mapping) or hasattr(x, "columns"):
        table = cast(_Table, x)
        name = next((name for name in ("words", "tokens") if name in table), None)
        if name is None:
            return text_columns(x, COLUMNS[:1])
        note_ignored(x, [name])
        return {"words": string_lists(table[name], "words")}
    if isinstance(x, str | bytes) or not np.iterable(x):
        return text_columns(x, COLUMNS[:1])
    rows = list(x if isinstance(x, list | tuple) else np.asarray(x))
    if rows and np.iterable(rows[0]) and not isinstance(rows[0], str | bytes):
        return {"words": string_lists(rows, "words")}
    return text_columns(rows, COLUMNS[:1])


def equally_long(columns: Columns) -> Columns:
    if len({len(column) for column in columns.values()}) > 1:
        raise InputError(", but ".join(f"{name} has {len(column)} rows" for name, column in columns.items()))
    return columns


def strings(column: Iterable[object], name: str) -> np.ndarray:
    values = np.atleast_1d(np.asarray(column, dtype=object)).tolist()
    for row, value in enumerate(values):
        if isinstance(value, str):
            values[row] = encode(value)
        elif not isinstance(value, bytes):
            raise RowError(row, f"{name} must be a string, not {value!r:.60}")
    return objects(values)


def string_lists(column: Iterable[Any], name: str) -> np.ndarray:
    lists = []
    for row, values in enumerate(column):
        try:
            if isinstance(values, str | bytes):
                raise RowError(row, f"{name} must be a list of strings, not one string")
            lists.append(strings(values, f"each of the {name}"))
        except RowError as error:
            raise RowError(row, error.problem) from None
    return objects(lists)


def objects(values: Sequence[object]) -> np.ndarray:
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


def check_pairs(pairs: bool | None, columns: Mapping[str, object]) -> None:
    """Refuse single texts for a model of pairs, and the reverse. A model whose `pairs` is None takes either."""
    if pairs not in (None, "text_pair" in columns):
        expected, found = ("pairs of texts", "single texts") if pairs else ("single texts", "pairs")
        raise InputError(f"this model reads {expected}, but was given {found}")


def named_columns(texts: Inputs, names: Sequence[str]) -> list[Any]:
    if names[0] not in texts:
        raise InputError(f"expected the keys {listing(names)}, but found: {listing(texts)}")
    return [cast(_Table, texts)[name] for name in names if name in texts]


def note_ignored(texts: Iterable[object], names: Sequence[str]) -> None:
    """`texts` is a dict or a DataFrame."""
    if others := [name for name in texts if name not in names]:
        log.warning("Only the columns %s are read as input. Ignored: %s.", listing(names), listing(others))


def encode(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:  # Half of a surrogate pair. It must stay one character, or later offsets would shift.
        return re.sub("[\ud800-\udfff]", "\ufffd", text).encode()


def to_numpy(answers: Mapping[str, ArrayLike]) -> Arrays:
    """Convert to arrays, with `str` in place of TensorFlow's bytes. A name that ends in `_bytes` keeps them."""
    arrays = {name: np.asarray(answers[name]) for name in sorted(answers)}
    decode = np.frompyfunc(bytes.decode, 1, 1)
    return {
        name: np.asarray(decode(array), object) if array.dtype == object and not name.endswith("_bytes") else array
        for name, array in arrays.items()
    }


def joined(parts: list[Arrays]) -> Arrays:
    """Concatenate batches, padding an output whose width varies as the graph does."""

    def join(arrays: list[np.ndarray]) -> np.ndarray:
        first, width = arrays[0], max(array.shape[1:2] for array in arrays)
        if len(arrays) == 1 or all(array.shape[1:2] == width for array in arrays):
            return first if len(arrays) == 1 else np.concatenate(arrays)
        whole = np.full(
            (sum(map(len, arrays)), *width, *first.shape[2:]), "" if first.dtype == object else 0, first.dtype
        )
        for array, end in zip(arrays, np.cumsum(list(map(len, arrays))), strict=True):
            whole[end - len(array) : end, : array.shape[1]] = array
        return whole

    return {name: join([part[name] for part in parts]) for name in parts[0]}


def is_dataset(x: object) -> bool:
    """Whoever made a `tf.data.Dataset` has loaded TensorFlow already."""
    return "tensorflow" in sys.modules and isinstance(x, sys.modules["tensorflow"].data.Dataset)


def with_count(lists: Arrays) -> Row:
    """One row's lists of equal length, and their `count`. As in a SavedModel, an empty list is one filler wide."""
    count = len(next(iter(lists.values())))
    fillers = {
        name: np.full((1, *values.shape[1:]), "" if values.dtype == object else 0, values.dtype)
        for name, values in lists.items()
    }
    return (lists if count else fillers) | {"count": np.int32(count)}
