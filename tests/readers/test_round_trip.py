"""One data set for each task, with awkward texts, comes back from every format and layout."""

import csv
import gzip
import json
import re

import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import bert_tf
from bert_tf.readers.layouts import DataFile, read_examples
from bert_tf.readers.sources import Source
from bert_tf.schema import TASKS
from bert_tf.schema.qa import find_gold

AWKWARD = ["NA", "null", "nan", "007", "1.0", "-1", "text", "[1]", "#", "=1+1", "é", "😀", "好", "\\", "word"]
AWKWARD += ['"', '""', "'", ",", ";", "|", "\t", "\n", "\r\n", " ", "  ", "\u00a0", "\u2028"]
TEXTS = st.lists(st.lists(st.sampled_from(AWKWARD), min_size=1, max_size=5).map("".join), min_size=1, max_size=4)
ORDINARY = ["The parcel came a week late", "The lid was cracked", "I was charged twice"]
NAMES = ["late", "broken", "billing"]
# What a file cannot settle by itself. Any other refusal is a fault.
REFUSALS = "quotes enclose tabs and line breaks|there is a number but no text"


def cells(record):
    """As pandas writes a list into a text file."""
    return [repr(value) if isinstance(value, list | tuple | dict) else value for value in record.values()]


def delimited(encoding="utf-8", pack=False, **dialect):
    def write(records, path):
        with (gzip.open if pack else open)(path, "wt", encoding=encoding, newline="") as file:
            csv.writer(file, **dialect).writerows([records[0], *map(cells, records)])

    return write


def workbook(records, path):
    book = openpyxl.Workbook()
    for row in (records[0], *map(cells, records)):
        book.active.append([value.replace("\r", "_x000D_") if isinstance(value, str) else value for value in row])
    for cell in (cell for row in book.active for cell in row if cell.data_type == "f"):
        cell.data_type = "s"
    book.save(path)


def json_lines(records, path):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))


def frame(orient):
    return lambda records, path: pd.DataFrame(records, dtype=object).to_json(path, orient=orient)


def parquet(records, path):
    try:
        table = pyarrow.Table.from_pylist(records)
    except pyarrow.ArrowException:  # A list that mixes types, such as [0, 4, "PER"], has no Parquet type.
        table = pyarrow.Table.from_pylist([dict(zip(record, cells(record), strict=True)) for record in records])
    pyarrow.parquet.write_table(table, path)


FORMATS = {
    "a.csv": delimited(),
    "excel.csv": delimited("utf-8-sig", delimiter=";"),
    "quoted.csv": delimited(quoting=csv.QUOTE_ALL, delimiter="|"),
    "a.csv.gz": delimited(pack=True),
    "a.tsv": delimited(delimiter="\t"),
    "unicode.txt": delimited("utf-16", delimiter="\t"),
    "a.xlsx": workbook,
    "a.parquet": parquet,
    "a.jsonl": json_lines,
    "lines.json": json_lines,
    "lines.txt": json_lines,
    "nested.jsonl": lambda records, path: json_lines([{"row": record} for record in records], path),
    "list.json": lambda records, path: path.write_text(json.dumps(records, indent=1)),
    "wrapped.json": lambda records, path: path.write_text(json.dumps({"version": 2, "rows": records})),
    "lists.json": lambda records, path: path.write_text(
        json.dumps({name: [record[name] for record in records] for name in records[0]})
    ),
    **{f"{orient}.json": frame(orient) for orient in ("columns", "index", "split", "table")},
}


def one(row):
    return NAMES[row % 3]


def several(row):
    return [[NAMES[0]], [NAMES[1]], [NAMES[2]], [NAMES[0], NAMES[1]], [NAMES[1], NAMES[2]]][row % 5]


def hot(row):
    return [int(name in several(row)) for name in NAMES]


def in_text(text):
    """A text with an entity, or an answer, after its awkward part."""
    return f"{text} Ada Lee", len(text) + 1, len(text) + 8


def spans(write):
    def layout(text, row):
        whole, start, end = in_text(text)
        return {"text": whole, **write(start, end)}, whole, [(start, end, "PER")]

    return layout


def question(write):
    def layout(text, row):
        whole, start, end = in_text(text)
        return {"question": text, "context": whole, **write(start)}, (text, whole), (start, end)

    return layout


def labels(write, expected=several):
    return lambda text, row: ({"text": text, **write(row)}, (text,), expected(row))


