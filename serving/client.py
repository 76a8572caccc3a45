"""Calls a model on TF Serving or on `bert-tf serve`."""

import base64
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Self

import numpy as np
import urllib3
from numpy.typing import ArrayLike

from bert_tf.errors import InputError, listing
from bert_tf.schema.inputs import Arrays, joined
from bert_tf.schema.limits import SEND_LESS

from .protocol import HTTP_CODES, Address, Code, Json, RequestError

if TYPE_CHECKING:
    from .grpc_client import GrpcTransport

_PART_BYTES = 2**20  # JSON may take six times as many.
_DTYPES = {"DT_STRING": "object", "DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_HALF": "float16"}

_CODES = {number: code for code, number in reversed(HTTP_CODES.items())}


class Client:
    """Calls a served model. Threads may share a client.

    Args:
        address: `http://HOST:8501/v1/models/NAME` or `grpc://HOST:8500/NAME`. It may end in `/versions/N` or
            `/labels/L`.
        timeout: Seconds to wait for each request.
        batch_size: The most rows in a request.

    For example, `Client("http://127.0.0.1:8501/v1/models/support").predict(["Where is my parcel?"])["label"]`.
    """

    def __init__(self, address: str, timeout: float = 30, batch_size: int = 32) -> None:
        if timeout <= 0 or batch_size < 1:
            raise InputError(f"timeout and batch_size must be positive, not {timeout} and {batch_size}")
        self._address, self._timeout, self._batch_size = Address.parse(address), timeout, batch_size
        if self._address.scheme.startswith("grpc"):
            from . import grpc_client  # Its messages import TensorFlow, which a REST client does without.

            self._transport: RestTransport | GrpcTransport = grpc_client.GrpcTransport(self._address, timeout)
        else:
            self._transport = RestTransport(self._address, timeout)
        self._signatures: Json = {}

    def predict(self, inputs: ArrayLike | Mapping[str, ArrayLike], signature: str = "serving_default") -> Arrays:
        """From a list, or a dict with a list for each input, to the outputs by name, each with a row per input.

        A long list goes in requests of `batch_size` rows.
        """
        described = self._signatures.get(signature) or self.signatures().get(signature)
        if described is None:
            raise InputError(f'{self._address} has no signature "{signature}", only: {listing(self._signatures)}')
        arrays = _input_arrays(inputs, described["inputs"])
        outputs = list(described["outputs"])
        parts = [reply for part in self._parts(arrays) for reply in self._replies(signature, part, outputs)]
        return joined([_output_arrays(part, described["outputs"]) for part in parts])

    def signatures(self) -> Json:
        """Each signature's `inputs` and `outputs`, with their `dtype` and `tensor_shape`."""
        found = self._transport.metadata()["metadata"]["signature_def"]["signature_def"]
        self._signatures = {name: found[name] for name in sorted(found) if not name.startswith("__")}
        return self._signatures

    def status(self) -> dict[int, str]:
        """The state of each version, such as AVAILABLE."""
        return {int(each["version"]): each["state"] for each in self._transport.status()["model_version_status"]}

    def pinned(self) -> "Client":
        """A client of the very version that would answer now."""
        version = int(self._transport.metadata()["model_spec"]["version"])
        return Client(str(dataclasses.replace(self._address, version=version)), self._timeout, self._batch_size)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _replies(self, signature: str, arrays: Arrays, outputs: list[str]) -> Iterator[Json]:
        """A request that one of our exports finds too large is sent again in halves."""
        try:
            yield self._transport.predict(signature, arrays, outputs)
        except RequestError as error:
            if SEND_LESS not in str(error) or not (half := min(map(len, map(np.atleast_1d, arrays.values()))) // 2):
                raise
            for rows in (slice(half), slice(half, None)):
                yield from self._replies(signature, {name: values[rows] for name, values in arrays.items()}, outputs)

    def _parts(self, arrays: Arrays) -> Iterator[Arrays]:
        shapes = {values.shape[:1] for values in arrays.values()}
        if len(shapes) != 1 or shapes <= {(), (0,), (1,)}:  # Not rows, or nothing to split.
            yield arrays
            return
        sizes = sum(_row_bytes(values) for values in arrays.values())
        start, total = 0, 0
        for row, size in enumerate(np.asarray(sizes).tolist()):
            if row > start and (row - start == self._batch_size or total + size > _PART_BYTES):
                yield {name: values[start:row] for name, values in arrays.items()}
                start, total = row, 0
            total += size
        yield {name: values[start:] for name, values in arrays.items()}


def _row_bytes(values: np.ndarray) -> np.ndarray:
    sizes = np.frompyfunc(len, 1, 1)(values) if values.dtype == object else np.full(values.shape, values.itemsize)
    return np.reshape(sizes, (len(values), -1)).sum(1)


def _dtype(tensor: Json) -> np.dtype:
    return np.dtype(_DTYPES.get(tensor["dtype"]) or tensor["dtype"].removeprefix("DT_").lower())


def _input_arrays(inputs: object, described: Json) -> Arrays:
    names = sorted(described)
    given = inputs if isinstance(inputs, Mapping) else {names[0]: inputs} if len(names) == 1 else {}
    if not given or not given.keys() <= set(names):
        raise InputError(f"give a dict with a list for each of: {listing(names)}")
    arrays = {}
    for name, values in given.items():
        dtype, axes = _dtype(described[name]), len(described[name]["tensor_shape"]["dim"])
        try:
            array = np.asarray(values, object if dtype.hasobject else None)
            if dtype.hasobject:
                cells = [cell if isinstance(cell, bytes) else str.encode(cell) for cell in array.ravel().tolist()]
                array = np.array(cells, object).reshape(array.shape)
            arrays[name] = array.astype(dtype, casting="same_value" if dtype.kind in "iu" else "unsafe")
        except (TypeError, ValueError):
            kind = "strings" if dtype.hasobject else f"{dtype} numbers"
            raise InputError(f'"{name}" must hold {kind}, in lists of equal length') from None
        if axes and not array.ndim:
            raise InputError(f'"{name}" must be a list, even of one row')
    return arrays


def _output_arrays(outputs: Json, described: Json) -> Arrays:
    if outputs.keys() != described.keys():
        raise RequestError("The served version now has other outputs; call signatures() to see them")
    arrays = {}
    for name in sorted(outputs):
        array = np.asarray(outputs[name], _dtype(described[name]))
        # JSON cannot show the axes that follow an empty one.
        lost = [max(int(axis["size"]), 0) for axis in described[name]["tensor_shape"]["dim"][array.ndim :]]
        arrays[name] = array if array.size else array.reshape(*array.shape, *lost)
    return arrays


class RestTransport:
    def __init__(self, address: Address, timeout: float) -> None:
        self._url = str(address)
        self._pool = urllib3.PoolManager(maxsize=64, retries=False, timeout=urllib3.Timeout(total=timeout))

    def predict(self, signature: str, inputs: Arrays, outputs: list[str]) -> Json:
        request = {"signature_name": signature, "inputs": {name: values.tolist() for name, values in inputs.items()}}
        reply = self._call("POST", ":predict", json.dumps(request, default=_text_or_base64).encode())["outputs"]
        return {outputs[0]: reply} if len(outputs) == 1 else reply

    def metadata(self) -> Json:
        return self._call("GET", "/metadata")

    def status(self) -> Json:
        return self._call("GET", "")

    def close(self) -> None:
        self._pool.clear()

    def _call(self, method: str, suffix: str, body: bytes | None = None) -> Json:
        try:
            response = self._pool.urlopen(method, self._url + suffix, redirect=False, body=body)
        except urllib3.exceptions.ReadTimeoutError:
            raise RequestError(f"{self._url} did not answer in time", Code.DEADLINE_EXCEEDED) from None
        except urllib3.exceptions.HTTPError as error:
            reason = error.__cause__ or error
            raise RequestError(f"cannot reach {self._url} over REST: {reason}", Code.UNAVAILABLE) from None
        try:
            reply = json.loads(response.data.decode(errors="replace"), object_hook=_bytes_or_object)
        except ValueError:
            reply = None
        if response.status == 200 and isinstance(reply, dict):
            return reply
        problem = reply.get("error") if isinstance(reply, dict) else None
        message = problem or f"HTTP {response.status}, and not TF Serving's JSON"
        raise RequestError(f"{self._url}: {message}", _CODES.get(response.status, Code.UNKNOWN))


def _text_or_base64(value: bytes) -> str | Json:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(value).decode()}


def _bytes_or_object(value: Json) -> bytes | Json:
    return base64.b64decode(value["b64"]) if value.keys() == {"b64"} else value
