"""Between protobuf messages and NumPy or JSON."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import json_format
from google.protobuf.message import Message
from tensorflow.core.framework import tensor_pb2

from .limits import MAX_AXES, MAX_REQUEST_BYTES
from .status import RequestError

_CHUNK_VALUES = 2**16  # Other threads run between chunks, and only one chunk is held as Python objects.
_VALUE_FIELDS = {
    tf.string: "string_val",
    tf.bool: "bool_val",
    tf.float32: "float_val",
    tf.float64: "double_val",
    **dict.fromkeys((tf.float16, tf.bfloat16), "half_val"),
    tf.int64: "int64_val",
    tf.uint32: "uint32_val",
    tf.uint64: "uint64_val",
    **dict.fromkeys((tf.int32, tf.int16, tf.int8, tf.uint16, tf.uint8), "int_val"),
}


def to_array(name: str, tensor: tensor_pb2.TensorProto, dtype: int) -> np.ndarray:
    if tensor.dtype != dtype:
        raise RequestError(f'Input "{name}" must be of type {tf.as_dtype(dtype).name}')
    # A short list of values is stretched to fill the shape, so the message's own size bounds nothing.
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    if len(shape) > MAX_AXES:
        raise RequestError(f'Input "{name}" has more axes than the limit of {MAX_AXES}')
    longest = max(map(len, tensor.string_val[-1:]), default=0) if math.prod(shape) > len(tensor.string_val) else 0
    if min(shape, default=0) < 0 or math.prod(shape) * max(longest, 1) > MAX_REQUEST_BYTES:
        raise RequestError(f'Input "{name}" has the shape {shape[:8]}, which is invalid or too large')
    try:
        return tf.make_ndarray(tensor)
    except (ValueError, OverflowError, TypeError) as error:
        raise RequestError(f'Input "{name}" does not fill its shape: {error}') from error


def unpacked_values(tensor: tensor_pb2.TensorProto) -> int:
    """How many values would be read one by one."""
    listed = max(len(getattr(tensor, field)) for field in ("string_val", "int_val"))
    return (
        0 if tensor.tensor_content else max(listed, math.prod(axis.size for axis in tensor.tensor_shape.dim[:MAX_AXES]))
    )


def fill_tensor(tensor: tensor_pb2.TensorProto, values: np.ndarray, packed: bool) -> None:
    """Most clients of TF Serving read the typed fields, such as `float_val`, and not the packed `tensor_content`."""
    dtype = tf.as_dtype(values.dtype)
    tensor.dtype = dtype.as_datatype_enum
    tensor.tensor_shape.SetInParent()
    for size in values.shape:
        tensor.tensor_shape.dim.add(size=size)
    if dtype != tf.string and (packed or dtype not in _VALUE_FIELDS):
        tensor.tensor_content = values.tobytes()
        return
    flat = values.ravel().view(np.uint16) if dtype in (tf.float16, tf.bfloat16) else values.ravel()
    for start in range(0, len(flat), _CHUNK_VALUES):
        getattr(tensor, _VALUE_FIELDS[dtype]).extend(flat[start : start + _CHUNK_VALUES].tolist())


def as_json(message: Message) -> dict[str, Any]:
    """In the form of TF Serving's REST replies."""
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
