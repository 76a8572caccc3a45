"""Each task's file, in each format and as users save it, gives the same rows."""

import json

import openpyxl
import pandas as pd
import pytest

import bert_tf
from bert_tf.readers.corpus import read_paragraphs
from bert_tf.readers.layouts import detect_task, read_examples
from bert_tf.readers.sources import Source
from bert_tf.schema.qa import find_gold
from tests.resources import shared

TEXTS = ["Café, crème; and a “naïve” £5 tip", 'She said "never"\nand left', "It was fine, I suppose", "NA"]
ANSWERS = [{"text": [text[:2]], "answer_start": [0]} for text in TEXTS]
TABLES = {
    "classify": {"text": TEXTS, "label": ["pos", "neg"] * 2},
    "regress": {"sentence1": TEXTS, "sentence2": TEXTS[::-1], "score": [0.5, -2, 3.25, 1e3]},
    "multi_label": {"text": TEXTS, "labels": [["a, b", "c"], [], ["c"], ["d"]]},
    "qa": {"question": TEXTS[::-1], "context": TEXTS, "answers": ANSWERS},
    "choice": {"context": TEXTS, "choices": [["it's", 'a "b"']] * 4, "label": [0, 1, 1, 0]},
    "tag": {"tokens": [text.split() for text in TEXTS], "tags": [["O"] * len(t.split()) for t in TEXTS]},
}


def titled_workbook(table, path):
    with pd.ExcelWriter(path) as writer:
        table.to_excel(writer, index=False, startrow=2)
        writer.book.active["A1"] = "Exported in March"
        writer.book.create_sheet("Read me", 0)["A1"] = "The data is on the next sheet"


def json_lines(table):
    return table.to_json(orient="records", lines=True, force_ascii=False)


