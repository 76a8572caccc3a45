"""Converts between arrays and TF Serving's two forms of a tensor: TensorProto, and JSON."""

import base64
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import orjson
import tensorflow as tf
from google.protobuf import json_format
from google.protobuf.message import Message
from tensorflow.core.framework import tensor_pb2
from tensorflow.core.protobuf import meta_graph_pb2

from bert_tf.errors import listing
from bert_tf.schema.inputs import Arrays

from .limits import MAX_AXES, MAX_REQUEST_BYTES
from .protocol import Code, Json, RequestError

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

_WHOLE_REPLY_VALUES = 2**20
_PIECE_VALUES = 2**16  # They take a few milliseconds to write, in which no other thread runs.
_JSON_TYPES: dict[tf.DType, set[type]] = {
    tf.bool: {bool},
    **{dtype: {int, float} for dtype in (tf.float32, tf.float64)},
    **{dtype: {int} for dtype in (tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint32, tf.uint64)},
}


def proto_to_array(name: str, tensor: tensor_pb2.TensorProto, dtype: int) -> np.ndarray:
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


def serialized_outputs(outputs: Arrays, packed: bool) -> list[bytes]:
    """The `outputs` of a PredictResponse, in pieces.

    protobuf would take each float from Python, and no other thread could run while it copied them all twice more.
    On the wire, `float_val` is just the array's bytes.
    """
    pieces: list[bytes] = []
    for name, values in outputs.items():
        tensor, floats = tensor_pb2.TensorProto(), list[bytes]()
        if values.dtype == np.float32 and not packed:
            tensor.dtype, floats = tf.float32.as_datatype_enum, _field(5, [values.astype("<f4", copy=False).tobytes()])
            tensor.tensor_shape.CopyFrom(tf.TensorShape(values.shape).as_proto())
        else:
            fill_tensor(tensor, values, packed)
        pieces += _field(1, [*_field(1, [name.encode()]), *_field(2, [tensor.SerializeToString(), *floats])])
    return pieces


def _field(number: int, pieces: list[bytes]) -> list[bytes]:
    """A field that has a length, which is written in groups of seven bits."""
    size = sum(map(len, pieces))
    groups = [size >> shift & 127 for shift in range(0, max(size.bit_length(), 1), 7)]
    return [bytes([number << 3 | 2, *(group | 128 for group in groups[:-1]), groups[-1]]), *pieces]


def as_json(message: Message) -> Json:
    """In the form of TF Serving's REST replies."""
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def read_inputs(request: Json, signature: meta_graph_pb2.SignatureDef) -> Arrays:
    names = sorted(signature.inputs)
    if "instances" in request:
        columns = _columns_of_rows(request["instances"], names)
    else:
        columns = request["inputs"] if _is_named(request["inputs"]) else _bare(request["inputs"], names)
    if missing := [name for name in names if name not in columns]:
        raise RequestError(f"Missing named input: {listing(missing)} in 'inputs' object")
    return {name: json_to_array(name, columns[name], tf.as_dtype(signature.inputs[name].dtype)) for name in names}


def format_outputs(arrays: Arrays, as_rows: bool) -> bytes | Iterator[bytes]:
    """A long reply comes in pieces, which are written as the caller takes them."""
    if as_rows and (
        len({array.shape[:1] for array in arrays.values()}) > 1 or not all(a.ndim for a in arrays.values())
    ):
        raise RequestError(
            "The outputs do not share a first axis, so they cannot be rows; use 'inputs', not 'instances'"
        )
    for name, array in arrays.items():
        if array.dtype != object and tf.as_dtype(array.dtype) not in _JSON_TYPES:
            raise RequestError(f'Output "{name}" is of type {array.dtype}, which REST cannot carry')
    start = b'{"predictions":' if as_rows else b'{"outputs":'
    pieces = itertools.chain([start], _pieces(arrays, as_rows or len(arrays) == 1), [b"}"])
    return pieces if _size(arrays) > _WHOLE_REPLY_VALUES else b"".join(pieces)


