"""From labelled data to batches of tokens, in `tf.data`; and from a request to groups of similar length."""

import contextlib
import contextvars
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from bert_tf.errors import InputError, listing
from bert_tf.schema.inputs import COLUMNS, LIST_LENGTHS, PREDICT_BATCH_SIZE, Labels, named_columns
from bert_tf.schema.labels import LabelledData
from bert_tf.schema.limits import REPLY_VALUES
from bert_tf.tokenization import ragged
from bert_tf.tokenization.size_checks import limited
from bert_tf.tokenization.tokenizer import TOKEN_GRIDS, Features, Tokenizer

# `(features, targets)` or `(features, targets, weights)`, with a row of targets for each example.
Batch = tuple[Any, ...]

IGNORED = -1  # The target of a token that has none.

# A group's size bounds memory. A group also ends once its padding would cost attention about as much
# as a further pass through the weights.
_GROUP_TOKENS = 4096
_GROUP_PADDED_SCORES = 2**17
_GROUP_WIDTH_STEP = 16  # Attention is faster on whole vectors, and oneDNN compiles a kernel for each width.
_GROUPING = contextvars.ContextVar("grouping", default=True)

_SAMPLED_BATCHES = 400


@contextlib.contextmanager
def without_length_groups() -> Iterator[None]:
    """For a runtime that has no such loop, and whose caller keeps the batches small."""
    token = _GROUPING.set(False)
    try:
        yield
    finally:
        _GROUPING.reset(token)


