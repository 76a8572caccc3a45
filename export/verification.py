"""Checks an export before anything can serve it."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import graph_pb2

from bert_tf.checkpoints.graph_model import GraphModel
from bert_tf.data.answers import Arrays, to_numpy
from bert_tf.errors import InputError, listing

from . import onednn_int8
from .signatures import Signature

TOLERANCE = 1e-4
# Beside core TensorFlow's, the ops that we rely on every TF Serving since 2.14 to have.
STOCK_TEXT_OPS = {"FastWordpieceTokenizeWithOffsets"}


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
        {node.op for node in nodes}
        - STOCK_TEXT_OPS
        - {onednn_int8.OP}
        - {function.signature.name for function in functions}
    )
    missing = {op for op in ops if not hasattr(tf.raw_ops, op) or "PyFunc" in op or op.startswith("Xla")}
    if any("_XlaMustCompile" in part.attr and part.attr["_XlaMustCompile"].b for part in (*nodes, *functions)):
        missing.add("a function with jit_compile=True")
    return sorted(missing)


def _difference(served: np.ndarray, expected: np.ndarray) -> str | None:
    if served.shape != expected.shape:
        return f"has shape {served.shape}, where the Keras model gives {expected.shape}"
    if served.dtype.kind != "f":
        return None if np.array_equal(served, expected) else "differs from the Keras model's"
    if not np.isfinite(expected).all():
        return "is not finite, so the training has probably diverged"
    gap = np.abs(served - expected).max()
    # A regressor's scores may be in the millions, where float32 has no such digits.
    return (
        None if gap <= TOLERANCE * np.abs(expected).max(initial=1) else f"differs from the Keras model's by {gap:.2g}"
    )
