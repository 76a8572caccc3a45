"""JSON and JSON Lines as rows. What pandas, SQuAD and annotation tools nest is laid out as columns."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import orjson

from bert_tf.errors import InputError, listing, log
from bert_tf.readers import column_names
from bert_tf.readers.cells import Cell, spelt
from bert_tf.readers.column_names import key
from bert_tf.readers.sources import SAMPLE_ROWS, Row, Source

HEADER_LINE = 0  # Of a format that names its columns by itself.
STATUS = "annotation status"  # A column that says why a row is not to be trained on.
FURTHER = "further"  # The status of each annotation of a text after its first.
_CHUNK_CHARACTERS = 2**16
_OPENS_LIST = re.compile(r"\s*\[\s*(\{|$)")
_BETWEEN_ITEMS = re.compile(r"\s*(,\s*)?")
# The dicts in these columns are values. Those in any other hold further columns.
_VALUE_COLUMNS = set[str]().union(*column_names.ANY_LABEL, *column_names.ANSWER, *column_names.CHOICES)
_VALUE_COLUMNS |= set[str]().union(*column_names.SPANS) | column_names.BOOKKEEPING

Record = dict[str, Cell]
Numbered = Iterable[tuple[int, Cell]]


def json_lines_rows(source: Source) -> Iterator[Row]:
    first = next(filter(str.strip, source.text_file().lines(_CHUNK_CHARACTERS)), "")
    return json_rows(source) if _OPENS_LIST.match(first) else _line_rows(source)


def _line_rows(source: Source) -> Iterator[Row]:
    def records() -> Numbered:
        for line, text in enumerate(source.text_file(), 1):
            try:
                if not text.isspace():
                    yield line, _parse_line(text)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise InputError(f"{source.path} line {line} is not a whole JSON value: {reason}") from error

    return keyed_rows(records(), source)


def _parse_line(text: str) -> Cell:
    """orjson is three times as fast, but refuses NaN and lone surrogates, and turns very long integers into floats."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        return json.loads(text)
    return value if type(value) is dict and float not in map(type, value.values()) else json.loads(text)


def json_rows(source: Source) -> Iterator[Row]:
    file = source.text_file()
    start = list(itertools.islice(filter(str.strip, file.lines(2**24)), 2))
    # A line that is a whole value, with another after it, shows JSON Lines under the wrong suffix.
    if len(start) == 2 and start[0].rstrip().endswith(("}", "]")) and start[1].startswith(start[0][0]):
        return _line_rows(source)
    try:
        if start and start[0].lstrip().startswith("["):
            values: Iterable[Cell] = _array_items(file.lines(_CHUNK_CHARACTERS), source)
        else:
            values = _unwrapped(json.loads("".join(file)), source) if start else []
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{source.path} is not valid JSON: {error}") from error
    return keyed_rows(enumerate(values, 1), source)


def _array_items(parts: Iterator[str], source: Source) -> Iterator[Cell]:
    """Holds one item at a time, since a list of records may be as long as any table."""
    decode, text, count = json.JSONDecoder().raw_decode, next(filter(str.strip, parts)).lstrip(), 0
    at, is_whole = 1, False
    while True:
        start = match.end() if (match := _BETWEEN_ITEMS.match(text, at)) else at
        if is_whole and text[start:].rstrip() == "]":
            return
        try:
            item, end = decode(text, start)
            if end < len(text):  # A number may go on in the next part.
                at, count = end, count + 1
                yield item
                continue
            reason: object = "the list is not closed"
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
        if is_whole:
            raise InputError(f"{source.path} is not valid JSON at record {count + 1}: {reason}")
        pieces, size = [text[at:]], 0
        for part in parts:
            pieces.append(part)
            if (size := size + len(part)) > max(len(pieces[0]), _CHUNK_CHARACTERS):
                break
        text, at, is_whole = "".join(pieces), 0, size == 0


def _unwrapped(content: Cell, source: Source) -> Sequence[Cell]:
    """The records of an object: pandas' columns, index or split; columns as lists; or a list under some name."""
    if not isinstance(content, dict) or _shape_of(content):
        return [content]
    if isinstance(content.get("columns"), list) and isinstance(content.get("data"), list):
        index = content.get("index") or itertools.count()
        rows = zip(index, content["data"], strict=False)
        return [{"index": at} | dict(zip(map(str, content["columns"]), row, strict=False)) for at, row in rows]
    if content and all(isinstance(value, dict) for value in content.values()):
        inner = list(dict.fromkeys(name for value in content.values() for name in value))
        if _look_like_columns(inner) > _look_like_columns(content):
            return [{"index": _index(at)} | record for at, record in content.items()]
        return [{"index": _index(at)} | {name: cells.get(at) for name, cells in content.items()} for at in inner]
    lists = {name: value for name, value in content.items() if isinstance(value, list) and value}
    if source.sheet is not None:
        if source.sheet not in lists:
            raise InputError(f"{source.path}: give --sheet one of: {listing(lists)}")
        return lists[source.sheet]
    if len(lists) == len(content) and len(set(map(len, lists.values()))) == 1 and _look_like_columns(lists) > 0:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if any(key(name) in column_names.KNOWN - {"id"} and isinstance(value, str) for name, value in content.items()):
        return [content]
    tables = {name: value for name, value in lists.items() if isinstance(value[0], dict | list)} or lists
    if "data" not in tables and len(tables) > 1:
        raise InputError(f"{source.path} holds several lists; give --sheet one of: {listing(tables)}")
    return tables.get("data") or next(iter(tables.values()), [content])


def _look_like_columns(names: Iterable[str]) -> int:
    keys = set(map(key, names))
    return 1 if keys & column_names.KNOWN else -1 if all(re.search(r"\d", name) for name in keys) else 0


