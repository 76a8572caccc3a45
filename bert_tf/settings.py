"""Fills frozen settings dataclasses from TOML files."""

import dataclasses
import tomllib
import typing
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

from bert_tf.errors import InputError, listing

if typing.TYPE_CHECKING:
    from _typeshed import DataclassInstance

Settings = TypeVar("Settings")


def shipped_names(shelf: str) -> set[str]:
    return set(_shipped(shelf))


def _shipped(shelf: str) -> dict[str, Any]:
    return {file.name.removesuffix(".toml"): file for file in (resources.files("bert_tf.configs") / shelf).iterdir()}


def read_settings(kind: type[Settings], shelf: str, name_or_file: str | Path) -> Settings:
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


def fill_settings(kind: type[Settings], values: Mapping[str, Any], source: object) -> Settings:
    """Build the dataclass, refusing unknown keys and values of the wrong type."""
    types = {field.name: field.type for field in dataclasses.fields(typing.cast(Any, kind))}
    for key, value in values.items():
        if key not in types:
            raise InputError(f'{source}: unknown setting "{key}"; the settings are: {", ".join(types)}')
        allowed = typing.get_args(types[key]) or (types[key],)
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
    later = [field for field in dataclasses.fields(settings) if field.name not in first_fields]
    changed = {field.name: value for field in later if (value := getattr(settings, field.name)) != field.default}
    return [*(getattr(settings, name) for name in first_fields), *sorted(changed.items())]
