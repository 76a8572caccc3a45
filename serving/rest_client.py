"""A client's side of REST. It imports no TensorFlow."""

import base64
import json
from typing import Any

import urllib3

from bert_tf.data.answers import Arrays

from .addresses import Address
from .status import HTTP_CODES, Code, RequestError

_CODES = {number: code for code, number in reversed(HTTP_CODES.items())}


class Transport:
    def __init__(self, address: Address, timeout: float) -> None:
        self._url = str(address)
        self._pool = urllib3.PoolManager(maxsize=64, retries=False, timeout=urllib3.Timeout(total=timeout))

    def predict(self, signature: str, inputs: Arrays, outputs: list[str]) -> dict[str, Any]:
        request = {"signature_name": signature, "inputs": {name: values.tolist() for name, values in inputs.items()}}
        reply = self._call("POST", ":predict", json.dumps(request, default=_text_or_base64).encode())["outputs"]
        return {outputs[0]: reply} if len(outputs) == 1 else reply

    def metadata(self) -> dict[str, Any]:
        return self._call("GET", "/metadata")

    def status(self) -> dict[str, Any]:
        return self._call("GET", "")

    def close(self) -> None:
        self._pool.clear()

    def _call(self, method: str, suffix: str, body: bytes | None = None) -> dict[str, Any]:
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


def _text_or_base64(value: bytes) -> Any:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(value).decode()}


def _bytes_or_object(value: dict[str, Any]) -> Any:
    return base64.b64decode(value["b64"]) if value.keys() == {"b64"} else value