def in_length_groups(function: Callable[[Features], tf.Tensor], features: Features, size: int) -> tf.Tensor:
    """Apply `function` to groups of rows of similar length, and bring its outputs back into the rows' order.

    It returns `[rows, size]`; or, if the features have a `wanted` grid, `[true cells, size]`.
    """
    grids = {name: values for name, values in features.items() if name in (*TOKEN_GRIDS, "wanted")}
    if not _GROUPING.get():
        return function(grids)
    lengths = ragged.count_true(features["padding_mask"])
    counts = ragged.count_true(grids["wanted"]) if "wanted" in grids else tf.ones_like(lengths)
    lengths, order = tf.math.top_k(limited(lengths, REPLY_VALUES, [tf.reduce_sum(counts), size]), tf.size(lengths))

    def run_group(done: tf.Tensor, outputs: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        waiting, width = lengths[done : done + _GROUP_TOKENS], lengths[done]
        padded_scores = tf.cumsum(tf.cast(width**2 - waiting**2, tf.int64))
        fits = (tf.cumsum(waiting) <= _GROUP_TOKENS) & (padded_scores <= _GROUP_PADDED_SCORES)
        end = done + tf.maximum(tf.reduce_sum(tf.cast(fits, tf.int32)), 1)
        group = {name: tf.gather(values, order[done:end])[:, :width] for name, values in grids.items()}
        group = {name: padded_to(values, width + -width % _GROUP_WIDTH_STEP) for name, values in group.items()}
        return end, outputs.write(outputs.size(), function(group))

    parts = tf.TensorArray(tf.float32, 1, dynamic_size=True, infer_shape=False, element_shape=[None, size])
    start = (0, parts.write(0, tf.zeros([0, size])))
    _, parts = tf.while_loop(lambda done, _: done < tf.size(order), run_group, start, parallel_iterations=1)
    places = tf.math.invert_permutation(order)
    if "wanted" in grids:
        places = ragged.ranges(tf.gather(ragged.row_splits(tf.gather(counts, order)), places), counts)
    return tf.gather(tf.reshape(parts.concat(), [-1, size]), places)


def mapped(elements: tf.data.Dataset, function: Callable[..., object]) -> tf.data.Dataset:
    """`Dataset.map` without AutoGraph, which takes seconds to rewrite the tokenizer and finds nothing to do.

    It also turns autotuning off. That thread sleeps for up to a minute, and deleting the iterator waits for it to wake.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return elements.map(tf.autograph.experimental.do_not_convert(function)).with_options(options)


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """tf.data hands on only the text of an error in its pipeline."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if ours := re.search(r"(?:Input|Row)Error: (?:row \d+: )?(.*)", error.message):
            raise InputError(ours[1]) from None
        raise


def shuffled(elements: tf.data.Dataset, seed: int | None) -> tf.data.Dataset:
    """Finite data is shuffled whole, as files are often sorted by label; the cap bounds memory."""
    if seed is None:
        return elements
    size = int(elements.cardinality())
    return elements.shuffle(min(size, 10**6) if size > 0 else 10**5, seed)


def window_batches(chunks: tf.data.Dataset, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
    """Deal the windows of `(features, targets, ...)` out into batches. Targets are a row of integers for each."""

    def trim(features: Features, targets: tf.Tensor, *weights: tf.Tensor) -> Batch:
        length = tf.reduce_sum(tf.cast(features["padding_mask"], tf.int32))
        # Adding 1 lets the filler of `padded_batch`, 0, come out as IGNORED.
        return ({name: features[name][:length] for name in TOKEN_GRIDS}, targets[:length] - IGNORED, *weights)

    windows = chunks.unbatch().map(trim).cache()
    count = windows.reduce(tf.constant(0, tf.int64), lambda count, _: count + 1)
    batches = shuffled(windows.apply(tf.data.experimental.assert_cardinality(count)), shuffle_seed).padded_batch(
        batch_size
    )
    return batches.map(lambda features, targets, *weights: (features, targets + IGNORED, *weights))


def padded_to(grid: tf.Tensor, width: tf.Tensor, filler: int = 0) -> tf.Tensor:
    return tf.pad(grid, [[0, 0], [0, width - tf.shape(grid)[1]]], constant_values=tf.cast(filler, grid.dtype))


class _Column:
    """An array as tensors. Rows that are lists are held end to end."""

    def __init__(self, values: np.ndarray) -> None:
        self._counts = None
        if values.dtype == object and isinstance(values[0], np.ndarray):
            self._counts = tf.constant(list(map(len, values)))
            self._splits = ragged.row_splits(self._counts)
            values = np.concatenate(list(values))
        self._values = tf.constant(values, tf.string if values.dtype == object else None)

    def lengths(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._counts, rows)

    def take(self, rows: tf.Tensor) -> tf.Tensor:
        if self._counts is None:
            return tf.gather(self._values, rows)
        cells = ragged.ranges(tf.gather(self._splits, rows), self.lengths(rows))
        return ragged.padded(tf.gather(self._values, cells), self.lengths(rows))


@dataclasses.dataclass(frozen=True)
class StreamedData:
    """A `tf.data.Dataset` of texts and labels, whose labels are checked as they pass."""

    dataset: tf.data.Dataset
    to_targets: Callable[[Labels], np.ndarray]
    labelled: bool = True

    @property
    def columns(self) -> dict[str, tf.TensorSpec]:
        return self.batches(1).element_spec[0]

    def batches(self, batch_size: int, shuffle_seed: int | None = None) -> tf.data.Dataset:
        none = self.to_targets(np.zeros(0, object))

        def with_targets(columns: dict[str, tf.Tensor], labels: tf.Tensor, *weights: tf.Tensor) -> Batch:
            targets = tf.numpy_function(self.to_targets, [labels], tf.as_dtype(none.dtype), stateful=False)
            return (columns, tf.ensure_shape(targets, [None, *none.shape[1:]]), *weights)

        batches = text_batches(self.dataset, batch_size, shuffle_seed)
        if len(batches.element_spec) > 1:
            return batches.map(with_targets)
        if self.labelled:
            raise InputError("a tf.data.Dataset must yield (texts, labels) or (texts, labels, weights) by itself")
        return batches.map(lambda columns: with_targets(columns, columns["text"]))

    def split(self, fraction: float, seed: int) -> list[Self]:
        raise InputError("validation_split needs data in memory; with a tf.data.Dataset give validation_data")

    def in_memory(self) -> LabelledData:
        if self.dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise InputError("the data set repeats for ever, so it cannot be scored")
        batches = self.batches(PREDICT_BATCH_SIZE)
        summarize(batches)
        return LabelledData(*tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches.as_numpy_iterator()))


Data = LabelledData | StreamedData


def example_batches(data: Data, batch_size: int, shuffle_seed: int | None = None) -> tf.data.Dataset:
    """Inputs come as a signature takes them. Lists of targets are padded with zeros."""
    if isinstance(data, StreamedData):
        return data.batches(batch_size, shuffle_seed)
    columns = {name: _Column(values) for name, values in data.columns.items()}
    rest = [_Column(values) for values in (data.targets, data.weights) if values is not None]

    def take(rows: tf.Tensor) -> Batch:
        lengths = {LIST_LENGTHS[name]: columns[name].lengths(rows) for name in columns if name in LIST_LENGTHS}
        inputs = {name: column.take(rows) for name, column in columns.items()}
        return (inputs | lengths, *(column.take(rows) for column in rest))

    return mapped(shuffled(tf.data.Dataset.range(len(data.targets)), shuffle_seed).batch(batch_size), take)


def sampled_targets(data: Data) -> np.ndarray:
    """All of them; or of a large or endless data set, a sample."""
    batches = example_batches(data, PREDICT_BATCH_SIZE, 0).take(_SAMPLED_BATCHES)
    summarize(batches)
    return np.concatenate([batch[1] for batch in batches])


class EpochSummary(NamedTuple):
    steps: int
    rows: int
    truncated: int
    tokens: int  # Of the texts themselves.
    unknown: int
    # Checksums of the batches' three parts.
    texts: int
    labels: int
    weights: int

    @property
    def checksum(self) -> int:
        return self.texts + self.labels + self.weights


def summarize(batches: tf.data.Dataset, tokenizer: Tokenizer | None = None) -> EpochSummary:
    """Count an epoch, as the schedule needs. The pass also finds bad labels before training starts."""
    if batches.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise InputError("the data set repeats for ever, so fit() needs steps_per_epoch")

    def count(totals: tf.Tensor, batch: Batch) -> tf.Tensor:
        features, targets, *weights = batch
        is_text = tokenizer.is_text(features) if tokenizer else False
        is_unknown = is_text & (features["token_ids"] == tokenizer.unk_id) if tokenizer else False
        marks = (features.get("truncated", False), is_text, is_unknown)
        counts = [tf.constant(1, tf.int64), tf.shape(targets, tf.int64)[0], *map(tf.math.count_nonzero, marks)]
        return totals + tf.stack([*counts, *map(_checksum, (features, targets, weights))])

    with own_errors():
        found = EpochSummary(*batches.reduce(tf.zeros([len(EpochSummary._fields)], tf.int64), count).numpy().tolist())
    if found.rows == 0:
        raise InputError("there are no texts")
    return found


def _checksum(tensors: object) -> tf.Tensor:
    digests = [tf.bitcast(tf.fingerprint(values[None])[0, :4], tf.uint32) for values in tf.nest.flatten(tensors)]
    return sum((tf.cast(digest, tf.int64) for digest in digests), tf.constant(0, tf.int64))


def text_batches(
    dataset: tf.data.Dataset, batch_size: int, shuffle_seed: int | None = None, names: Sequence[str] = COLUMNS
) -> tf.data.Dataset:
    """Bring `texts`, `(texts, labels)` or `(texts, labels, weights)` to batches of `(columns, ...)`.

    A data set that is batched already keeps its batches and its order.
    """

    def standardize(*element: tf.Tensor) -> Batch:
        texts, *rest = element
        if isinstance(texts, Mapping):
            columns = named_columns(texts, names)
        elif isinstance(texts, tuple):
            columns = list(texts)
        elif texts.shape == [2] and not rest:
            raise InputError(f"elements of two strings could be pairs or batches; yield dicts of {listing(names)}")
        else:
            columns = tf.unstack(texts, axis=-1) if _has_column_axis(texts, rest) else [texts]
        if len(columns) > len(names) or any(column.dtype != tf.string for column in columns):
            raise InputError(f"expected strings for {listing(names)} in each element, not {dataset.element_spec}")
        return (dict(zip(names, columns, strict=False)), *rest)

    elements = mapped(dataset, standardize)
    if elements.element_spec[0][names[0]].shape.rank != 0:
        return elements
    return shuffled(elements, shuffle_seed).batch(batch_size)


def _has_column_axis(texts: tf.Tensor, rest: list[tf.Tensor]) -> bool:
    return texts.shape.rank == 2 or (texts.shape.rank == 1 and bool(rest) and rest[0].shape.rank == 0)
