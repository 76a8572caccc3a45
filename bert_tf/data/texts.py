"""Texts as callers hold them (lists, pairs, NumPy, pandas, `tf.data`), turned into `text` and `text_pair` columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from bert_tf.errors import InputError, listing

COLUMNS = ("text", "text_pair")
# Rows are sorted by length within a call, so a larger batch wastes less.
PREDICT_BATCH_SIZE = 256


def text_columns(texts: Any) -> dict[str, tf.Tensor]:
    """Accept one string, a sequence of strings or of pairs, a tuple of two columns, a dict or a DataFrame."""
    if isinstance(texts, Mapping) or "text" in getattr(texts, "columns", ()):
        columns = _named_columns(texts)
    elif isinstance(texts, tuple) and len(texts) == 2 and not isinstance(texts[0], str | bytes | tuple):
        columns = list(texts)
    else:
        rows = np.atleast_1d(np.asarray(texts, dtype=object))
        if rows.ndim > 2 or (rows.ndim == 2 and rows.shape[1] not in (1, 2)):
            raise InputError(f"expected a text or a pair of texts in each row, but the input has shape {rows.shape}")
        columns = list(rows.T) if rows.ndim == 2 else [rows]
    strings = {name: _strings(column, name) for name, column in zip(COLUMNS, columns, strict=False)}
    if len({len(column) for column in strings.values()}) > 1:
        raise InputError(f"text has {len(strings['text'])} rows, but text_pair has {len(strings['text_pair'])}")
    return strings


def check_pairs(pairs: bool | None, columns: Mapping[str, Any]) -> None:
    """Refuse single texts for a model of pairs, and the reverse. A model whose `pairs` is None takes either."""
    if pairs not in (None, "text_pair" in columns):
        expected, found = ("pairs of texts", "single texts") if pairs else ("single texts", "pairs")
        raise InputError(f"this model reads {expected}, but was given {found}")


def text_batches(dataset: tf.data.Dataset, batch_size: int, shuffle_seed: int | None = None) -> tf.data.Dataset:
    """Bring `texts`, `(texts, labels)` or `(texts, labels, weights)` to batches of `(columns, ...)`.

    A data set that is batched already keeps its batches and its order.
    """

    def standardize(*element: Any) -> tuple[Any, ...]:
        texts, *rest = element
        if isinstance(texts, Mapping):
            columns = _named_columns(texts)
        elif isinstance(texts, tuple):
            columns = list(texts)
        elif texts.shape == [2] and not rest:
            raise InputError("elements of two strings could be pairs or batches; yield dicts of text and text_pair")
        else:
            columns = tf.unstack(texts, axis=-1) if _has_column_axis(texts, rest) else [texts]
        if len(columns) > len(COLUMNS) or any(column.dtype != tf.string for column in columns):
            raise InputError(f"expected a string or a pair of strings in each element, not {dataset.element_spec}")
        return (dict(zip(COLUMNS, columns, strict=False)), *rest)

    elements = dataset.map(standardize)
    if elements.element_spec[0]["text"].shape.rank != 0:
        return elements
    if shuffle_seed is not None:
        # Finite data is shuffled whole, as files are often sorted by label; the cap bounds memory.
        size = int(elements.cardinality())
        elements = elements.shuffle(min(size, 10**6) if size > 0 else 10**5, shuffle_seed)
    return elements.batch(batch_size)


def _has_column_axis(texts: tf.Tensor, rest: list[tf.Tensor]) -> bool:
    return texts.shape.rank == 2 or (texts.shape.rank == 1 and bool(rest) and rest[0].shape.rank == 0)


def _named_columns(texts: Any) -> list[Any]:
    if "text" not in texts:
        raise InputError(f'expected the key "text", and "text_pair" for pairs, but found: {listing(texts)}')
    return [texts[name] for name in COLUMNS if name in texts]


def _strings(column: Any, name: str) -> tf.Tensor:
    values = np.atleast_1d(np.asarray(column, dtype=object)).tolist()
    for row, value in enumerate(values):
        if isinstance(value, str):
            values[row] = value.encode(errors="surrogatepass")
        elif not isinstance(value, bytes):
            raise InputError(f"row {row}: {name} must be a string, not {value!r:.60}")
    return tf.constant(values, tf.string)
