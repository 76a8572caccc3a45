"""Between `TensorProto` and NumPy."""

import math

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import tensor_pb2

from .status import MAX_REQUEST_BYTES, RequestError

_VALUE_FIELDS = {
    tf.string: "string_val",
    tf.bool: "bool_val",
    tf.float32: "float_val",
    tf.float64: "double_val",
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
    longest = max(map(len, tensor.string_val[-1:]), default=0) if math.prod(shape) > len(tensor.string_val) else 0
    if min(shape, default=0) < 0 or math.prod(shape) * max(longest, 1) > MAX_REQUEST_BYTES:
        raise RequestError(f'Input "{name}" has the shape {shape[:8]}, which is invalid or too large')
    try:
        return tf.make_ndarray(tensor)
    except ValueError as error:
        raise RequestError(f'Input "{name}" does not fill its shape: {error}') from error


def fill_tensor(tensor: tensor_pb2.TensorProto, values: np.ndarray, dtype: int) -> None:
    """Clients of TF Serving read the typed fields, such as `float_val`, which `tf.make_tensor_proto` leaves empty."""
    if (field := _VALUE_FIELDS.get(tf.as_dtype(dtype))) is None:
        tensor.CopyFrom(tf.make_tensor_proto(values))
        return
    tensor.dtype = dtype
    tensor.tensor_shape.CopyFrom(tf.TensorShape(values.shape).as_proto())
    getattr(tensor, field).extend(values.ravel().tolist())
