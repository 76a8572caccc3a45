"""A flatbuffer in each precision, and the larger ones that are tried in turn where that loses too much.

The converter writes int8, and cannot treat layers differently. So a layer's weights are replaced afterwards. LiteRT's
quantizer could pack 4 bits too, but it holds LiteRT at an older release.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from bert_tf.modeling.layers import Dense
from bert_tf.settings import Settings
from bert_tf.tasks.model import TaskModel
from bert_tf.tasks.observing import Observed, observe

from .calibration import Rounded, error_by_token, four_bit_weights
from .checks import AccuracyCheck
from .flatbuffer import DynamicForm


class Attempt(NamedTuple):
    content: bytes
    settings: Settings
    remedy: str = ""  # How it differs from the first.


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
    seen = _observed(form.model, data)
    for layers in _worst({layer: error_by_token(layer, seen[layer].sample) for layer in seen}):
        floats = {layer: _Stored(schema.TensorType.FLOAT32, layer.kernel.numpy().T) for layer in layers}
        count = len(layers)
        yield Attempt(_replaced(content, floats), {"float_layers": count}, f"{count} layers are kept in float32")


def _int4(form: DynamicForm, data: AccuracyCheck) -> Iterator[Attempt]:
    """Only the blocks' dense layers get 4 bits."""
    content = form.converted("int8")
    rounded = {layer: four_bit_weights(layer, seen) for layer, seen in _observed(form.model, data).items()}
    for spared in [[], *_worst({layer: each.error for layer, each in rounded.items()})]:
        packed = {layer: _packed(each) for layer, each in rounded.items() if layer not in spared}
        settings = {"int8_layers": len(spared)} if spared else {}
        yield Attempt(_replaced(content, packed), settings, f"{len(spared)} layers are kept in 8 bits")


_QUANTIZED: dict[str, Callable[[DynamicForm, AccuracyCheck], Iterator[Attempt]]] = {"int8": _int8, "int4": _int4}


def _observed(model: TaskModel, data: AccuracyCheck) -> dict[Dense, Observed]:
    return observe(model, [layer for member in model.members() for layer in member.encoder.dense_layers()], data.inputs)


def _worst(errors: dict[Dense, float]) -> list[list[Dense]]:
    """The layers that suffer most: an eighth of them, a quarter, half, and all."""
    ranked = sorted(errors, key=errors.__getitem__, reverse=True)
    return [ranked[:count] for count in sorted({-(-len(ranked) // parts) for parts in (8, 4, 2, 1)})]


def _packed(weights: Rounded) -> _Stored:
    """Two in a byte, the first in its lower half."""
    halves = weights.levels.T.ravel().view(np.uint8) & 0xF
    halves = np.pad(halves, (0, len(halves) % 2))
    return _Stored(schema.TensorType.INT4, halves[::2] | halves[1::2] << 4, weights.step)


def _replaced(content: bytes, weights: Mapping[Dense, _Stored]) -> bytes:
    """The converter renames tensors, so each layer's is known by its values."""
    flatbuffer: Any = flatbuffer_utils.convert_bytearray_to_object(bytearray(content))
    first_rows = {layer: layer.kernel.numpy()[:, 0].copy() for layer in weights}
    for tensor in flatbuffer.subgraphs[0].tensors:
        buffer = flatbuffer.buffers[tensor.buffer]
        if tensor.type != schema.TensorType.INT8 or buffer.data is None:
            continue
        step, first_row = tensor.quantization.scale[0], np.asarray(buffer.data[: tensor.shape[-1]]).view(np.int8)
        for layer, row in first_rows.items():
            if tuple(layer.kernel.shape) == tuple(tensor.shape[::-1]) and np.abs(first_row * step - row).max() <= step:
                tensor.type, data, scale = weights[layer]
                buffer.data = data.ravel().view(np.uint8)
                if scale is None:
                    tensor.quantization = None
                else:
                    tensor.quantization.scale, tensor.quantization.zeroPoint = scale, np.zeros(len(scale), np.int64)
                break
    return bytes(flatbuffer_utils.convert_object_to_bytearray(flatbuffer))
