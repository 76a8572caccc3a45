"""Where a served model is."""

import dataclasses
import re
from urllib.parse import quote, unquote

from bert_tf.errors import InputError

_SCHEMES = r"(?i:https?|grpcs?)"
_ADDRESS = re.compile(
    rf"(?P<scheme>{_SCHEMES})://(?P<host>[^/?#@\s]+)(?P<prefix>(?:/.*?)??(?=/v1/models))?(?:/v1/models)?"
    r"(?:/(?P<name>[^/:?]+)(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:?]+))?)?(?::predict|/)?"
)


def is_address(text: str) -> bool:
    return re.match(f"{_SCHEMES}://", text) is not None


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
