import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bert_tf
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source
from tests.resources import shared

ROWS = [
    ("Café, crème; and a “naïve” £5 tip", "pos"),
    ('She said "never again"\nand left', "neg"),
    ("It was fine, I suppose", "pos"),
    ("Far too long for what it is", "neg"),
]


def table(rows=ROWS, header=("text", "label"), **format):
    output = io.StringIO()
    csv.writer(output, **{"lineterminator": "\n", **format}).writerows([header, *rows] if header else rows)
    return output.getvalue()


def read(folder, content, name="data.csv", labelled=True, encoding=None, **columns):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    examples = read_examples("classify", Source(folder / name, encoding, **columns), labelled)
    return [(*example.texts, example.label) if labelled else example.texts[0] for example in examples]


SAVED_FORMS = {
    "clean": table(),
    "tabs": table(delimiter="\t"),
    "semicolons": table(delimiter=";"),
    "pipes": table(delimiter="|"),
    "excel hint": "sep=;\n" + table(delimiter=";"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "crlf": table().replace("\n", "\r\n"),
    "cr": table().replace("\n", "\r"),
    "bom": table().encode("utf-8-sig"),
    "utf-16": table(delimiter="\t").encode("utf-16"),
    "cp1252": table().encode("cp1252"),
    "header case": table(header=(" TEXT ", "Label")),
    "other usual names": table(header=("Sentence", "Category")),
    "unfamiliar names": table(header=("Nachricht", "Klasse")),
    "no header": table(header=None),
    "label first": table([row[::-1] for row in ROWS], header=None),
    "title": "Reviews from March\n\n" + table(),
    "title with commas": "Reviews,\nExported 3 March, by the shop\n,\n" + table(),
    "empty rows": "\n" + table().replace("pos\n", "pos\n\n,\n") + " \n",
    "index column": table([(index, *row) for index, row in enumerate(ROWS)], ("", "text", "label")),
    "empty columns": table([(*row, "", "") for row in ROWS], ("text", "label", "", "")),
    "two files joined": table(ROWS[:2]) + table(ROWS[2:]),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_as_users_save_it_gives_the_clean_rows(tmp_path, form):
    line_end = {"crlf": "\r\n", "cr": "\r"}.get(form, "\n")  # A text keeps its own.
    assert read(tmp_path, SAVED_FORMS[form]) == [(text.replace("\n", line_end), label) for text, label in ROWS]


CELLS = st.text(st.sampled_from("ab é,;|\t\"\n'"), min_size=1, max_size=12).map(lambda text: f"w{text}w")


@given(texts=st.lists(CELLS, min_size=1, max_size=8), separator=st.sampled_from(",;|"))
def test_whatever_the_csv_module_writes_reads_back(tmp_path_factory, texts, separator):
    rows = [(text, "pos") for text in texts]
    assert read(tmp_path_factory.mktemp("table"), table(rows, delimiter=separator)) == rows


def test_bare_quotes_in_a_tsv_do_not_merge_rows(tmp_path):
    rows = [('" Opens a quote', "a"), ("between", "b"), ('closes it "', "a")]
    assert read(tmp_path, "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows), "data.tsv") == rows


def test_a_label_that_looks_like_a_header_is_data(tmp_path):
    rows = [("How do I pay", "question"), ("Nice work", "comment"), ("Is it free", "question"), ("Meh", "comment")]
    assert read(tmp_path, table(rows, header=None)) == rows


def test_a_text_or_a_rare_label_that_is_a_column_name_is_data(tmp_path):
    rows = [("Hello there", "chat"), ("text", "chat"), ("Why so", "question"), ("Good day", "chat")]
    assert read(tmp_path, table(rows)) == read(tmp_path, table(rows, header=None)) == rows


def test_each_line_of_a_txt_file_is_a_text(tmp_path):
    lines = ["Well, yes", '"No," she said', "Good, good", "Bad review"]
    assert read(tmp_path, "\n".join(lines), "texts.txt", labelled=False) == lines


def test_one_column_of_texts_keeps_its_unquoted_commas(tmp_path):
    texts = ["Well,yes", "Well,not now", "Good,good"]
    assert read(tmp_path, "\n".join(["text", *texts]), labelled=False) == texts


def test_columns_and_encoding_can_be_named(tmp_path):
    content = table([("1", "标题", "这部电影非常好看，值得推荐"), ("2", "别的", "故事太长了，演员也不好")], header=None)
    found = read(tmp_path, content.encode("gb18030"), encoding="gb18030", label_column="1", text_column="3")
    assert found == [("这部电影非常好看，值得推荐", "1"), ("故事太长了，演员也不好", "2")]
    with pytest.raises(bert_tf.InputError, match="--encoding"):
        read(tmp_path, (content * 5).encode("gb18030"), label_column="1", text_column="3")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("text,label\n", "a header but no rows"),
        (table() + "No label here\n", "line 7: the label is missing"),
        (table() + "A failed formula,#DIV/0!\n", "line 7: the label is missing"),
        ('text\tlabel\n" Opens\ta\nno label\ncloses "\ta\nlast\tb\n', "line 2: quotes enclose tabs and line breaks"),
        ("text,label\n,pos\n,neg\n", "empty in every row"),
        (table() + "Well, no,neg\n", "line 7: 3 cells"),
        (table() + '"Never closed,neg\nNext,pos\n', "line 7: unexpected end of data"),
        ("title,summary,label\nA,B,x\nC,D,x\n", '--text_column a name or number from: 1 "title", 2 "summary"'),
        ("text,mood,stars\nA b,x,1\nC d,x,2\n", "--label_column"),
        ("text,label,Label\nA b,x,1\nC d,x,2\n", "more than one column could be the label"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(bert_tf.InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "rows", "labels", "texts", "columns"),
    [
        ("banking77/train.csv", 10_003, 77, 1, {}),
        ("banking77/test.csv", 3_080, 77, 1, {}),
        ("sms_spam/spam.csv", 5_572, 2, 1, {}),
        ("imdb/imdb_small.csv", 3_000, 2, 1, {}),
        ("ag_news/test.csv", 7_600, 4, 2, {"label_column": "1", "text_column": "2", "text_pair_column": "3"}),
        ("glue/SST-2/train.tsv", 67_349, 2, 1, {}),
        ("glue/CoLA/train.tsv", 8_551, 2, 1, {"label_column": "2", "text_column": "4"}),
        ("glue/MRPC/train.tsv", 3_668, 2, 2, {}),
        ("glue/MRPC/dev.tsv", 408, 2, 2, {}),
        ("glue/RTE/train.tsv", 2_490, 2, 2, {}),
        ("glue/WNLI/train.tsv", 635, 2, 2, {}),
        ("glue/QNLI/dev.tsv", 5_463, 2, 2, {}),
        ("glue/QQP-part/train.tsv", 20_496, 2, 2, {}),
        ("glue/MNLI-sample/train.tsv", 480, 3, 2, {}),
        ("glue/MNLI-relaid/train.tsv", 9_999, 3, 2, {}),
    ],
)
def test_real_files_read_whole(name, rows, labels, texts, columns):
    examples = list(read_examples("classify", Source(shared(f"data/{name}"), **columns)))
    assert len(examples) == rows
    assert len({example.label for example in examples}) == labels
    assert {len(example.texts) for example in examples} == {texts}


def test_the_sms_files_pound_signs_and_spilt_text_survive():
    texts = [example.texts[0] for example in read_examples("classify", Source(shared("data/sms_spam/spam.csv")))]
    assert any("£1.50" in text for text in texts)
    assert any("Get Usher and Britney" in text and "PO Box 5249" in text for text in texts)
