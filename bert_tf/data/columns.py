"""Finds the header of a table, and the columns that hold the texts and the label."""

import collections
import dataclasses
import re
from collections.abc import Sequence

from bert_tf.data.delimited import Row
from bert_tf.errors import InputError, listing

# Names are compared without case, spaces and punctuation. An earlier group outranks a later one.
_PAIR_NAMES = (
    ("text", "textpair"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("1string", "2string"),
)
_TEXT_NAMES = (
    {"text"},
    {"sentence", "review", "message", "utterance", "comment", "tweet", "content", "body", "query", "question"},
)
_LABEL_NAMES = (
    {"label"},
    {"goldlabel", "labels", "category", "class", "target", "intent", "sentiment", "topic", "isduplicate", "quality"},
)
_ROW_NUMBER_NAMES = {"", "id", "idx", "index", "unnamed0"}
_KNOWN_NAMES = set().union(*_PAIR_NAMES, *_TEXT_NAMES, *_LABEL_NAMES)
_MAX_TITLE_ROWS = 20


@dataclasses.dataclass(frozen=True)
class ColumnChoice:
    """Columns that the user named, each by its header or by its number from 1."""

    text_column: str | None = None
    text_pair_column: str | None = None
    label_column: str | None = None


@dataclasses.dataclass(frozen=True)
class Columns:
    texts: tuple[int, ...]  # One index, or two for pairs.
    label: int | None
    width: int
    header: Row | None
    first_line: int  # Of the table. Anything above it is a title.


def find_columns(sample: Sequence[Row], choice: ColumnChoice, labelled: bool, source: object) -> Columns:
    """Work out a table's layout from its first rows."""
    width = _usual_width(sample)
    given = {_key(name) for name in dataclasses.astuple(choice) if name and not name.isdecimal()}
    header = _find_header(sample, width, _KNOWN_NAMES | given)
    if (
        not labelled
        and header is None
        and len(sample[0].cells) == 1
        and _key(sample[0].cells[0]) in _KNOWN_NAMES | given
    ):
        header, width = sample[0], 1  # One column, whose commas were not quoted.
    first_line = (header or next(row for row in sample if len(row.cells) >= width)).line
    body = [row for row in sample if row.line >= first_line and row is not header]
    width = max(width, len(header.cells)) if header else width
    titles = [_cell(header, index) if header else "" for index in range(width)]
    keys = [_key(title) for title in titles]
    values = [[_cell(row, index) for row in body] for index in range(width)]

    def unclear(problem: str, flag: str) -> InputError:
        shown = [f'{index + 1} "{titles[index] or "".join(values[index][:1])[:30]}"' for index in range(width)]
        return InputError(f"{source}: {problem}. Give --{flag} a name or number from: {listing(shown, 30)}")

    def named(flag: str, groups: Sequence[set[str]]) -> int | None:
        if (name := getattr(choice, flag)) is not None:
            if _key(name) not in keys and name.isdecimal() and 1 <= int(name) <= width:
                return int(name) - 1
            groups = [{_key(name)}]
        for group in groups:
            if len(matches := [index for index, key in enumerate(keys) if key in group]) > 1:
                raise unclear(f"more than one column could be the {flag.removesuffix('_column')}", flag)
            if matches:
                return matches[0]
        if name is not None:
            raise unclear(f'there is no column "{name}"', flag)
        return None

    pair = next((names for names in _PAIR_NAMES if set(names) <= set(keys)), None)
    if pair and choice.text_column is None:
        text, text_pair = named("text_column", [{pair[0]}]), named("text_pair_column", [{pair[1]}])
    else:
        text, text_pair = named("text_column", _TEXT_NAMES), named("text_pair_column", [])
    label = named("label_column", _LABEL_NAMES) if labelled else None

    # Without a telling name, a column is taken only when no other could be meant.
    others = [index for index in range(width) if index not in (text, text_pair, label) and any(values[index])]
    others = [index for index in others if not (header and keys[index] in _ROW_NUMBER_NAMES and index == 0)]
    if text is None:
        others.sort(key=lambda index: sum(map(len, values[index])))
        # Of two columns, the shorter may be a label: one that every row has, and that comes again.
        has_label = len(others) == 2 and label is None and _repeats(values[others[0]])
        if not (len(others) == 1 or (has_label and (labelled or all(len(row.cells) == width for row in body)))):
            raise unclear("it is not clear which column holds the text", "text_column")
        text = others.pop()
    if labelled and label is None:
        if len(others) != 1:
            raise unclear("it is not clear which column holds the label", "label_column")
        label = others[0]
    texts = (text,) if text_pair is None else (text, text_pair)
    if len({*texts, label}) <= len(texts):
        raise unclear("one column cannot serve twice", "text_column")
    return Columns(texts, label, width, header, first_line)


def _usual_width(sample: Sequence[Row]) -> int:
    counts = collections.Counter(len(row.cells) for row in sample)
    return max(counts, key=lambda width: (counts[width], width))


def _find_header(sample: Sequence[Row], width: int, known: set[str]) -> Row | None:
    def stands_apart(row: Row) -> bool:
        """A label such as "question" looks like a header, but comes again in its column."""
        others = [other for other in sample if other.cells != row.cells]
        names = [(index, cell) for index, cell in enumerate(row.cells) if cell.strip()]
        return not any(
            _cell(other, index).casefold() == cell.strip().casefold() for other in others for index, cell in names
        )

    def is_terse(row: Row) -> bool:
        return all(len(cell.split()) <= 4 for cell in row.cells)

    top = sample[:_MAX_TITLE_ROWS]
    first = next((row for row in top if len(row.cells) >= width), None)
    for row in top:
        recognized = sum(_key(cell) in known for cell in row.cells)
        if recognized > 1 or (recognized and row is first and is_terse(row) and stands_apart(row)):
            return row
    # Unfamiliar names: the first row is a header if it is the only one whose label occurs nowhere else.
    if first is None or width == 1 or not is_terse(first) or not stands_apart(first):
        return None
    body = [row for row in sample if row.line > first.line]
    return first if any(_repeats([_cell(row, index) for row in body]) for index in range(width)) else None


def _repeats(values: list[str]) -> bool:
    return len(set(values)) < len(values)


def _cell(row: Row, index: int) -> str:
    return row.cells[index].strip() if index < len(row.cells) else ""


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
