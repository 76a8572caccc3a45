"""Opens a SavedModel as TF Serving does, in a session; and on x86 swaps oneDNN's fused kernels in as it loads.

An export holds public ops alone, and marks the functions that one kernel could replace. Grappler finds few of these
fusions, and never lets a product keep its weights in the kernel's own layout, since a variable might change.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_text  # noqa: F401  Registers the text ops that the stock server links in.
from google.protobuf.message import DecodeError
from tensorflow.core.framework import function_pb2, node_def_pb2
from tensorflow.core.protobuf import config_pb2

from bert_tf import internals
from bert_tf.devices import default_device, exact_float32
from bert_tf.errors import InputError
from bert_tf.hardware import BFLOAT16_FEATURES, cpu_has, is_x86
from bert_tf.runtime.predictor import Predictor
from bert_tf.schema import formats
from bert_tf.schema.inputs import to_numpy
from bert_tf.schema.task import Task
from bert_tf.tokenization.size_checks import remove_size_checks

# As `inter_op_threads`. Our graphs are one chain of ops, which only loses time in passing between threads.
CALLERS_THREAD = -1

Runner = tuple[list[str], list[str], Callable[..., list[np.ndarray]]]  # Input names, output names, the graph.

# What a function may say that it implements.
DENSE = "bert_tf.dense"  # (values, kernel, bias)
DENSE_GELU = "bert_tf.dense_gelu"
LAYER_NORM = "bert_tf.layer_norm:"  # (values, gamma, beta). The epsilon follows the colon.

# They are private, only x86 builds of TensorFlow have them, and they run only on the CPU.
INT8_OP, _PRODUCT_OP, _NORM_OP = "_QuantizedMatMul", "_MklNativeFusedMatMul", "_MklLayerNorm"
ONEDNN_OPS = {INT8_OP, _PRODUCT_OP, _NORM_OP}

_FUSED_OPS = {DENSE: [b"BiasAdd"], DENSE_GELU: [b"BiasAdd", b"GeluExact"]}


class GraphModel:
    """A model that loads through `tf.saved_model.load` can still fail in the server; one that loads here does not."""

    def __init__(
        self,
        folder: Path,
        tags: Sequence[str] = ("serve",),
        intra_op_threads: int = 0,
        inter_op_threads: int = CALLERS_THREAD,
        fuse: bool = True,
    ) -> None:
        """With `fuse=False` the graph runs just as stock TF Serving has it."""
        formats.SAVED_MODEL.verify(folder)
        try:
            loader = internals.saved_model_loader(folder)
            library = loader.get_meta_graph_def_from_tags(tags).graph_def.library
            self.needs_cpu = any(node.op in ONEDNN_OPS for function in library.function for node in function.node_def)
            self.device = "CPU" if self.needs_cpu else default_device()
            if fuse:
                remove_size_checks(library)
            if fuse and self.device == "CPU" and is_x86() and internals.has_onednn():
                fuse_kernels(library)
            config = session_config(self.device, intra_op_threads, inter_op_threads)
            self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
            self.meta_graph = loader.load(self._session, tags)
        except (OSError, DecodeError, RuntimeError, ValueError, tf.errors.OpError) as error:
            reason = str(error).strip().splitlines()[0]
            raise InputError(f"{folder} is not a whole SavedModel: {reason}") from error
        self.signatures = self.meta_graph.signature_def
        self._runners: dict[str, Runner] = {}

    @exact_float32()
    def run(self, signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Strings go in and come out as bytes."""
        if signature not in self._runners:
            definition = self.signatures[signature]
            feeds, fetches = sorted(definition.inputs), sorted(definition.outputs)
            names = (
                [definition.inputs[name].name for name in feeds],
                [definition.outputs[name].name for name in fetches],
            )
            self._runners[signature] = feeds, fetches, internals.session_callable(self._session, *names)
        feeds, fetches, function = self._runners[signature]
        values = function(*(inputs[name] for name in feeds))
        return {
            name: np.asarray(value, object if isinstance(value, bytes) else None)
            for name, value in zip(fetches, values, strict=True)
        }


def session_config(device: str, intra_op_threads: int, inter_op_threads: int) -> config_pb2.ConfigProto:
    return config_pb2.ConfigProto(
        intra_op_parallelism_threads=intra_op_threads,
        inter_op_parallelism_threads=inter_op_threads,
        device_count={"GPU": int(device == "GPU")},
        allow_soft_placement=True,  # The ops on strings have no GPU kernels.
        gpu_options={"allow_growth": True},
    )


def fuse_kernels(library: function_pb2.FunctionDefLibrary) -> None:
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
        node.op = _NORM_OP
        node.attr["epsilon"].f = float(mark.removeprefix(LAYER_NORM))
        return "y"
    node.op = _PRODUCT_OP
    node.attr["_kernel"].s = b"MklNameChangeOp"
    node.attr["is_filter_const"].b = True
    node.attr["num_args"].i = 1
    node.attr["fused_ops"].list.s[:] = _FUSED_OPS[mark]
    return "product"


def open_saved_model(task: Task, folder: Path) -> Predictor:
    graph = GraphModel(folder)
    return Predictor(task, lambda signature, request: to_numpy(graph.run(signature, request)))