# Each gives a record, and the texts and label that are expected of it.
LAYOUTS = {
    ("classify", "texts"): labels(lambda row: {"label": one(row)}, one),
    ("classify", "one in a list"): labels(lambda row: {"label": [one(row)]}, one),
    ("classify", "cats"): labels(lambda row: {"cats": {name: float(name == one(row)) for name in NAMES}}, one),
    ("classify", "prodigy"): labels(lambda row: {"label": one(row), "answer": "accept"}, one),
    ("classify", "pairs"): lambda text, row: (
        {"id": row, "question": text, "passage": f"It says {text} twice", "label": row % 2},
        (text, f"It says {text} twice"),
        str(row % 2),
    ),
    ("regress", "scores"): labels(lambda row: {"score": row / 4}, lambda row: row / 4),
    ("embed", "pairs"): lambda text, row: (
        {"sentence1": text, "sentence2": text * 2, "score": row / 4},
        (text, text * 2),
        row / 4,
    ),
    ("multi_label", "lists"): labels(lambda row: {"labels": several(row)}),
    ("multi_label", "semicolons"): labels(lambda row: {"labels": ";".join(several(row))}),
    ("multi_label", "hashes"): labels(lambda row: {"label": "#".join(several(row))}),
    ("multi_label", "choices"): labels(lambda row: {"topic": {"choices": several(row)}}),
    ("multi_label", "cats"): labels(lambda row: {"cats": dict(zip(NAMES, hot(row), strict=True))}),
    ("multi_label", "columns"): labels(lambda row: dict(zip(NAMES, hot(row), strict=True))),
    ("multi_label", "multi-hot"): labels(
        lambda row: {"labels": tuple(hot(row))}, lambda row: [str(NAMES.index(name)) for name in several(row)]
    ),
    ("tag", "words"): lambda text, row: (
        {"tokens": [text, "Ada"], "ner_tags": ["O", "S-PER"]},
        [text, "Ada"],
        ["O", "B-PER"],
    ),
    ("tag", "doccano"): spans(lambda start, end: {"label": [[start, end, "PER"]]}),
    ("tag", "doccano's relations"): spans(
        lambda start, end: {"entities": [{"label": "PER", "start_offset": start, "end_offset": end}]}
    ),
    ("tag", "label studio"): spans(
        lambda start, end: {"ner": [{"start": start, "end": end, "text": "Ada Lee", "labels": ["PER"]}]}
    ),
    ("tag", "prodigy"): spans(
        lambda start, end: {
            "tokens": [{"text": "Ada", "start": start, "end": start + 3}],
            "spans": [{"start": start, "end": end, "label": "PER"}],
            "answer": "accept",
        }
    ),
    ("tag", "predicted"): spans(
        lambda start, end: {"type": ["PER"], "entity": ["Ada Lee"], "start": [start], "end": [end], "score": [0.5]}
    ),
    ("qa", "squad's lists"): question(lambda start: {"answers": {"text": ["Ada Lee"], "answer_start": [start]}}),
    ("qa", "columns"): question(lambda start: {"answer": "Ada Lee", "answer_start": start}),
    ("choice", "lists"): lambda text, row: (
        {"context": text, "choices": [text, "b"], "label": row % 2},
        (text, [text, "b"]),
        str(row % 2),
    ),
    ("choice", "columns"): lambda text, row: (
        {"context": text, "ending0": text, "ending1": "b", "label": row % 2},
        (text, [text, "b"]),
        str(row % 2),
    ),
}


def assert_reads_back(path, task, expected, settles_task=True):
    task = TASKS[task].schema.layout
    try:
        file = DataFile(Source(path))
        examples = list(file.read(task))
    except bert_tf.InputError as error:
        assert re.search(REFUSALS, str(error))
        return
    if task == "qa":
        examples = [row._replace(label=find_gold(row.texts[1], row.label)[1:]) for row in examples]
    assert [(row.texts, row.label) for row in examples] == expected
    assert [row.texts for row in read_examples(task, Source(path), False)] == [texts for texts, _ in expected]
    assert not settles_task or file.task() == task


@pytest.mark.parametrize(("task", "layout"), LAYOUTS)
@settings(max_examples=3)
@given(texts=TEXTS)
@example(texts=['  She said "no",\r\n\r\nand left ', "NA", "007"])
def test_every_layout_comes_back_from_every_format(tmp_path_factory, task, layout, texts):
    rows = [LAYOUTS[task, layout](text, row) for row, text in enumerate([*texts, *ORDINARY, *ORDINARY])]
    folder = tmp_path_factory.mktemp("formats")
    for name, write in FORMATS.items():
        write([record for record, *_ in rows], folder / name)
        settles_task = task != "embed" and (task, layout) != ("multi_label", "columns")
        assert_reads_back(folder / name, task, [row[1:] for row in rows], settles_task)


