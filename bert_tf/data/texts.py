"""Texts as callers hold them (lists, pairs, NumPy, pandas), turned into named columns without TensorFlow."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from absl import logging

from bert_tf.errors import InputError, RowError, listing
from bert_tf.readers.column_names import LABEL, SCORE, key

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
        columns = named_columns(texts, names)
        note_ignored(texts, names)
    elif isinstance(texts, tuple) and len(texts) == 2 and not isinstance(texts[0], str | bytes | tuple):
        columns = list(texts)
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


def word_columns(x: Any) -> Columns:
    """Strings are raw text, and lists of strings are words. A dict or a DataFrame has `text` or `words`."""
    if isinstance(x, list) and x and all(isinstance(row, Mapping) for row in x):
        x = {name: [row.get(name) for row in x] for name in x[0]}
    if isinstance(x, Mapping) or hasattr(x, "columns"):
        name = next((name for name in ("words", "tokens") if name in x), None)
        if name is None:
            return text_columns(x, COLUMNS[:1])
        note_ignored(x, [name])
        return {"words": string_lists(x[name], "words")}
    if isinstance(x, str | bytes) or not np.iterable(x):
        return text_columns(x, COLUMNS[:1])
    rows = list(x if isinstance(x, list | tuple) else np.asarray(x))
    if rows and np.iterable(rows[0]) and not isinstance(rows[0], str | bytes):
        return {"words": string_lists(rows, "words")}
    return text_columns(rows, COLUMNS[:1])


def question_columns(x: Any) -> Columns:
    is_one_row = isinstance(x, tuple) and len(x) == 2 and all(isinstance(text, str | bytes) for text in x)
    columns = text_columns([x] if is_one_row else x, ("question", "context"))
    if "context" not in columns and len(columns["question"]):
        raise InputError('expected rows of (question, context), or the columns "question" and "context"')
    return {"context": columns["question"]} | columns


def choice_columns(x: Any) -> Columns:
    """Rows of `(context, choices)`, a tuple of the two columns, or a dict or a DataFrame with those names."""
    try:
        if isinstance(x, Mapping) or hasattr(x, "columns"):
            note_ignored(x, ("context", "choices"))
            x = (x["context"], x["choices"])
        elif not isinstance(x, tuple) or (x and isinstance(x[0], tuple)):
            rows = [(row["context"], row["choices"]) if isinstance(row, Mapping) else row for row in x]
            x = ([context for context, _ in rows], [choices for _, choices in rows])
        contexts, choices = x
    except (KeyError, TypeError, ValueError) as error:
        raise InputError('expected rows of (context, choices), or the columns "context" and "choices"') from error
    if isinstance(contexts, str | bytes):
        contexts, choices = [contexts], [choices]
    columns = equally_long({"context": strings(contexts, "context"), "choices": string_lists(choices, "choices")})
    for row in np.flatnonzero([len(choices) == 0 for choices in columns["choices"]]).tolist():
        raise RowError(row, "there are no choices")
    return columns


def equally_long(columns: Columns) -> Columns:
    if len({len(column) for column in columns.values()}) > 1:
        raise InputError(", but ".join(f"{name} has {len(column)} rows" for name, column in columns.items()))
    return columns


def strings(column: Any, name: str) -> np.ndarray:
    values = np.atleast_1d(np.asarray(column, dtype=object)).tolist()
    for row, value in enumerate(values):
        if isinstance(value, str):
            values[row] = encode(value)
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


def named_columns(texts: Any, names: Sequence[str]) -> list[Any]:
    if names[0] not in texts:
        raise InputError(f"expected the keys {listing(names)}, but found: {listing(texts)}")
    return [texts[name] for name in names if name in texts]


def note_ignored(texts: Iterable[object], names: Sequence[str]) -> None:
    """`texts` is a dict or a DataFrame."""
    if others := [name for name in texts if name not in names]:
        logging.warning("Only the columns %s are read as input. Ignored: %s.", listing(names), listing(others))


def encode(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:  # Half of a surrogate pair. It must stay one character, or later offsets would shift.
        return re.sub("[\ud800-\udfff]", "\ufffd", text).encode()
