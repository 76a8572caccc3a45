"""Numbers and lists, as they are written in a table's cells."""

import ast
import math
import re
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import orjson

from bert_tf.errors import InputError, RowError

_WHOLE_FLOAT = re.compile(r"[+-]?\d{1,15}\.0*|\d(\.\d+)?[eE]\+0\d")
_NO_VALUE = re.compile(r"|nan|NaN|#N/A|#[A-Z/0]+[!?]")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+")
_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def label_name(value: object) -> str:
    """Spell a label as text. A table library may have turned 1 into 1.0, or text into bytes."""
    name = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
    return str(int(float(name))) if _WHOLE_FLOAT.fullmatch(name) and float(name).is_integer() else name


def is_missing(cell: str) -> bool:
    """Whether a cell is empty, or holds what pandas or a spreadsheet writes in place of a value."""
    return bool(_NO_VALUE.fullmatch(cell))


def parse_label(cell: str) -> str:
    if is_missing(cell):
        raise InputError("the label is missing" + (f' ("{cell}")' if cell else ""))
    return cell


def parse_number(cell: str) -> float:
    written = parse_label(cell).replace("\N{MINUS SIGN}", "-")
    if _COULD_BE_THOUSANDS.fullmatch(written):
        raise InputError(f'the comma in "{cell}" may mark decimals or thousands; write the number with a decimal point')
    try:
        number = float(written.replace(",", ".") if _DECIMAL_COMMA.fullmatch(written) else written)
    except ValueError:
        number = math.nan
    if not abs(number) < 1e18:  # Its square must fit a float32.
        raise InputError(f'"{cell:.40}" is not a plain number, such as 3.5')
    return number


def parse_numbers(values: Iterable[Any]) -> np.ndarray:
    """A caller's targets, one for each row."""
    numbers = []
    for row, value in enumerate(values):
        value = value[0] if np.shape(value) == (1,) else value
        try:
            numbers.append(parse_number(label_name(int(value) if isinstance(value, bool | np.bool_) else value)))
        except InputError as error:
            raise RowError(row, str(error)) from None
    return np.array(numbers, np.float32)


def parse_nested(cell: str) -> list[Any] | dict[str, Any] | None:
    """A list or a dict, as JSON or as pandas writes it into a CSV file. Any other cell gives None."""
    if not (cell.startswith(("[", "{")) and cell.endswith(("]", "}"))):
        return None
    try:
        return orjson.loads(cell)
    except orjson.JSONDecodeError:
        pass
    try:
        # NumPy prints an array without commas, which Python would read as one string.
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", cell))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, list | dict) else None


def parse_list(cell: str, role: str) -> list[Any]:
    if not isinstance(values := parse_nested(cell), list):
        raise InputError(f'the {role} must be a list such as ["a", "b"], not: {cell:.40}')
    return values


def parse_label_list(cell: str) -> list[Any]:
    """A list, or names between commas, semicolons or bars. An empty cell has no labels."""
    if isinstance(values := parse_nested(cell), list):
        return values
    return [] if is_missing(cell) else [name.strip() for name in re.split(r"[,;|]", cell) if name.strip()]
