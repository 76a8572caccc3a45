"""`predict` and `score`, written once for a Keras model, an export and a server."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import tqdm
from numpy.typing import ArrayLike

from bert_tf.errors import InputError
from bert_tf.schema.inputs import (
    PREDICT_BATCH_SIZE,
    Arrays,
    Columns,
    Inputs,
    Labels,
    Row,
    as_request,
    in_batches,
    is_dataset,
    joined,
    row_count,
)
from bert_tf.schema.labels import LabelledData
from bert_tf.schema.metrics import Report, Scores, warn_of_truncation
from bert_tf.schema.task import Task

if TYPE_CHECKING:
    import keras

    from bert_tf.training.batching import Data

Verbosity = Literal["auto", 0, 1, 2]


class Predictor:
    """Answers a task through the signatures of an export. `bert_tf.load` returns one for an export.

    Args:
        task: The task, with its settings.
        run: From a signature's name and its dense inputs to its outputs.
        logit_scores: Further metrics on labelled data, which need logits, and so a Keras model.
    """

    def __init__(
        self,
        task: Task,
        run: Callable[[str, Arrays], Arrays],
        logit_scores: Callable[[LabelledData], Scores] = lambda data: {},
    ) -> None:
        self.task, self.run, self.logit_scores = task, run, logit_scores

    @property
    def labels(self) -> list[str]:
        """The label names, in the order of `probabilities`, if the task has any."""
        return list(getattr(self.task, "labels", ()))

    def predict(
        self,
        x: Inputs,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        steps: int | None = None,
        callbacks: "Sequence[keras.callbacks.Callback] | keras.callbacks.CallbackList | None" = None,
    ) -> Arrays:
        """Return the task's outputs by name, each with a row per input.

        Args:
            x: The inputs: a list, an array, a DataFrame, a dict of columns or a `tf.data.Dataset`.
            batch_size: The most rows in one run of the graph; 256 by default.
            verbose: 0 shows no progress. "auto" shows a bar on a terminal, once the work turns out to be long.
            steps: Stop after this many batches.
            callbacks: Keras callbacks, whose `on_predict_*` methods are called.
        """
        batches = itertools.islice(self._batches(x, batch_size or PREDICT_BATCH_SIZE), steps)
        notify, parts = _notifier(callbacks), list[Arrays]()
        notify("begin")
        with row_progress(None, disable=None if verbose == "auto" else not verbose) as progress:
            for step, columns in enumerate(batches):
                notify("batch_begin", step)
                parts.append(self.answer(columns))
                notify("batch_end", step, {"outputs": parts[-1]})
                progress.update(row_count(columns))
        notify("end")
        return joined(parts or [self.answer(self.task.columns([]))])

    def predict_rows(self, x: Inputs, batch_size: int | None = None) -> Iterator[Row]:
        """Like `predict`, but yields a dict for each input, without padding. It holds one batch at a time."""
        for columns in self._batches(x, batch_size or PREDICT_BATCH_SIZE):
            yield from _rows(self.answer(columns), self.task)

    def score(self, x: Inputs, y: Labels | None = None) -> Scores:
        """The task's metrics on the inputs `x` with the labels `y`, from the answers that `predict` gives."""
        return self.report(x, y).metrics

    def report(self, x: Inputs, y: Labels | None = None) -> Report:
        """Like `score`, with a score for each class, the confusion matrix and the mistakes."""
        return self.report_on(self.labelled(x, y).in_memory())

    def report_on(self, data: LabelledData) -> Report:
        return self.task.report(self, data.columns, data.targets)

    def labelled(self, x: Inputs, y: Labels | None = None, weights: ArrayLike | None = None) -> "Data":
        """Check labelled data, as `fit`, `evaluate` and `score` do first."""
        if not is_dataset(x):
            return self.task.labelled(x, y, weights)
        from bert_tf.training.batching import StreamedData

        if y is not None or weights is not None:
            raise InputError("a tf.data.Dataset must yield (texts, labels) or (texts, labels, weights) by itself")
        if not self.task.streams:
            raise InputError(f'the task "{self.task.name}" takes its labelled data in memory, not from tf.data')
        return StreamedData(x, functools.partial(self.task.targets, {}), self.task.needs_labels)

    def answer(self, columns: Columns) -> Arrays:
        return self.run(self.task.signature(columns), as_request(columns))

    def answers_to(self, columns: Columns) -> Iterator[Arrays]:
        """For a task's `report`: a batch at a time, with progress on a terminal and a count of the texts cut."""
        truncated = 0
        with row_progress(row_count(columns)) as progress:
            for batch in in_batches(columns, PREDICT_BATCH_SIZE):
                answers = self.answer(batch)
                truncated += int(np.sum(answers.get("truncated", 0)))
                progress.update(row_count(batch))
                yield answers
        warn_of_truncation(truncated, row_count(columns))

    def all_answers_to(self, columns: Columns) -> Arrays:
        return joined(list(self.answers_to(columns)))

    def _batches(self, x: Inputs, batch_size: int) -> Iterator[Columns]:
        if not is_dataset(x):
            return in_batches(self.task.columns(x), batch_size)
        from bert_tf.training.batching import text_batches

        batches = text_batches(x, batch_size, names=self.task.inputs).map(lambda columns, *_: columns)
        return map(self.task.columns, batches.as_numpy_iterator())


def row_progress(total: int | None, rows: Iterable[Row] | None = None, disable: bool | None = None) -> tqdm.tqdm:
    """By default it shows on a terminal alone, and only once the work turns out to be long."""
    return tqdm.tqdm(rows, total=total, unit=" rows", leave=False, disable=disable, delay=2 * (disable is None))


def _notifier(callbacks: object) -> Callable[..., None]:
    if not callbacks:
        return lambda *_: None
    import keras

    hooks = (
        callbacks if isinstance(callbacks, keras.callbacks.CallbackList) else keras.callbacks.CallbackList(callbacks)
    )
    return lambda event, *arguments: getattr(hooks, f"on_predict_{event}")(*arguments)


def _rows(answers: Arrays, task: Task) -> Iterator[Row]:
    # Numbers in lists stay arrays, which keeps a float32 short in JSON and a large embedding small in memory.
    for values in zip(*answers.values(), strict=True):
        row = dict(zip(answers, values, strict=True))
        row |= {name: row[name][: row["count"]] for name in task.listed if name in row}
        yield {name: value.tolist() if _holds_text(value) else value for name, value in row.items()}


def _holds_text(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object