def _index(name: str) -> int | str:
    return int(name) if name.isascii() and name.isdecimal() and len(name) < 16 and name == str(int(name)) else name


class _Shape(NamedTuple):
    """A kind of record that is not yet a row."""

    name: str
    matches: Callable[[Cell], bool]
    rows: Callable[..., Iterable[Record]]


def _squad_rows(article: dict) -> Iterator[Record]:
    for paragraph in article["paragraphs"]:
        for question in paragraph["qas"]:
            answers = [] if question.get("is_impossible") else question.get("answers")
            texts = {"question": question["question"], "context": paragraph["context"]}
            yield {"id": question.get("id"), **texts, "answers": answers}


def _label_studio_rows(task: dict) -> Iterator[Record]:
    """A row for each annotation, as its shorter exports have; or for the one that is marked as the ground truth."""
    data = task["data"] | {"id": task["data"].get("id", task.get("id"))}
    given = task["annotations" if "annotations" in task else "completions"]
    done = [each for each in given if not each.get("was_cancelled")]
    if not done:
        yield data | {STATUS: "cancelled" if given else "unlabelled"}
    for number, annotation in enumerate([each for each in done if each.get("ground_truth")] or done):
        found: dict[str, list[Cell]] = {}
        for result in (result for result in annotation["result"] if "value" in result):  # A relation has none.
            value = result["value"] if "start" in result["value"] else result["value"].get(result["type"])
            found.setdefault(result["from_name"], []).extend(value if isinstance(value, list) else [value])
        cells = {
            name: cells if len(cells) != 1 or isinstance(cells[0], dict) else cells[0] for name, cells in found.items()
        }
        yield data | cells | {STATUS: FURTHER if number else "accept"}


def _has(record: Cell, name: str, kind: type) -> bool:
    return isinstance(record, dict) and isinstance(record.get(name), kind)


_SHAPES = (
    _Shape("a text", lambda record: isinstance(record, str), lambda text: [{"text": text}]),
    _Shape(
        "spaCy's layout of a text and its annotations",
        lambda record: isinstance(record, list) and list(map(type, record)) == [str, dict],
        lambda pair: [{"text": pair[0], **pair[1]}],
    ),
    _Shape(
        "SQuAD's layout of paragraphs, each with a context and qas",
        lambda record: _has(record, "paragraphs", list) and '"qas"' in spelt(record["paragraphs"][:1]),  # type: ignore[index]
        _squad_rows,
    ),
    _Shape(
        "Label Studio's layout of data and annotations",
        lambda record: (
            _has(record, "data", dict) and (_has(record, "annotations", list) or _has(record, "completions", list))
        ),
        _label_studio_rows,
    ),
)


def _shape_of(record: Cell) -> _Shape | None:
    return next((shape for shape in _SHAPES if shape.matches(record)), None)


def _records(values: Numbered, source: Source) -> Iterator[tuple[int, Record]]:
    """The first value settles the shape of all."""
    shape, is_first, count = None, True, 0
    for line, value in values:
        if is_first and value is not None:
            shape, is_first = _shape_of(value), False
        if value is None or (isinstance(value, dict) and (shape is None or shape.name == "a text")):
            yield line, value or {}
            continue
        if shape is None:
            raise InputError(
                f'{source.place(line)}: expected an object such as {{"text": "..."}}, not {spelt(value):.40}'
            )
        try:
            rows = list(shape.rows(value))
        except (LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{source.place(line)} is not in {shape.name}: {error!r}") from error
        for row in rows:  # SQuAD's questions are numbered, not its articles.
            yield (count := count + 1) if shape.rows is _squad_rows and source.suffix == ".json" else line, row


def keyed_rows(values: Numbered, source: Source) -> Iterator[Row]:
    """A header of the keys of the first records, then the rows. Keys match in any letter case."""
    records = _records(values, source)
    sample = list(itertools.islice(records, SAMPLE_ROWS))
    is_nested = any(_holds_columns(name, cell) for _, record in sample for name, cell in record.items())
    layouts = dict.fromkeys(tuple(_flat(record)) for _, record in sample)
    names = list(dict.fromkeys(itertools.chain(*layouts)))
    titles = {name.strip().lower(): name for name in reversed(names)}
    if all(len({name.strip().lower() for name in layout}) == len(layout) for layout in layouts):
        names = [name for name in names if titles[name.strip().lower()] == name]
    if not names:
        return
    yield Row(HEADER_LINE, list[Cell](names))
    known, late = set(names), dict[str, int]()
    for line, record in itertools.chain(sample, records):
        record = _flat(record) if is_nested else record
        if not known.issuperset(record):
            record = {n if n in known else titles.get(n.strip().lower(), n): cell for n, cell in record.items()}
            if len(late) < SAMPLE_ROWS:
                late = dict.fromkeys((name for name in record if name not in known and record[name]), line) | late
        yield Row(line, list(map(record.get, names)))
    if late:
        log.warning(
            "%s: these keys are ignored, as none of the first %d records has them: %s",
            source.place(min(late.values())),
            SAMPLE_ROWS,
            listing(late),
        )


def _holds_columns(name: str, cell: Cell) -> bool:
    return isinstance(cell, dict) and key(name) not in _VALUE_COLUMNS and cell.keys() != {"choices"}


def _flat(record: Record) -> Record:
    """`{"ticket": {"text": ...}}` has a column `ticket.text`."""
    flat: Record = {}
    for name, cell in record.items():
        if isinstance(cell, dict) and _holds_columns(name, cell):
            flat |= {f"{name}.{inner}": value for inner, value in _flat(cell).items()}
        else:
            flat[name] = cell
    return flat