WRITERS = {
    "data.csv": lambda table, path: table.to_csv(path),
    "excel.CSV": lambda table, path: table.rename(columns=str.upper).to_csv(
        path, sep=";", decimal=",", encoding="cp1252"
    ),
    "data.tsv": lambda table, path: table.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "data.jsonl": lambda table, path: path.write_text(json_lines(table)),
    "windows.jsonl": lambda table, path: path.write_text(
        json_lines(table.rename(columns=lambda name: f" {name.title()}")) + "\n\n", "utf-16", newline="\r\n"
    ),
    "lines.json": lambda table, path: path.write_text(json_lines(table), "utf-8-sig"),
    "data.json": lambda table, path: table.to_json(path, orient="records", indent=1),
    "data.parquet": lambda table, path: table.to_parquet(path),
    "data.xlsx": lambda table, path: table.to_excel(path),
    "titled.xlsx": titled_workbook,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("task", TABLES)
def test_each_format_gives_the_same_rows_and_settles_the_task(tmp_path, task, name):
    columns = TABLES[task]
    WRITERS[name](pd.DataFrame(columns), tmp_path / name)
    *texts, labels = columns.values()
    texts = texts[0] if task == "tag" else list(zip(*texts, strict=True))
    examples = list(read_examples(task, Source(tmp_path / name)))
    assert [example.texts for example in examples] == [
        example.texts for example in read_examples(task, Source(tmp_path / name), False)
    ]
    assert [example.texts for example in examples] == texts
    assert [example.label for example in examples] == (list(map(str, labels)) if task == "choice" else labels)
    assert detect_task(Source(tmp_path / name)) == task


SENTENCES = [
    (["Ann", "Lee", "Bob", "said", '"', "#"], ["B-PER", "I-PER", "B-PER", "O", "O", "O"]),
    (["Zürich", ","], ["B-LOC", "O"]),
] * 3


def conll(line="{word} {tag}\n", end="\n", tags=None):
    rows = [zip(words, tags[row % 2] if tags else own, strict=True) for row, (words, own) in enumerate(SENTENCES)]
    return "".join("".join(line.format(word=word, tag=tag) for word, tag in row) + end for row in rows)


def word_table():
    rows = [
        (f"Sentence: {row}" * (at == 0), *pair)
        for row, both in enumerate(SENTENCES)
        for at, pair in enumerate(zip(*both, strict=True))
    ]
    return pd.DataFrame(rows, columns=["Sentence #", "Word", "Tag"])


CONLL_FORMS = {
    "bio.txt": conll(),
    "iob1.txt": conll(tags=[["I-PER", "I-PER", "B-PER", "O", "O", "O"], ["I-LOC", "O"]]),
    "bioes.txt": conll(tags=[["B-PER", "E-PER", "S-PER", "O", "O", "O"], ["S-LOC", "O"]]),
    "tabs.tsv": conll("{word}\t{tag}\n", "\t\n"),
    "aligned.txt": conll("{word:10} NN  {tag}  \n", "\n\n"),
    "documents": "-DOCSTART- -X- O\n\n" + conll("{word} NN {tag}\n").rstrip(),
    "comments.conll": conll(end="\n# text = a comment\n"),
    "header.tsv": "Entities found in March\n\nToken\tLabel\n" + conll("{word}\t{tag}\n"),
    "title.txt": "Entities found in March\n\n" + conll(),
    "numbered_and_noted.tsv": conll("7\t{tag}\t{word}\tchecked\n"),
    "quoted.tsv": conll('"{word}"\t"{tag}"\n').replace('"""', '""""'),
    "windows.txt": conll().replace("\n", "\r\n").encode("utf-16"),
    "cp1252.txt": conll().encode("cp1252"),
    "numbered.csv": word_table().to_csv(index=False),
    "treebank.conllu": conll("1\t{word}\t_\t{tag}\t_\t_\t0\t_\t_\t_\n", "1-2\tdon't\t_\t_\t_\t_\t_\t_\t_\t_\n\n"),
}


@pytest.mark.parametrize("name", CONLL_FORMS)
def test_conll_as_users_save_it_gives_the_same_sentences_in_bio(tmp_path, name):
    content = CONLL_FORMS[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert [(row.texts, row.label) for row in read_examples("tag", Source(tmp_path / name))] == SENTENCES
    assert [row.texts for row in read_examples("tag", Source(tmp_path / name), False)] == [
        words for words, _ in SENTENCES
    ]
    assert detect_task(Source(tmp_path / name)) == "tag"


@pytest.mark.parametrize(
    "content",
    [
        'text,labels\nOne,"a, b"\nTwo,\nSix,b\n',
        "text;labels\nOne;a|b\nTwo;\nSix;b\n",
        "id,text,a,b\n7,One,1,1\n8,Two,0,0\n9,Six,0,1\n",
    ],
)
def test_several_labels_in_a_cell_or_a_column_for_each(tmp_path, content):
    (tmp_path / "data.csv").write_text(content)
    assert [row.label for row in read_examples("multi_label", Source(tmp_path / "data.csv"))] == [["a", "b"], [], ["b"]]


@pytest.mark.parametrize("row", ["{0},A fine day,{1}", "{0},今天天气很好{0},{1}"])
@pytest.mark.parametrize("header", ["id,review,label\n", ""])
def test_a_table_with_empty_rows_is_not_taken_for_conll(tmp_path, header, row):
    rows = [row.format(number, number % 2) + "\n" * (1 + (number % 5 == 0)) for number in range(40)]
    (tmp_path / "data.csv").write_text(header + "".join(rows))
    assert detect_task(Source(tmp_path / "data.csv")) == "classify"


def test_parts_of_speech_are_taken_for_conll(tmp_path):
    (tmp_path / "data.txt").write_text("The DT\ndog NN\nran VBD\n\n" * 5)
    assert detect_task(Source(tmp_path / "data.txt")) == "tag"


def test_choices_that_count_from_one(tmp_path):
    (tmp_path / "data.csv").write_text("sentence,option1,option2,answer\nIt is,red,blue,2\nIt was,old,new,1\n")
    assert [row.label for row in read_examples("choice", Source(tmp_path / "data.csv"))] == ["1", "0"]


def test_a_large_files_encoding_shows_only_near_its_end(tmp_path):
    (tmp_path / "data.csv").write_bytes(
        ("text,label\n" + "Plain enough,a\n" * 80_000 + "A £5 café tip,b\n").encode("cp1252")
    )
    *_, last = read_examples("classify", Source(tmp_path / "data.csv"))
    assert last == (80_002, ("A £5 café tip",), "b", None, None)


@pytest.mark.parametrize(
    ("task", "name", "content", "message"),
    [
        ("classify", "a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"\n', "a.jsonl line 2 is not a whole JSON"),
        ("classify", "a.jsonl", '{"text": "a", "label": 1}\n\n{"text": "b"}\n', "line 3: the label is missing"),
        ("classify", "a.jsonl", '["a", 1]\n', "line 1: expected an object"),
        ("classify", "a.parquet", "text,label\n", "not a whole Parquet file"),
        ("classify", "a.xlsx", "text,label\n", "not a whole xlsx workbook"),
        ("classify", "a.xls", "text,label\n", "save the table as CSV"),
        ("regress", "a.csv", "text;score\nA b;1,5\nC d;1,250\n", 'line 3: the comma in "1,250" may mark'),
        ("regress", "a.csv", "text,score\nA b,1\nC d,high\n", 'line 3: "high" is not a plain number'),
        ("regress", "a.csv", "text,score\nA b,1\nC d,2\n,3\n", "line 4: there is a number but no text"),
        ("qa", "a.json", json.dumps({"data": [{"paragraphs": [{"qas": [{}]}]}]}), "SQuAD's layout"),
        ("choice", "a.jsonl", '{"context": "a", "choices": "b", "label": 0}', "line 1: the choices must be a list"),
        ("tag", "a.conll", conll() + "#hashtag\n", "line 31: expected 2 columns"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place(tmp_path, task, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(bert_tf.InputError, match=message):
        list(read_examples(task, Source(tmp_path / name)))


def test_of_several_sheets_one_must_be_named(tmp_path):
    book = openpyxl.Workbook()
    for name in ("March", "April"):
        sheet = book.create_sheet(name)
        sheet.append(["text", "label"])
        sheet.append([f"From {name}", 1])
    book.save(tmp_path / "a.xlsx")
    assert [row.texts for row in read_examples("classify", Source(tmp_path / "a.xlsx", sheet="april"))] == [
        ("From April",)
    ]
    with pytest.raises(bert_tf.InputError, match="--sheet one of: March, April"):
        read_examples("classify", Source(tmp_path / "a.xlsx"))


GLUE_ROWS = {
    "CoLA": (8_551, 1_043, 1_063),
    "SST-2": (67_349, 872, 1_821),
    "MRPC": (3_668, 408, 1_725),
    "STS-B": (5_749, 1_500, 1_379),
    "RTE": (2_490, 277, 3_000),
    "WNLI": (635, 71, 146),
    "QNLI": (9_999, 5_463),
    "QQP-part": (20_496, 3_000),
    "MNLI-sample": (480, 1, 1),
    "MNLI-relaid": (9_999, 1_000, 1_000),
}


@pytest.mark.parametrize("name", GLUE_ROWS)
def test_glues_files_read_whole_without_flags(name):
    folder, task = shared(f"data/glue/{name}"), "regress" if name == "STS-B" else "classify"
    files = [file for part in ("train", "dev", "test") for file in sorted(folder.glob(f"{part}*.tsv"))]
    read = [list(read_examples(task, Source(file), file.stem != "test")) for file in files]
    assert tuple(map(len, read)) == GLUE_ROWS[name]
    assert {len(row.texts) for rows in read for row in rows} == {1 if name in ("CoLA", "SST-2") else 2}
    assert detect_task(Source(files[0])) == task


@pytest.mark.parametrize(
    ("name", "questions", "unanswerable"),
    [
        ("squad/dev-v1.1.json", 10_570, 0),
        ("squad/train-v1.1-part.json", 11_877, 0),
        ("squad/dev-v2.0-part.json", 6_078, 3_168),
        ("squad/train-v2.0-part.json", 5_147, 348),
        *((f"xquad/xquad.{language}.json", 1_190, 0) for language in ("en", "de", "zh", "ar")),
    ],
)
def test_squads_files_read_whole_with_their_own_offsets(name, questions, unanswerable):
    rows = list(read_examples("qa", Source(shared(f"data/{name}"))))
    golds = [find_gold(row.texts[1], row.label) for row in rows]
    assert (len({row.id for row in rows}), sum(not gold.texts for gold in golds)) == (questions, unanswerable)
    assert all(
        abs(gold.start - row.label[0]["answer_start"]) <= 1 for row, gold in zip(rows, golds, strict=True) if row.label
    )


@pytest.mark.parametrize(
    ("name", "sentences", "words", "documents"),
    [
        ("conll2003/eng.train", 14_041, 203_621, 946),
        ("conll2003/eng.testa", 3_250, 51_362, 216),
        ("conll2003/eng.testb", 3_453, 46_435, 231),
        ("wnut17/wnut17train.conll", 3_394, 62_730, 1),
        ("wnut17/emerging.dev.conll", 1_009, 15_733, 1),
        ("wnut17/emerging.test.annotated", 1_287, 23_394, 1),
    ],
)
def test_conll_files_read_whole(name, sentences, words, documents):
    for document_context, count in ((False, sentences), (True, documents)):
        rows = list(read_examples("tag", Source(shared(f"data/{name}"), document_context=document_context)))
        assert (len(rows), sum(len(row.texts) for row in rows)) == (count, words)
    assert detect_task(Source(shared(f"data/{name}"))) == "tag"


def test_swags_two_layouts_agree():
    official, lines = (
        list(read_examples("choice", Source(shared(f"data/swag/{name}")))) for name in ("val-part.csv", "val-500.jsonl")
    )
    assert (len(official), len(lines)) == (91, 500)
    assert [row[1:3] for row in official] == [row[1:3] for row in lines[:91]]


@pytest.mark.parametrize(
    ("pattern", "articles"),
    [("wikitext-2-raw/*valid*", 60), ("wikitext-2-raw/*test*", 60), ("wikipedia-en/wiki_*", 1_321)],
)
def test_running_text_has_its_articles(pattern, articles):
    files = shared("data").glob(pattern)
    assert sum(len({document for document, _ in read_paragraphs(Source(file))}) for file in files) == articles
