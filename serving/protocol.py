"""What a client and a server agree on: a model's address, and the status codes of a failure."""

import dataclasses
import re
from typing import Any
from urllib.parse import quote, unquote

from grpc import StatusCode as Code

from bert_tf.errors import InputError

Json = dict[str, Any]  # A JSON object.

# Of the codes that share a number, a client takes the first. Any other is 500.
HTTP_CODES = {
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.OUT_OF_RANGE: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.ABORTED: 409,
    Code.ALREADY_EXISTS: 409,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.CANCELLED: 499,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}

_SCHEMES = r"(?i:https?|grpcs?)"
_ADDRESS = re.compile(
    rf"(?P<scheme>{_SCHEMES})://(?P<host>[^/?#@\s]+)(?P<prefix>(?:/.*?)??(?=/v1/models))?(?:/v1/models)?"
    r"(?:/(?P<name>[^/:?]+)(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:?]+))?)?(?::predict|/)?"
)


class RequestError(InputError):
    """A request that was not answered. `code` is a `grpc.StatusCode`, over REST too."""

    def __init__(self, message: str, code: Code = Code.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


@dataclasses.dataclass(frozen=True)
class Address:
    scheme: str
    host: str  # With its port.
    prefix: str  # What a proxy puts before /v1.
    name: str
    version: int | None
    label: str | None

    @classmethod
    def parse(cls, text: str) -> "Address":
        if not (found := _ADDRESS.fullmatch(text)):
            raise InputError(
                f"{text} is not an address such as http://HOST:8501/v1/models/NAME or grpc://HOST:8500/NAME"
            )
        name, label = unquote(found["name"] or "default"), found["label"] and unquote(found["label"])
        version = int(found["version"]) if found["version"] else None
        return cls(found["scheme"].lower(), found["host"], found["prefix"] or "", name, version, label)

    def __str__(self) -> str:
        url = f"{self.scheme}://{self.host}{self.prefix}/v1/models/{quote(self.name, safe='')}"
        if self.version is not None:
            return f"{url}/versions/{self.version}"
        return f"{url}/labels/{quote(self.label, safe='')}" if self.label else url
