"""Texts, labels, numbers and lists, as a table's cells hold them."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable

import numpy as np

from bert_tf.errors import InputError, RowError, quoted

# Of whatever type its format gave it. In CSV that is always a string.
Cell = object

_WHOLE_FLOAT = re.compile(r"[+-]?\d{1,15}\.0*|\d(\.\d+)?[eE]\+0\d")
_NO_VALUE = re.compile(r"|nan|NaN|<NA>|#N/A|#[A-Z/0]+[!?]")
_PLACEHOLDERS = {"na", "n/a", "null", "\\n", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "."}
_PLACEHOLDERS |= {"unlabeled", "unlabelled", "unsup"}
_NUMBER = re.compile(r"[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+")
_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_BRACKETS = {"[]", "{}", "()"}
# A string, a number or a closing bracket; then any spaces that alone part it from the next value.
_VALUE = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[-+\w.]++|[\]})])(\s++(?=[-\w'"\[{(]))?""")
LABEL_SEPARATORS = ",;|"


class MissingLabelError(InputError):
    """The row has no label, or only a mark that stands for none."""

    def __init__(self, mark: str = "") -> None:
        super().__init__("the label is missing" + (f" ({quoted(mark)})" if mark else ""))
        self.mark = mark


def is_blank(cell: Cell) -> bool:
    return not cell.strip() if isinstance(cell, str) else cell is None or cell != cell


def as_text(cell: Cell) -> str:
    """A string keeps its every character. A number or a date is spelt out, as a spreadsheet shows it."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, list | dict):
        raise InputError(f"expected a text, but found {spelt(cell):.40}; check --text_column")
    return "" if is_blank(cell) else cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)


def spelt(cell: Cell) -> str:
    """Any cell as a CSV file would hold it, without outer spaces."""
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return as_text(cell).strip()


def label_name(value: object) -> str:
    """Spell a label as text. A table library may have turned 1 into 1.0, or text into bytes."""
    name = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
    return str(int(float(name))) if _WHOLE_FLOAT.fullmatch(name) and float(name).is_integer() else name


def is_missing(cell: str) -> bool:
    """Whether a cell is empty, or holds what pandas or a spreadsheet writes in place of a value."""
    return bool(_NO_VALUE.fullmatch(cell))


def is_placeholder(cell: str) -> bool:
    """Whether it is missing, or is what R, a database or a person writes for none. Those could also be a class."""
    return is_missing(cell) or cell.lower() in _PLACEHOLDERS


def is_numeric(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def parse_number(cell: Cell) -> float:
    written = spelt(cell).replace("\N{MINUS SIGN}", "-")
    try:
        number = float(cell if isinstance(cell, bool) else written)
    except ValueError:
        if _COULD_BE_THOUSANDS.fullmatch(written):
            raise InputError(
                f'the comma in "{written}" may mark decimals or thousands; write the number with a decimal point'
            ) from None
        number = float(written.replace(",", ".")) if _DECIMAL_COMMA.fullmatch(written) else math.nan
    if abs(number) < 1e18:  # Its square must fit a float32.
        return number
    if is_placeholder(written):
        raise MissingLabelError(written)
    raise InputError(f"{quoted(written)} is not a plain number, such as 3.5")


def parse_numbers(values: Iterable[object]) -> np.ndarray:
    """A caller's targets, one for each row."""
    numbers = []
    for row, value in enumerate(values):
        value = array[0] if (array := np.asarray(value, object)).shape == (1,) else value
        try:
            numbers.append(parse_number(bool(value) if isinstance(value, bool | np.bool_) else label_name(value)))
        except InputError as error:
            raise RowError(row, str(error)) from None
    return np.array(numbers, np.float32)


def parse_nested(cell: Cell) -> list[Cell] | dict[str, Cell] | None:
    """A list or a dict: the format's own, or as JSON, Python or NumPy print one. Any other cell gives None."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list | dict) else None
    if not is_bracketed(cell := cell.strip()):
        return None
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # About backslashes.
            # NumPy prints an array without commas.
            tree = ast.parse(_VALUE.sub(lambda value: value[1] + "," * bool(value[2]), cell), mode="eval")
        value = ast.literal_eval(_Unwrapped().visit(tree) if "(" in cell else tree)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    if isinstance(value, tuple | set):
        return list(value) if isinstance(value, tuple) else sorted(value, key=str)
    return value if isinstance(value, list | dict) else None


class _Unwrapped(ast.NodeTransformer):
    """NumPy's values inside a Python list print as `array([1, 2])` or `np.int64(1)`."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return self.visit(node.args[0]) if node.args and ast.unparse(node.func).startswith(("array", "np.")) else node


def is_bracketed(cell: str) -> bool:
    return cell[:1] + cell[-1:] in _BRACKETS


def parse_list(cell: Cell, role: str) -> list[Cell]:
    if not isinstance(values := parse_nested(cell), list):
        raise InputError(f'the {role} must be a list such as ["a", "b"], not: {spelt(cell):.40}')
    return values


def parse_label_list(cell: Cell, separators: str = LABEL_SEPARATORS) -> list[Cell]:
    """A list; Label Studio's `{"choices": [...]}`; spaCy's `{name: 1.0}`; or names between separators."""
    if isinstance(values := parse_nested(cell), dict):
        if isinstance(choices := values.get("choices"), list):
            return choices
        if not all(isinstance(value, int | float | None) for value in values.values()):
            raise InputError(f"expected labels, but found {spelt(cell):.40}; check --label_column")
        return [name for name, value in values.items() if isinstance(value, int | float) and value >= 0.5]
    if values is not None:
        return values
    if is_placeholder(text := spelt(cell)):
        return []
    return list[Cell](split_labels(text, separators))


def split_labels(text: str, separators: str) -> list[str]:
    if not separators:
        return [text]
    is_list = is_bracketed(text) and text[0] != "("  # As in [a, b], or a database's {a,b}.
    names = re.split(f"[{re.escape(separators)}]", text[1:-1] if is_list else text)
    return [name.strip() for name in names if name.strip()]