def _pieces(arrays: Arrays, as_rows: bool) -> Iterator[bytes]:
    """The JSON of one array; or of several, as a list of objects or an object of lists."""
    if (size := _size(arrays)) <= _PIECE_VALUES:
        yield _whole(arrays, as_rows)
    elif as_rows:
        rows = len(next(iter(arrays.values())))
        step = _PIECE_VALUES * rows // size
        for row in range(0, rows, step or 1):
            yield b"," if row else b"["
            if step:
                yield _whole({name: array[row : row + step] for name, array in arrays.items()}, as_rows)[1:-1]
            else:
                yield from _pieces({name: array[row, ...] for name, array in arrays.items()}, len(arrays) == 1)
        yield b"]"
    else:
        for number, (name, array) in enumerate(arrays.items()):
            yield (b"," if number else b"{") + orjson.dumps(name) + b":"
            yield from _pieces({name: array}, as_rows=True)
        yield b"}"


def _whole(arrays: Arrays, as_rows: bool) -> bytes:
    columns = {name: _to_column(name, array) for name, array in arrays.items()}
    if len(columns) == 1:
        return to_json(next(iter(columns.values())), arrays.values())
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)) if as_rows else None
    return to_json(columns if rows is None else list(rows), arrays.values())


def _size(arrays: Arrays) -> int:
    return sum(array.size for array in arrays.values())


def to_json(response: object, arrays: Iterable[np.ndarray]) -> bytes:
    """`arrays` hold the response's numbers. orjson prints a float32 in its shortest form, but turns NaN into null."""
    if all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f"):
        return orjson.dumps(response, option=orjson.OPT_SERIALIZE_NUMPY)
    return json.dumps(response, default=lambda array: array.tolist()).encode()


def _columns_of_rows(rows: object, names: list[str]) -> Json:
    if not isinstance(rows, list) or not rows:
        raise RequestError("'instances' must be a list with at least one element")
    if not _is_named(rows[0]):
        return _bare(rows, names)
    for index, row in enumerate(rows):
        if not isinstance(row, dict) or sorted(row) != names:
            raise RequestError(
                f"Element {index} of 'instances' must be an object with exactly the keys: {listing(names)}"
            )
    return {name: [row[name] for row in rows] for name in names}


def _bare(values: object, names: list[str]) -> Json:
    if len(names) != 1:
        raise RequestError(f"This signature has several inputs, so each must be named: {listing(names)}")
    return {names[0]: values}


def _is_named(value: object) -> bool:
    return isinstance(value, dict) and value.keys() != {"b64"}


def json_to_array(name: str, values: object, dtype: tf.DType) -> np.ndarray:
    if dtype != tf.string and dtype not in _JSON_TYPES:
        raise RequestError(f'Input "{name}" is of type {dtype.name}, which REST cannot carry', Code.UNIMPLEMENTED)
    try:
        cells = np.array(values, dtype=object)
        leaves = cells.ravel().tolist()
        if dtype == tf.string:
            return np.array([_to_bytes(leaf) for leaf in leaves], dtype=object).reshape(cells.shape)
        if set(map(type, leaves)) <= _JSON_TYPES[dtype]:
            with np.errstate(over="ignore"):
                return np.array(leaves, dtype.as_numpy_dtype).reshape(cells.shape)
    except (ValueError, TypeError, OverflowError):
        pass
    raise RequestError(
        f'Input "{name}" must hold values of type {dtype.name}, in lists of equal length at most {MAX_AXES} deep'
    )


def _to_bytes(value: Any) -> bytes:
    if isinstance(value, dict) and not _is_named(value):
        return base64.b64decode(value["b64"], validate=True)
    try:
        return str.encode(value, errors="surrogateescape")
    except UnicodeEncodeError:  # Half of a surrogate pair, as left by a client that cut a string short.
        return value.encode(errors="surrogatepass")


def _to_column(name: str, array: np.ndarray) -> np.ndarray | list:
    if array.dtype != object:
        return np.ascontiguousarray(array) if array.ndim else array[()]

    def convert(value: bytes) -> str | Json:
        return {"b64": base64.b64encode(value).decode()} if name.endswith("_bytes") else value.decode(errors="replace")

    return np.asarray(np.frompyfunc(convert, 1, 1)(array), object).tolist()
