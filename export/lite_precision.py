"""A flatbuffer in each precision, and the larger ones that are tried in turn where that loses too much.

The converter writes int8, and cannot treat layers differently. So a layer's weights are replaced afterwards. LiteRT's
quantizer could pack 4 bits too, but it holds LiteRT at an older release.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from bert_tf.internals import sublayers
from bert_tf.modeling.layers import LayerNorm
from bert_tf.settings import Settings
from bert_tf.tasks.model import TaskModel
from bert_tf.tasks.observing import observe

from .calibration import Rounded, error_by_token, four_bit_weights
from .checks import AccuracyCheck
from .flatbuffer import DynamicForm


class Attempt(NamedTuple):
    content: bytes
    settings: Settings
    remedy: str = ""  # How it differs from the first.


class _Product(NamedTuple):
    """A dense layer as the flatbuffer computes it, and a sample of its inputs."""

    kernel: np.ndarray
    bias: np.ndarray
    rows: np.ndarray


class _Stored(NamedTuple):
    """A layer's weights as a flatbuffer has them: `[outputs, inputs]`."""

    type: int
    data: np.ndarray
    scale: np.ndarray | None = None


def attempts(form: DynamicForm, precision: str, data: AccuracyCheck | None) -> Iterator[Attempt]:
    """Each is made only when it is asked for."""
    if data and precision in _QUANTIZED:
        return _QUANTIZED[precision](form, data)
    return iter([Attempt(form.converted(precision), {})])


def _int8(form: DynamicForm, data: AccuracyCheck) -> Iterator[Attempt]:
    yield Attempt(content := form.converted("int8"), {})
    products = _products(content, form.model, data)
    for worst in _worst({tensor: error_by_token(*each) for tensor, each in products.items()}):
        floats = {tensor: _Stored(schema.TensorType.FLOAT32, products[tensor].kernel.T) for tensor in worst}
        count = len(worst)
        yield Attempt(_replaced(content, floats), {"float_layers": count}, f"{count} layers are kept in float32")


def _int4(form: DynamicForm, data: AccuracyCheck) -> Iterator[Attempt]:
    """Only the blocks' dense layers get 4 bits."""
    products = _products(content := form.converted("int8"), form.model, data)
    rounded = {tensor: four_bit_weights(each.kernel, each.rows) for tensor, each in products.items()}
    for spared in [[], *_worst({tensor: each.error for tensor, each in rounded.items()})]:
        packed = {tensor: _packed(each) for tensor, each in rounded.items() if tensor not in spared}
        settings = {"int8_layers": len(spared)} if spared else {}
        yield Attempt(_replaced(content, packed), settings, f"{len(spared)} layers are kept in 8 bits")


_QUANTIZED: dict[str, Callable[[DynamicForm, AccuracyCheck], Iterator[Attempt]]] = {"int8": _int8, "int4": _int4}


def _products(content: bytes, model: TaskModel, data: AccuracyCheck) -> dict[int, _Product]:
    """Those of the blocks' dense layers, by the number of the tensor that has their weights.

    The converter renames tensors, so each is known by its values. It also folds a norm's gamma and beta into the
    layers that read the norm.
    """
    encoders = [member.encoder for member in model.members()]
    seen = observe(model, [layer for encoder in encoders for layer in encoder.dense_layers()], data.inputs)
    norms = [layer for encoder in encoders for layer in sublayers(encoder) if isinstance(layer, LayerNorm)]
    folds = [(norm.gamma.numpy(), norm.beta.numpy()) for norm in norms]
    first_rows = {layer: layer.kernel.numpy()[:, 0].copy() for layer in seen}
    flatbuffer, products = _parsed(content), dict[int, _Product]()
    for number, tensor in enumerate(flatbuffer.subgraphs[0].tensors):
        stored = flatbuffer.buffers[tensor.buffer].data
        layers = [layer for layer in seen if tuple(layer.kernel.shape) == tuple(tensor.shape)[::-1]]
        if tensor.type != schema.TensorType.INT8 or stored is None or not layers:
            continue
        size, step = tensor.shape[1], tensor.quantization.scale[0]
        found = np.asarray(stored[:size]).view(np.int8) * step
        fitting = [(np.ones(size, np.float32), np.zeros(size, np.float32)), *(f for f in folds if len(f[0]) == size)]
        choices = [(layer, *fold) for layer in layers for fold in fitting]
        gaps = [np.abs(first_rows[layer] * gamma - found).max() for layer, gamma, _ in choices]
        if min(gaps) <= step:
            layer, gamma, beta = choices[int(np.argmin(gaps))]
            kernel, rows = layer.kernel.numpy(), (seen[layer].sample - beta) / np.where(gamma == 0, 1, gamma)
            products[number] = _Product(kernel * gamma[:, None], layer.bias.numpy() + beta @ kernel, rows)
    return products


def _worst(errors: dict[int, float]) -> list[list[int]]:
    """The layers that suffer most: an eighth of them, a quarter, half, and all."""
    ranked = sorted(errors, key=errors.__getitem__, reverse=True)
    return [ranked[:count] for count in sorted({-(-len(ranked) // parts) for parts in (8, 4, 2, 1)})]


def _packed(weights: Rounded) -> _Stored:
    """Two in a byte, the first in its lower half."""
    halves = weights.levels.T.ravel().view(np.uint8) & 0xF
    halves = np.pad(halves, (0, len(halves) % 2))
    return _Stored(schema.TensorType.INT4, halves[::2] | halves[1::2] << 4, weights.step)


def _parsed(content: bytes) -> Any:
    """A `schema.ModelT`, whose fields have no types."""
    return flatbuffer_utils.convert_bytearray_to_object(bytearray(content))


def _replaced(content: bytes, weights: Mapping[int, _Stored]) -> bytes:
    flatbuffer = _parsed(content)
    for number, (kind, data, scale) in weights.items():
        tensor = flatbuffer.subgraphs[0].tensors[number]
        tensor.type, flatbuffer.buffers[tensor.buffer].data = kind, data.ravel().view(np.uint8)
        if scale is None:
            tensor.quantization = None
        else:
            tensor.quantization.scale, tensor.quantization.zeroPoint = scale, np.zeros(len(scale), np.int64)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(flatbuffer))
