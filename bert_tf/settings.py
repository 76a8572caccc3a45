"""Settings: frozen dataclasses, and the TOML and JSON files that state them."""

import dataclasses
import json
import tomllib
import typing
from collections.abc import Mapping, Sequence
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from bert_tf.errors import InputError, listing

if typing.TYPE_CHECKING:
    from _typeshed import DataclassInstance

Settings = dict[str, Any]  # As a JSON or TOML file holds them.
Setting = str | int | float | bool | Sequence[str] | Mapping[str, str] | None


def shipped_names(shelf: str) -> set[str]:
    return set(_shipped(shelf))


def _shipped(shelf: str) -> dict[str, Traversable]:
    return {file.name.removesuffix(".toml"): file for file in (resources.files("bert_tf.configs") / shelf).iterdir()}


def read_settings[Kind: "DataclassInstance"](kind: type[Kind], shelf: str, name_or_file: str | Path) -> Kind:
    """Read a user's TOML file, or the one of that name shipped in `configs/<shelf>/`."""
    shipped = _shipped(shelf)
    file = Path(name_or_file) if Path(name_or_file).is_file() else shipped.get(str(name_or_file).lower())
    if file is None:
        raise InputError(f"{name_or_file} is neither a file nor one of those shipped: {listing(sorted(shipped))}")
    try:
        values = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{name_or_file} is not a UTF-8 TOML file: {error}") from error
    return fill_settings(kind, values, source=name_or_file)


def fill_settings[Kind: "DataclassInstance"](kind: type[Kind], values: Mapping[str, object], source: object) -> Kind:
    """Build the dataclass, refusing unknown keys and values of the wrong type."""
    types = {field.name: field.type for field in dataclasses.fields(kind)}
    for key, value in values.items():
        if key not in types:
            raise InputError(f'{source}: unknown setting "{key}"; the settings are: {", ".join(types)}')
        is_tuple = typing.get_origin(types[key]) is tuple
        allowed = (list, tuple) if is_tuple else typing.get_args(types[key]) or (types[key],)
        if type(value) not in allowed and not (type(value) is int and float in allowed):
            raise InputError(f"{source}: {key} must be of type {typing.cast(type, allowed[0]).__name__}, not {value!r}")
    try:
        return kind(**values)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def stable_values(settings: "DataclassInstance", first_fields: Sequence[str]) -> list[object]:
    """What to take a stored digest of, so that a new field leaves old digests as they are.

    `first_fields` are those that the dataclass had when digests were first stored. Later ones count once they are set.
    """
    values = stated_values(settings, first_fields)
    return [*(values.pop(name) for name in first_fields), *sorted(values.items())]


def stated_values(settings: "DataclassInstance", always: Sequence[str]) -> Settings:
    """Those fields, and any others that are not at their defaults."""
    values = {field: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    return {field.name: value for field, value in values.items() if field.name in always or value != field.default}


def setting[Value](default: Value, help: str, highest: int | None = None) -> Value:
    """A dataclass field that the command line offers as a flag."""
    return dataclasses.field(default=default, metadata={"help": help, "highest": highest})


def given(**settings: object) -> Settings:
    """Those arguments that the caller did not leave at None."""
    return {name: value for name, value in settings.items() if value is not None}


def read_json(path: Path, kind: type = dict) -> Any:
    """Read one of a model's JSON files; an absent file is empty."""
    if not path.is_file():
        return kind()
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(values, kind):
        raise InputError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}")
    return values


def write_json(path: Path, values: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def refuse_other_values(values: Settings, supported: Mapping[str, object], source: Path) -> None:
    """A key may also be absent or null. Where only null is supported, so are false and an empty list or object."""
    for key, wanted in supported.items():
        found = values.get(key)
        is_off = found is False or found in ([], {})
        if found is not None and found != wanted and not (wanted is None and is_off):
            remedy = "" if wanted is None else f"; only {json.dumps(wanted)} is"
            raise InputError(f"{source}: {key}={found!r:.200} is not supported{remedy}")


def count_in(values: Settings, key: str, source: Path) -> int | None:
    """A positive whole number, if it is stated. transformers writes "no limit" as 1e30."""
    if (count := values.get(key)) is None:
        return None
    if type(count) not in (int, float) or not count >= 1 or count % 1:
        raise InputError(f"{source}: {key} must be a positive whole number, not {count!r:.60}")
    return int(count)
