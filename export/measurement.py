"""How much an export loses against float32, on the user's own data."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bert_tf.data.labelled import Labelled
from bert_tf.data.texts import Columns, row_count
from bert_tf.errors import InputError
from bert_tf.tasks.answering import Answerer

MAX_ROWS = 2000

Row = dict[str, Any]

# Without labels: the things that a row's answer asserts. The other tasks answer with numbers.
_CLAIMS: dict[str, Callable[[Row], Any]] = {
    "classify": lambda row: [row["label"]],
    "multi_label": lambda row: row["labels"],
    "tag": lambda row: (
        enumerate(row["tags"]) if "tags" in row else zip(row["type"], row["start"], row["end"], strict=True)
    ),
    "qa": lambda row: [row["answer"]],
    "choice": lambda row: [row["choice"]],
    "fill_mask": lambda row: enumerate(guesses[0] for guesses in row["tokens"]),
}


class AccuracyCheck:
    """A seeded sample of the data, in random order. Without labels, float32's own answers stand in for them."""

    def __init__(self, model: Answerer, x: Any, y: Any) -> None:
        self._model = model
        has_truths = y is not None or (not model.task.needs_labels and bool(model.task.metrics))
        data = model.labelled(x, y).held() if has_truths else None
        columns = data.columns if data else model.task.columns(x)
        if not row_count(columns):
            raise InputError("there are no texts to measure the export on")
        rows = np.random.default_rng(0).permutation(row_count(columns))[:MAX_ROWS]
        self._columns = {name: values[rows] for name, values in columns.items()}
        self._data = data and Labelled(self._columns, data.truths[rows])

    @property
    def inputs(self) -> Columns:
        """As the model reads them. An embedder is scored on pairs, but reads single texts."""
        return {"text": self._columns["text"]} if self._model.task.name == "embed" else self._columns

    def measure(self, export: Answerer, max_loss: float) -> dict[str, Any]:
        task = self._model.task
        if data := self._data:
            metric = "f1" if task.name in ("qa", "multi_label") else task.metrics[0]
            before, after = (
                task.report(model, data.columns, data.truths).metrics[metric] for model in (self._model, export)
            )
        else:
            rows = [list(model.predict_rows(self._columns)) for model in (self._model, export)]
            metric, before, after = "agreement", 1.0, _agreement(task.name, *rows)
        if not (loss := round(before - after, 9)) <= max_loss:
            hint = "" if data else " Labels would show whether the changed answers are worse."
            raise InputError(
                f"the export was discarded: its {metric} is {after:.4f} where float32 has {before:.4f}, on"
                f" {row_count(self._columns)} examples. To accept that, raise max_loss from {max_loss}.{hint}"
            )
        return {
            "metric": metric,
            "float32": before,
            "export": after,
            "loss": loss,
            "examples": row_count(self._columns),
        }


def _agreement(task: str, expected: list[Row], found: list[Row]) -> float:
    """The F1 of the claims; the mean cosine of vectors; or 1 less the mean change of scores over their spread."""
    if task in _CLAIMS:
        first, second = (
            {(number, claim) for number, row in enumerate(rows) for claim in _CLAIMS[task](row)}
            for rows in (expected, found)
        )
        return 2 * len(first & second) / (len(first) + len(second)) if first or second else 1.0
    name = next(name for name in ("embedding", "features", "score") if name in expected[0])
    a, b = (np.concatenate([np.atleast_2d(row[name]) for row in rows]) for rows in (expected, found))
    if name == "score":
        return 1 - float(np.abs(a - b).mean()) / (float(np.ptp(a)) or math.inf)
    return float(np.mean((a * b).sum(1) / np.maximum(np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1), 1e-20)))