@given(texts=TEXTS)
@settings(max_examples=25)
def test_the_layouts_that_have_one_format_come_back(tmp_path_factory, texts):
    folder, texts = tmp_path_factory.mktemp("layouts"), [*texts, *ORDINARY]
    placed = list(map(in_text, texts))
    entities = [(text, [(start, end, "PER")]) for text, start, end in placed]
    classes = [((text,), one(row)) for row, text in enumerate(texts)]

    json_lines([[text, {"entities": found}] for text, found in entities], folder / "spacy.jsonl")
    assert_reads_back(folder / "spacy.jsonl", "tag", entities)

    def studio(name, rows):
        tasks = [{"id": 1, "data": {"text": text}, "annotations": [{"result": [result]}]} for text, result in rows]
        (folder / name).write_text(json.dumps(tasks))
        return folder / name

    marks = [(text, {"start": start, "end": end, "labels": ["PER"]}) for text, start, end in placed]
    rows = [(text, {"from_name": "ner", "type": "labels", "value": value}) for text, value in marks]
    assert_reads_back(studio("spans.json", rows), "tag", entities)
    rows = [(text, {"from_name": "a", "type": "choices", "value": {"choices": [name]}}) for (text,), name in classes]
    assert_reads_back(studio("choices.json", rows), "classify", classes)

    paragraphs = [
        {"context": text, "qas": [{"question": text, "answers": [{"text": "Ada Lee", "answer_start": start}]}]}
        for text, start, _ in placed
    ]
    (folder / "squad.json").write_text(json.dumps({"version": "1.1", "data": [{"paragraphs": paragraphs}]}))
    assert_reads_back(folder / "squad.json", "qa", [((text, text), (start, end)) for text, start, end in placed])

    for row, ((text,), name) in enumerate(classes):
        (folder / "classes" / name).mkdir(parents=True, exist_ok=True)
        (folder / "classes" / name / f"{row}.txt").write_bytes(text.encode())
    assert_reads_back(folder / "classes", "classify", sorted(classes, key=lambda row: row[1]))

    # These have a row on each line, so their texts have no line breaks; and CoNLL's words have no spaces.
    lines = ["".join(text.splitlines()).strip() or "-" for text in texts]
    (folder / "fast.txt").write_text("".join(f"__label__{one(row)} {text}\n" for row, text in enumerate(lines)))
    assert_reads_back(folder / "fast.txt", "classify", [((text,), one(row)) for row, text in enumerate(lines)])
    sentences = [(["Ada", *text.split()], ["B-PER"] + ["O"] * len(text.split())) for text in texts]
    (folder / "a.conll").write_text("\n".join("".join(map("{} {}\n".format, *row)) for row in sentences))
    assert_reads_back(folder / "a.conll", "tag", sentences)
    words = [
        {"sentence_id": row, "word": word, "tag": tag}
        for row, sentence in enumerate(sentences)
        for word, tag in zip(*sentence, strict=True)
    ]
    for name in ("a.csv", "a.tsv", "a.xlsx", "a.jsonl"):
        FORMATS[name](words, folder / name)
        assert_reads_back(folder / name, "tag", sentences)


@given(texts=TEXTS)
@settings(max_examples=25)
def test_texts_alone_come_back_one_for_each_row(tmp_path_factory, texts):
    folder, texts = tmp_path_factory.mktemp("texts"), [*ORDINARY, *texts, "", *ORDINARY]
    for name in FORMATS.keys() - {"unicode.txt"}:
        FORMATS[name]([{"id": row, "text": text} for row, text in enumerate(texts)], folder / name)
        try:
            found = list(read_examples("fill_mask", Source(folder / name), False))
        except bert_tf.InputError as error:
            assert re.search(REFUSALS, str(error))
            continue
        assert [(int(row.id), row.texts) for row in found] == list(enumerate(texts)), name
    lines = [text.replace("\r", "").replace("\n", "") for text in texts]
    (folder / "lines.txt").write_text("".join(f"{line}\n" for line in lines))
    found = read_examples("tag", Source(folder / "lines.txt"), False)
    assert [(row.line, row.texts) for row in found] == list(enumerate(lines, 1))
