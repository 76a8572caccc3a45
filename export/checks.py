"""Checks an export before anything can serve it: its ops, its answers, and what a lower precision loses."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import graph_pb2

from bert_tf.errors import InputError, listing
from bert_tf.runtime.predictor import Predictor
from bert_tf.runtime.saved_model import ONEDNN_OPS, GraphModel
from bert_tf.schema.inputs import Arrays, Columns, Inputs, Labels, Row, row_count, to_numpy
from bert_tf.schema.metrics import Scores
from bert_tf.schema.retrieval import retrieval_data
from bert_tf.settings import Settings

from .signatures import Signature

TOLERANCE = 1e-4
# Beside core TensorFlow's, the ops that we rely on every TF Serving since 2.14 to have.
STOCK_TEXT_OPS = {"FastWordpieceTokenizeWithOffsets", "SentencepieceOp", "SentencepieceTokenizeWithOffsetsOp"}

MAX_ROWS = 2000


def verify_export(folder: Path, entry_points: dict[str, Signature], is_exact: bool) -> None:
    """Load it as stock TF Serving will."""
    graph = GraphModel(folder, fuse=False)
    if foreign := ops_missing_from_tf_serving(graph.meta_graph.graph_def):
        raise InputError(f"the export needs ops that stock TF Serving cannot run: {listing(foreign)}")
    compare_with_keras(lambda name, sample: to_numpy(graph.run(name, sample)), entry_points, is_exact)


def compare_with_keras(
    run: Callable[[str, Arrays], Arrays], entry_points: dict[str, Signature], is_exact: bool
) -> None:
    """On the sample requests. An export of lower precision need only answer them, as it is measured on real data."""
    for name, signature in entry_points.items():
        for sample in signature.samples:
            served = run(name, sample)
            if not is_exact:
                continue
            expected = signature.function(**{key: tf.constant(values) for key, values in sample.items()})
            for output, values in to_numpy(expected).items():
                if problem := _difference(served[output], values):
                    raise InputError(f'the export was discarded: "{output}" of {name} {problem}')


def ops_missing_from_tf_serving(graph: graph_pb2.GraphDef) -> list[str]:
    """The server has no Python, and XLA is switched off in it. `tf.raw_ops` lists core TensorFlow's ops."""
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    ops = (
        {node.op for node in nodes} - STOCK_TEXT_OPS - ONEDNN_OPS - {function.signature.name for function in functions}
    )
    missing = {op for op in ops if not hasattr(tf.raw_ops, op) or "PyFunc" in op or op.startswith("Xla")}
    if any("_XlaMustCompile" in part.attr and part.attr["_XlaMustCompile"].b for part in (*nodes, *functions)):
        missing.add("a function with jit_compile=True")
    return sorted(missing)


def _difference(served: np.ndarray, expected: np.ndarray) -> str | None:
    if served.shape != expected.shape:
        return f"has shape {served.shape}, where the Keras model gives {expected.shape}"
    if served.dtype == object and served.ndim > 1:  # Names that are ranked by score swap places where the scores tie.
        served, expected = np.sort(served), np.sort(expected)
    if served.dtype.kind != "f":
        return None if np.array_equal(served, expected) else "differs from the Keras model's"
    if not np.isfinite(expected).all():
        return "is not finite, so the training has probably diverged"
    gap = np.abs(served - expected).max()
    # A regressor's scores may be in the millions, where float32 has no such digits.
    return (
        None if gap <= TOLERANCE * np.abs(expected).max(initial=1) else f"differs from the Keras model's by {gap:.2g}"
    )


class AccuracyCheck:
    """A seeded sample of the data, in random order. Without labels, float32's own answers stand in for them."""

    def __init__(self, model: Predictor, x: Inputs, y: Labels | None, most: int = MAX_ROWS) -> None:
        self._model = model
        is_retrieval = model.task.retrieves and retrieval_data(x, None) is not None
        has_targets = y is not None or is_retrieval or (not model.task.needs_labels and bool(model.task.metrics))
        data = model.labelled(x, y).in_memory() if has_targets else None
        columns = data.columns if data else model.task.columns(x)
        if not row_count(columns):
            raise InputError("there are no texts to measure the export on")
        rows = np.random.default_rng(0).permutation(row_count(columns))[:most]
        self.columns = {name: values[rows] for name, values in columns.items()}
        self._data = data and data.take(rows)

    def of(self, model: Predictor) -> "AccuracyCheck":
        """The same rows, for another model."""
        other = copy.copy(self)
        other._model = model
        for name in ("_scores", "answers"):
            vars(other).pop(name, None)
        return other

    @property
    def targets(self) -> np.ndarray | None:
        return self._data.targets if self._data else None

    @property
    def inputs(self) -> Columns:
        """As the model reads them. An embedder is scored on pairs, but reads single texts."""
        return self._model.task.read_columns(self.columns)

    def measure(self, export: Predictor, max_loss: float) -> Settings:
        """`compare`, which must find no more than that loss."""
        return self.accept(self.compare(export), max_loss)

    def compare(self, export: Predictor) -> Settings:
        task = self._model.task
        if data := self._data:
            metric = task.export_metric or task.metrics_for(data.columns)[0]
            before, after = self._scores[metric], task.report(export, data.columns, data.targets).metrics[metric]
        else:
            metric, before = "agreement", 1.0
            after = task.agreement(self.answers, list(export.predict_rows(self.columns)))
        loss, examples = round(before - after, 9), row_count(self.columns)
        return {"metric": metric, "float32": before, "export": after, "loss": loss, "examples": examples}

    def accept(self, found: Settings, max_loss: float) -> Settings:
        if not found["loss"] <= max_loss:
            hint = "" if self._data else " Labels would show whether the changed answers are worse."
            raise InputError(
                f"the export was discarded: its {found['metric']} is {found['export']:.4f} where float32 has"
                f" {found['float32']:.4f}, on {found['examples']} examples. To accept that, raise max_loss from"
                f" {max_loss}.{hint}"
            )
        return found

    @functools.cached_property
    def _scores(self) -> Scores:
        assert self._data
        return self._model.task.report(self._model, self._data.columns, self._data.targets).metrics

    @functools.cached_property
    def answers(self) -> list[Row]:
        return list(self._model.predict_rows(self.columns))
