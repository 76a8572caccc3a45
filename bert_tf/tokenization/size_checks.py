"""Assertions by which an export refuses a request that is too large, before it takes the memory for it.

They are there for stock TF Serving. Our own loader takes them out: `predict` has no limits, and our server checks a
request before it runs, and runs a large one in parts.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import tensorflow as tf
from tensorflow.core.framework import function_pb2, node_def_pb2

from bert_tf.schema.limits import Limit

_NODE_NAME = "size_check"
_ACTIVE = contextvars.ContextVar("size_checks", default=False)


@contextlib.contextmanager
def size_checks() -> Iterator[None]:
    """What is traced inside has the assertions."""
    token = _ACTIVE.set(True)
    try:
        yield
    finally:
        _ACTIVE.reset(token)


def limited(values: tf.Tensor, limit: Limit, factors: Sequence[tf.Tensor | int]) -> tf.Tensor:
    """`values`, once it is known that the product of `factors` is within the limit."""
    if not _ACTIVE.get():
        return values
    found = tf.reduce_prod(tf.cast(tf.stack(factors), tf.int64))
    check = tf.raw_ops.Assert(condition=found <= limit.most, data=[limit.message, found], name=_NODE_NAME)
    with tf.control_dependencies([check]):
        return tf.identity(values)


def remove_size_checks(library: function_pb2.FunctionDefLibrary) -> None:
    for node in size_check_nodes(library):
        node.op = "NoOp"
        node.ClearField("input")
        node.ClearField("attr")


def size_check_nodes(library: function_pb2.FunctionDefLibrary) -> list[node_def_pb2.NodeDef]:
    """Also once they are removed. Exports of release 0.5.0 have none."""
    return [
        node
        for function in library.function
        for node in function.node_def
        if node.op in ("Assert", "NoOp") and node.name.rpartition("/")[2].startswith(_NODE_NAME)
    ]
