"""`predict` and `score`, written once for a Keras model and for its export."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tqdm
from absl import logging

from bert_tf.data.answers import Arrays, joined
from bert_tf.data.labelled import Labelled, Streamed
from bert_tf.data.text_datasets import text_batches
from bert_tf.data.texts import PREDICT_BATCH_SIZE, Columns, as_request, in_batches, row_count
from bert_tf.errors import InputError
from bert_tf.tasks.reports import Report
from bert_tf.tasks.task import Task


class Answerer:
    task: Any  # A Task.

    def run(self, signature: str, request: Mapping[str, np.ndarray]) -> Arrays:
        """Call one of the signatures that an export has, with its dense inputs."""
        raise NotImplementedError

    @property
    def labels(self) -> list[str]:
        """The label names, in the order of `probabilities`, if the task has any."""
        return list(getattr(self.task, "labels", ()))

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Arrays:
        """Return the task's outputs by name, each with a row per input. One batch shows no progress bar."""
        batches: Any = self._batches(x, batch_size or PREDICT_BATCH_SIZE)
        if not isinstance(x, tf.data.Dataset):
            batches = list(batches)[:steps]
            steps = len(batches)
        shows_bar = verbose != 0 and not (verbose == "auto" and steps == 1)
        hooks = keras.callbacks.CallbackList(
            callbacks, add_progbar=shows_bar, model=self, verbose=verbose, epochs=1, steps=steps
        )
        parts: list[Arrays] = []
        hooks.on_predict_begin()
        for step, columns in enumerate(batches):
            hooks.on_predict_batch_begin(step)
            parts.append(self._answer(columns))
            hooks.on_predict_batch_end(step, {"outputs": parts[-1]})
            if step + 1 == steps:
                break
        hooks.on_predict_end()
        return joined(parts or [self._answer(self.task.columns([]))])

    def predict_rows(self, x: Any, batch_size: int | None = None) -> Iterator[dict[str, Any]]:
        """`predict`, as a dict for each input, without padding. It holds one batch of answers at a time."""
        for columns in self._batches(x, batch_size or PREDICT_BATCH_SIZE):
            yield from _rows(self._answer(columns), self.task)

    def score(self, x: Any, y: Any = None) -> dict[str, float]:
        """The task's metrics, from the answers that `predict` gives and the export serves."""
        return self.report(x, y).metrics

    def report(self, x: Any, y: Any = None) -> Report:
        """The metrics, a score for each class, and the mistakes."""
        return self._report(self.labelled(x, y).held())

    def labelled(self, x: Any, y: Any = None, weights: Any = None) -> Labelled | Streamed:
        """Check labelled data, as `fit`, `evaluate` and `score` do first."""
        needs_labels = self.task.needs_labels
        if isinstance(x, tf.data.Dataset):
            if y is not None or weights is not None:
                raise InputError("a tf.data.Dataset must yield (texts, labels) or (texts, labels, weights) by itself")
            if not self.task.streams:
                raise InputError(f'the task "{self.task.name}" takes its labelled data in memory, not from tf.data')
            return Streamed(x, lambda labels: self.task.truths({}, labels), needs_labels)
        columns = self.task.labelled_columns(x)
        if y is None and needs_labels:
            raise InputError("labels are missing: pass them as the second argument")
        if isinstance(y, str | bytes | Mapping) or (y is not None and not hasattr(y, "__len__")):
            raise InputError(f"the labels must be a list with one entry for each text, not {y!r:.60}")
        y = columns["text"] if y is None else y if isinstance(y, list | tuple) else np.asarray(y)
        if len(y) != row_count(columns):
            raise InputError(f"there are {row_count(columns)} texts, but {len(y)} labels")
        truths = self.task.truths(columns, y)
        return Labelled(columns, truths, None if weights is None else np.asarray(weights, np.float32))

    def answers_to(self, columns: Columns) -> Iterator[Arrays]:
        """For a task's `report`: a batch at a time, with progress on a terminal and a count of the texts cut."""
        truncated = 0
        with row_progress(columns) as progress:
            for batch in in_batches(columns, PREDICT_BATCH_SIZE):
                answers = self._answer(batch)
                truncated += int(np.sum(answers.get("truncated", 0)))
                progress.update(row_count(batch))
                yield answers
        warn_of_truncation(truncated, row_count(columns))

    def all_answers_to(self, columns: Columns) -> Arrays:
        return joined(list(self.answers_to(columns)))

    def _report(self, data: Labelled) -> Report:
        return self.task.report(self, data.columns, data.truths)

    def _batches(self, x: Any, batch_size: int) -> Iterator[Columns]:
        if not isinstance(x, tf.data.Dataset):
            return in_batches(self.task.columns(x), batch_size)
        batches = text_batches(x, batch_size, names=self.task.inputs).map(lambda columns, *_: columns)
        return map(self.task.columns, batches.as_numpy_iterator())

    def _answer(self, columns: Columns) -> Arrays:
        return self.run(self.task.signature(columns), as_request(columns))


def row_progress(columns: Columns, rows: Iterable[Any] | None = None) -> tqdm.tqdm:
    """Shows on a terminal alone, and only once the work turns out to be long."""
    return tqdm.tqdm(rows, total=row_count(columns), unit=" rows", leave=False, disable=None, delay=2)


def warn_of_truncation(truncated: int, total: int) -> None:
    if truncated:
        logging.warning("%d of %d texts were longer than the model's max_length, and were cut.", truncated, total)


def _rows(answers: Arrays, task: Task) -> Iterator[dict[str, Any]]:
    # Numbers in lists stay arrays, which keeps a float32 short in JSON and a large embedding small in memory.
    for values in zip(*answers.values(), strict=True):
        row = dict(zip(answers, values, strict=True))
        row |= {name: row[name][: row["count"]] for name in task.listed if name in row}
        yield {name: value.tolist() if _holds_text(value) else value for name, value in row.items()}


def _holds_text(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object
