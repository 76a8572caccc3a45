"""Swaps oneDNN's kernels into an export as it loads. Their ops are private, and only x86 builds have them.

An export holds public ops alone, and marks the functions that one kernel could replace. Grappler finds few of these
fusions, and never lets a product keep its weights in the kernel's own layout, since a variable might change.
"""

import tensorflow as tf
from tensorflow.core.framework import function_pb2, node_def_pb2
from tensorflow.python.util import _pywrap_util_port

from bert_tf.hardware import BFLOAT16_FEATURES, cpu_has, is_x86

# What a function may say that it implements.
DENSE = "bert_tf.dense"  # (values, kernel, bias)
DENSE_GELU = "bert_tf.dense_gelu"
LAYER_NORM = "bert_tf.layer_norm:"  # (values, gamma, beta). The epsilon follows the colon.

_FUSED_OPS = {DENSE: [b"BiasAdd"], DENSE_GELU: [b"BiasAdd", b"GeluExact"]}


def fuse_kernels(library: function_pb2.FunctionDefLibrary) -> None:
    on_x86 = is_x86() and not tf.config.get_visible_devices("GPU")
    if not (on_x86 and _pywrap_util_port.IsMklEnabled()):
        return
    types = {tf.float32, *([tf.bfloat16] if cpu_has(BFLOAT16_FEATURES) else [])}
    marked = {
        function.signature.name: mark
        for function in library.function
        if "_implements" in function.attr
        and ((mark := function.attr["_implements"].s.decode()) in _FUSED_OPS or mark.startswith(LAYER_NORM))
    }
    for function in library.function if marked else ():
        renamed = {}
        for node in function.node_def:
            mark = node.op == "PartitionedCall" and marked.get(node.attr["f"].func.name)
            if mark and tf.as_dtype(node.attr["Tout"].list.type[0]) in types:
                renamed[f"{node.name}:output:0"] = f"{node.name}:{_replace(node, mark)}:0"
        for node in function.node_def if renamed else ():
            node.input[:] = [renamed.get(name, name) for name in node.input]
        function.ret.update({key: renamed[name] for key, name in function.ret.items() if name in renamed})


def _replace(node: node_def_pb2.NodeDef, mark: str) -> str:
    """Returns the name of the new op's output."""
    dtype = node.attr["Tout"].list.type[0]
    for name in set(node.attr) - {"_output_shapes"}:
        del node.attr[name]
    node.attr["T"].type = dtype
    if mark.startswith(LAYER_NORM):
        node.op = "_MklLayerNorm"
        node.attr["epsilon"].f = float(mark.removeprefix(LAYER_NORM))
        return "y"
    node.op = "_MklNativeFusedMatMul"
    node.attr["_kernel"].s = b"MklNameChangeOp"
    node.attr["is_filter_const"].b = True
    node.attr["num_args"].i = 1
    node.attr["fused_ops"].list.s[:] = _FUSED_OPS[mark]
    return "product"
