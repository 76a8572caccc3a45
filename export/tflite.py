"""Writes a TFLite folder: a flatbuffer from token ids to the task's answer, with the vocabulary and the settings."""

import contextlib
import functools
import io
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from bert_tf import storage
from bert_tf.errors import InputError, listing, log
from bert_tf.internals import sublayers, swapped
from bert_tf.modeling.encoder import Encoder
from bert_tf.modeling.layers import ACTIVATIONS, Activation, Dense
from bert_tf.runtime.lite import LiteModel
from bert_tf.schema import formats
from bert_tf.schema.formats import MODEL_FILE
from bert_tf.schema.inputs import Arrays
from bert_tf.schema.task import IDS_SIGNATURE
from bert_tf.tasks.model import Answers, TaskModel, input_specs, trace
from bert_tf.tokenization.tokenizer import Features
from bert_tf.tokenization.vocabulary import write_vocabulary
from bert_tf.training.batching import without_length_groups

from .calibration import error_by_token, observe
from .checks import AccuracyCheck, compare_with_keras
from .signatures import signatures

_QUERY_BLOCK = 512


@contextlib.contextmanager
def new_folder(folder: str) -> Iterator[str]:
    with storage.locked(folder):
        if held := formats.kind_of(folder) or listing(formats.model_files_in(folder)):
            raise InputError(f"{folder} already exists, and holds {held}; give another folder, or delete it")
        yield folder


def write_tflite(model: TaskModel, folder: Path, precision: str, data: AccuracyCheck | None, max_loss: float) -> None:
    settings = model.settings() | {"precision": precision}
    entry_points = signatures(model)
    _convert(model, entry_points[IDS_SIGNATURE].samples[0], precision, folder)
    write_vocabulary(folder, model.tokenizer.vocabulary, model.tokenizer.config, max_length=model.max_length)
    model.provenance.write(folder)
    formats.TFLITE.write(folder, settings)
    export = LiteModel(folder)
    compare_with_keras(export.run, entry_points, is_exact=data is None)
    if not data:
        return
    measured = data.compare(export)
    for layers in _more_and_more_layers(model, data) if precision == "int8" and measured["loss"] > max_loss else ():
        log.warning(
            "int8 loses %.4f of %s, so %d layers are kept in float32.",
            measured["loss"],
            measured["metric"],
            len(layers),
        )
        _restore_floats(folder / MODEL_FILE, layers)
        formats.TFLITE.write(folder, settings := settings | {"float_layers": len(layers)})
        if (measured := data.compare(LiteModel(folder)))["loss"] <= max_loss:
            break
    formats.TFLITE.write(folder, settings | {"measured": data.accept(measured, max_loss)})


def _more_and_more_layers(model: TaskModel, data: AccuracyCheck) -> list[list[Dense]]:
    """The blocks' dense layers that suffer most from 8 bits: an eighth of them, a quarter, half, and all."""
    seen = observe(model, [layer for member in model.members() for layer in member.encoder.dense_layers()], data.inputs)
    worst_first = sorted(seen, key=lambda layer: -error_by_token(layer, seen[layer].sample))
    return [worst_first[:count] for count in sorted({-(-len(seen) // parts) for parts in (8, 4, 2, 1)})]


def _restore_floats(file: Path, layers: list[Dense]) -> None:
    """The converter cannot be told to pass over a layer, and renames tensors, so each is known by its weights."""
    flatbuffer: Any = flatbuffer_utils.convert_bytearray_to_object(bytearray(file.read_bytes()))
    kernels = [np.ascontiguousarray(layer.kernel.numpy().T) for layer in layers]
    for tensor in flatbuffer.subgraphs[0].tensors:
        buffer = flatbuffer.buffers[tensor.buffer]
        if tensor.type != schema.TensorType.INT8 or buffer.data is None:
            continue
        step, first_row = tensor.quantization.scale[0], np.asarray(buffer.data[: tensor.shape[-1]]).view(np.int8)
        for kernel in kernels:
            if kernel.shape == tuple(tensor.shape) and np.abs(first_row * step - kernel[0]).max() <= step:
                tensor.type, tensor.quantization = schema.TensorType.FLOAT32, None
                buffer.data = kernel.ravel().view(np.uint8)
                break
    file.write_bytes(flatbuffer_utils.convert_object_to_bytearray(flatbuffer))


def _convert(model: TaskModel, sample: Arrays, precision: str, folder: Path) -> None:
    def from_ids(**ids: tf.Tensor) -> Answers:
        return model.flatbuffer_outputs(model.tokens_from_ids(**ids))

    with _for_litert(model):
        function = trace(from_ids, input_specs(sample))
    root, saved = tf.Module(), folder / "saved_model"
    root.weights = list(function.variables)
    tf.saved_model.save(root, str(saved), {IDS_SIGNATURE: function})
    converter = tf.lite.TFLiteConverter.from_saved_model(str(saved), signature_keys=[IDS_SIGNATURE])
    if precision != "float32":
        # In int8, LiteRT gives each token a scale of its own as it runs, so no calibration is needed.
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.target_spec.supported_types = [tf.float16] if precision == "float16" else []
    with contextlib.redirect_stdout(io.StringIO()):
        (folder / MODEL_FILE).write_bytes(converter.convert())
    shutil.rmtree(saved)


@contextlib.contextmanager
def _for_litert(model: TaskModel) -> Iterator[None]:
    """The static layout, no loop, and dense layers in the form that the converter makes builtin ops of."""

    def encode(encoder: Encoder, inputs: Features, **options: Any) -> Features:
        options["query_blocks"] = -(-model.max_length // _QUERY_BLOCK)
        return type(encoder).call(encoder, inputs | {"example_ids": inputs["padding_mask"]}, **options)

    def plain(layer: Dense | Activation) -> Callable[[tf.Tensor], tf.Tensor]:
        activation = tf.nn.gelu if layer.activation == "gelu" else ACTIVATIONS[layer.activation]
        if isinstance(layer, Activation):
            return activation
        if not layer.has_bias:
            return lambda values: activation(tf.matmul(values, layer.kernel))
        return lambda values: activation(tf.nn.bias_add(tf.matmul(values, layer.kernel), layer.bias))

    dense = {
        layer: plain(layer)
        for each in model.members()
        for layer in sublayers(each)
        if isinstance(layer, Dense | Activation)
    }
    encoders = {each.encoder: functools.partial(encode, each.encoder) for each in model.members()}
    with without_length_groups(), swapped({**encoders, **dense}):
        yield
