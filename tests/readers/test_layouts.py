"""What other tools write is read as they meant it, or refused with the flag that settles it."""

import collections
import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

import bert_tf
from bert_tf.readers.entities import find_entities
from bert_tf.readers.layouts import DataFile, holds_table, read_examples, read_texts
from bert_tf.readers.sources import Source
from bert_tf.schema.qa import find_gold
from tests.resources import CASES

TEXTS = ["What a lovely kettle", "It broke on the first day", "Works well and looks great", "A waste of money"]


def read(path, **options):
    file = DataFile(Source(path, **options))
    return (task := file.task()), list(file.read(task))


def labels_of(path, **options):
    task, examples = read(path, **options)
    return task, [example.label for example in examples]


@pytest.fixture
def save(tmp_path):
    def write(content, name="a.csv"):
        if isinstance(content, list):
            content, name = "".join(json.dumps(record) + "\n" for record in content), "a.jsonl"
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def with_labels(*labels):
    return "text\tlabel\n" + "".join(f"{TEXTS[row % 4]}\t{label}\n" for row, label in enumerate(labels))


def test_reading_loads_no_tensorflow():
    code = "import sys, bert_tf.readers.corpus, bert_tf.readers.layouts; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", ["doccano_spans.jsonl", "labelstudio_spans_min.json", "prodigy_tokens.jsonl"])
def test_each_tools_spans_mark_the_entities_of_the_tagged_words(name):
    _, tagged = read(CASES / "hf_named_ner_tags.jsonl")
    expected = [
        [(" ".join(row.texts[first : last + 1]), kind) for kind, first, last in find_entities(row.label)]
        for row in tagged
    ]
    task, found = read(CASES / name)
    assert task == "tag"
    assert [[(row.texts[start:end], kind) for start, end, kind in row.label] for row in found] == expected


def test_overlapping_spans_are_named_by_line(save):
    nested = {"text": "Lisbon University", "label": [[0, 6, "LOC"], [0, 17, "ORG"]]}
    path = save([{"text": "In Oslo", "label": [[3, 7, "LOC"]] * 2}, nested, {"text": "None here"}, nested])
    with pytest.raises(bert_tf.InputError, match=r'line 2: the spans "Lisbon" .* lines 2, 4. .*--keep_longest_span'):
        read(path)
    assert labels_of(path, keep_longest_span=True)[1] == [[(3, 7, "LOC")], [(0, 17, "ORG")], [], [(0, 17, "ORG")]]


def test_a_span_is_checked_against_the_text_that_it_states(save):
    def spans(text, start, end):
        return save([{"text": text, "label": [{"start": start, "end": end, "text": "Oslo", "labels": ["LOC"]}]}])

    assert labels_of(spans("😀😀 Oslo", 5, 9))[1] == [[(3, 7, "LOC")]]  # Counted in UTF-16.
    assert labels_of(spans("In Oslo now", 2, 8))[1] == [[(3, 7, "LOC")]]
    with pytest.raises(bert_tf.InputError, match='line 1: the span "Oslo" is not at 0 to 4'):
        read(spans("In Oslo", 0, 4))
    with pytest.raises(bert_tf.InputError, match="line 1: the span from 3 to 70 marks no word"):
        read(save([{"text": "In Oslo", "label": [[3, 70, "LOC"]]}]))


def test_label_studios_tasks_that_nobody_finished_are_not_taken_to_have_no_entities(save):
    mark = {"from_name": "ner", "type": "labels", "value": {"start": 3, "end": 7, "labels": ["LOC"]}}
    annotations = [[{"result": [mark]}], [{"result": []}], [{"result": [], "was_cancelled": True}], []]
    path = save(json.dumps([{"data": {"text": "In Oslo"}, "annotations": each} for each in annotations]), "a.json")
    with pytest.raises(bert_tf.InputError, match="record 4: the label is missing"):
        read(path)
    assert labels_of(path, skip_unlabelled=True) == ("tag", [[(3, 7, "LOC")], []])


@pytest.mark.parametrize(
    "name", ["doccano_hash.csv", "labelstudio_choices.csv", "spacy_cats.jsonl", "fasttext.txt", "multi_hot_tuple.csv"]
)
def test_each_way_to_write_several_labels_gives_the_same_ones(name):
    names = ["late", "broken", "billing"]
    task, found = labels_of(CASES / name, labels=names * name.startswith("multi_hot"))
    rows = [
        json.loads(line[line.index("[") : line.index("]") + 1])
        for line in (CASES / "multi_hot.csv").read_text().splitlines()[1:]
    ]
    assert task == "multi_label"
    assert [[int(name in map(str.lower, labels)) for name in names] for labels in found] == rows


@pytest.mark.parametrize(
    ("cells", "task", "last"),
    [
        (["a", "b", "c", "a;b", "c;b"], "multi_label", ["c", "b"]),
        (["a"] * 1500 + ["b", "a|b"], "multi_label", ["a", "b"]),
        (["a", "b", "a b"], "multi_label", ["a", "b"]),
        (["Home, garden", "Toys", "Toys;Home, garden"], "multi_label", ["Toys", "Home, garden"]),
        (["{a}", "{b}", "{a,b}"], "multi_label", ["a", "b"]),
        (["[1 0 0]", "[0 1 1]"], "multi_label", ["1", "2"]),
        (["[0]", "[1]", "[0, 1]"], "multi_label", ["0", "1"]),
        (["['a']", "['b']"], "classify", "b"),
        (["C", "F#", "C#"], "classify", "C#"),
        (["food#price", "food#taste", "staff#price"], "classify", "staff#price"),
        (["Toys", "Arts, crafts"], "classify", "Arts, crafts"),
        (["good", "bad", "very good", "very bad"], "classify", "very bad"),
        (["1", "2", "5", "1,5", "2,5"], "classify", "2,5"),
        (["1", "0", "-1"], "classify", "-1"),
        (["-1"] * 1500 + ["1", "-1"], "classify", "-1"),
        (["-2", "2", "0", "1", "-1"], "classify", "-1"),
        (["+", "-"], "classify", "-"),
        (["hate", "None"], "classify", "None"),
    ],
)
def test_a_label_column_is_read_by_all_of_its_values(save, cells, task, last):
    found, labels = labels_of(save(with_labels(*cells), "a.tsv"))
    assert (found, labels[-1]) == (task, last)


def test_joined_labels_are_several():
    task, labels = labels_of(CASES / "joined_labels.csv")
    assert (task, collections.Counter(name for row in labels for name in row)) == (
        "multi_label",
        {"late": 3, "broken": 3, "billing": 3},
    )


@pytest.mark.parametrize(
    ("name", "lines"), [("snli_minus_one.jsonl", "4, 8"), ("snli_dash.jsonl", "4, 8"), ("r_write_csv_na.csv", "8, 9")]
)
def test_rows_without_a_label_are_named_and_left_out_only_on_request(name, lines):
    with pytest.raises(bert_tf.InputError, match=f"lines {lines}. Give --skip_unlabelled"):
        read(CASES / name)
    _, labels = labels_of(CASES / name, skip_unlabelled=True)
    assert len(labels) == 6
    assert not {"-1", "-", "NA"} & set(labels)


def test_a_class_may_be_called_na(save):
    assert labels_of(save(with_labels("EU", "NA")), labels=["EU", "NA"]) == ("classify", ["EU", "NA"])


def test_only_what_prodigys_annotator_accepted_is_true(save, caplog):
    assert [row.line for row in read(CASES / "prodigy_reject.jsonl")[1]] == [2, 3, 5, 6]
    assert "2 rows left out as rejected" in caplog.text
    assert "1 row left out as ignored" in caplog.text
    assert len(list(read_examples("classify", Source(CASES / "prodigy_reject.jsonl"), False))) == 7
    binary = [
        {"text": text, "label": "RUDE", "answer": said} for text, said in zip(TEXTS, ["accept", "reject"], strict=False)
    ]
    assert labels_of(save(binary)) == ("classify", ["RUDE", "not RUDE"])
    options = [{"id": "a", "text": "A"}, {"id": "b", "text": "B"}]
    chosen = [{"text": TEXTS[0], "options": options, "accept": [name], "answer": "accept"} for name in "ab"]
    assert labels_of(save(chosen)) == ("classify", ["a", "b"])


def test_a_parquet_files_metadata_names_its_integers(tmp_path):
    assert labels_of(CASES / "hf_int_ner_tags.parquet") == labels_of(CASES / "hf_named_ner_tags.jsonl")
    features = {"label": {"names": ["pos", "neg", "mixed"], "_type": "ClassLabel"}}
    table = pyarrow.table(
        {"text": TEXTS, "label": [0, 1, -1, 0]}, metadata={"huggingface": json.dumps({"info": {"features": features}})}
    )
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    assert labels_of(path, skip_unlabelled=True)[1] == ["pos", "neg", "pos"]
    assert labels_of(path, skip_unlabelled=True, labels=["mixed", "neg", "pos"])[1] == ["pos", "neg", "pos"]
    assert labels_of(path, skip_unlabelled=True, labels=["0", "1", "2"])[1] == ["0", "1", "0"]
    assert read_examples("classify", Source(path)).labels == ["pos", "neg", "mixed"]


@pytest.mark.parametrize("name", ["boolq_pair.jsonl", "question_answer_pair.tsv"])
def test_a_question_and_its_passage_are_a_pair(name):
    task, examples = read(CASES / name)
    assert (task, examples[1].texts) == (
        "classify",
        ("is the museum open on mondays", "The museum is shut on Mondays."),
    )


@pytest.mark.parametrize("header", ["question,passage,answer", "claim,evidence,label", "s_1,s_2,y", "title,body,topic"])
def test_two_texts_with_names_that_belong_together_are_a_pair(save, header):
    task, examples = read(save(f"{header}\n" + f"{TEXTS[0]},{TEXTS[1]},yes\n{TEXTS[2]},{TEXTS[3]},no\n" * 2))
    assert (task, examples[1][1:3]) == ("classify", (tuple(TEXTS[2:]), "no"))


def test_any_other_running_text_needs_a_flag(save, caplog):
    path = save(f"text,notes,label\n{TEXTS[0]},{TEXTS[1]},a\n{TEXTS[2]},{TEXTS[3]},b\n")
    with pytest.raises(bert_tf.InputError, match=r"--text_column text; .* --text_pair_column notes"):
        read(path)
    assert read(path, text_column="text")[1][0].texts == (TEXTS[0],)
    assert read(path, pairs=True)[1][0].texts == tuple(TEXTS[:2])
    assert read(path, pairs=False)[1][0].texts == (TEXTS[0],)
    assert 'the text in "notes" is ignored' in caplog.text


def entity_count(path, **options):
    task, labels = labels_of(path, **options)
    return task, sum(len(find_entities(tags)) for tags in labels)


def test_of_two_levels_of_entities_one_must_be_named():
    with pytest.raises(bert_tf.InputError, match="--label_column one of: 3 "):
        read(CASES / "germeval_two_levels.tsv")
    assert entity_count(CASES / "germeval_two_levels.tsv", label_column="3") == ("tag", 9)


def test_numbered_sentences_with_plain_tags_are_for_a_tagger():
    task, examples = read(CASES / "sentence_number_plain_tags.csv")
    assert (task, len(examples), examples[0].label[:3]) == ("tag", 5, ["PERSON", "PERSON", "OTHER"])


def test_bmes_is_a_scheme_and_an_unknown_one_is_refused(save):
    assert entity_count(CASES / "chars.bmes") == ("tag", 6)
    assert entity_count(save("今 B\n天 E\n很 S\n不 B\n一 M\n般 E\n\n" * 3, "a.bmes")) == ("tag", 9)
    for tag in ("X-PER", "PER_B", "BB-PER"):
        with pytest.raises(bert_tf.InputError, match=f'the tag "{tag}" has no prefix that is known'):
            read(save(f"Ada B-PER\nLee {tag}\nleft O\n\n" * 3, "a.txt"))


def test_rs_row_names_are_not_texts(save):
    expected = list(zip(zip(TEXTS[:3]), ["positive", "negative", "positive"], strict=True))
    assert [row[1:3] for row in read(CASES / "r_write_table.tsv")[1][:3]] == expected
    assert next(iter(read_examples("classify", Source(CASES / "r_write_table.tsv"), False))).texts == (TEXTS[0],)
    spaced = '"text" "label"\n"1" "A \\"fine\\" film" "a"\n"2" "A dull one" "b"\n'
    assert [row[1:3] for row in read(save(spaced, "a.txt"))[1]] == [(('A "fine" film',), "a"), (("A dull one",), "b")]
    with pytest.raises(bert_tf.InputError, match='"text" holds numbers, not texts'):
        read(save("text,label\n1,a\n2,b\n"))


def test_an_answer_is_where_the_file_says_among_windows_line_ends():
    _, [example] = read(CASES / "crlf_qa.csv")
    assert find_gold(example.texts[1], example.label).start == 60 == example.texts[1].index("nine")


def test_a_lone_column_with_an_unusual_name_needs_a_flag():
    with pytest.raises(bert_tf.InputError, match=r"--header .* --noheader"):
        read_examples("classify", Source(CASES / "one_column_header.csv"), False)


def test_a_very_long_cell_is_read(save):
    task, examples = read(save(f'text,label\n"{"word " * 28_000}",a\nA short one,b\n'))
    assert (task, len(examples[0].texts[0])) == ("classify", 140_000)


def test_a_stray_byte_is_named_by_line(save):
    with pytest.raises(bert_tf.InputError, match="line 3 has bytes that are not utf-8"):
        read(save("text,label\nUn café crème,a\n".encode() + b"Bad \xff byte,b\n"))


def test_a_corpus_takes_the_words_of_conll_and_the_texts_of_json_under_any_name(save):
    tagged, listed = (
        save("Ada B-PER\nleft O\n\n" * 3, "eng.testa"),
        save(json.dumps([{"text": TEXTS[0]}], indent=1), "a.txt"),
    )
    assert [next(iter(read_texts(Source(path)))).texts for path in (tagged, listed)] == [("Ada left",), (TEXTS[0],)]
    assert holds_table(Source(tagged))
    assert holds_table(Source(listed))
    assert not holds_table(Source(save("Red roses\nblue sky\n\n\tRed roses\nold oaks\n\n" * 5, "verse.txt")))


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_list_is_read_under_the_suffix_of_json_lines(save, indent):
    records = [{"text": text, "label": label} for text, label in zip(TEXTS, "abab", strict=True)]
    assert labels_of(save(json.dumps(records, indent=indent), "a.jsonl")) == ("classify", list("abab"))


@pytest.mark.parametrize("rows", [1, 4])
def test_a_broken_span_never_becomes_a_label(save, rows):
    spans = [[{"start": 0 if row else None, "end": 4, "label": "X"}] for row in range(rows)]
    with pytest.raises(bert_tf.InputError, match="line 1"):
        read(save([{"text": text, "label": each} for text, each in zip(TEXTS, spans, strict=False)]))


@pytest.mark.parametrize("text", ["", "Total:"])
def test_a_total_below_the_table_is_no_class(save, text):
    with pytest.raises(bert_tf.InputError, match="line 6: the last row looks like a total"):
        read(save(with_labels(0, 1, 1, 1) + f"{text}\t3\n"))
    assert labels_of(save(with_labels(0, 1, 1, 1) + f"{text}\t1\n")) == ("classify", list("01111"))


def test_a_row_not_yet_annotated_does_not_make_a_file_multi_label(save):
    path = save([{"text": text, "label": label} for text, label in zip(TEXTS, [["a"], ["b"], [], ["a"]], strict=True)])
    with pytest.raises(bert_tf.InputError, match=r"line 3: the label is missing.*--skip_unlabelled.*multi_label"):
        read(path)
    assert labels_of(path, skip_unlabelled=True) == ("classify", list("aba"))
    path = save([{"text": text, "label": label} for text, label in zip(TEXTS, [["a"], [], [], ["a"]], strict=True)])
    assert labels_of(path) == ("multi_label", [["a"], [], [], ["a"]])


@pytest.mark.parametrize("cells", [("a#b", "a", "", "b"), ("[[0, 2, 'X']]", "[]", "", "[[0, 1, 'Y']]")])
def test_an_empty_cell_in_place_of_a_list_is_counted_or_left_out(save, caplog, cells):
    path = save(with_labels(*cells))
    assert labels_of(path)[1][2] == [] and "1 row with an empty cell" in caplog.text
    assert [example.line for example in read(path, skip_unlabelled=True)[1]] == [2, 3, 5]


@pytest.mark.parametrize("entities", [["What"], ["What", "lovely kettle"]])
def test_an_entity_that_was_corrected_without_its_offsets_is_refused(save, entities):
    row = {"text": TEXTS[0], "entity": ["What", "kettle"], "start": [0, 14], "end": [4, 20], "type": ["X", "Y"]}
    assert labels_of(save([row])) == ("tag", [[(0, 4, "X"), (14, 20, "Y")]])
    with pytest.raises(bert_tf.InputError, match=r'line 2: "entity" has'):
        read(save([row, row | {"entity": entities}]))


def test_names_beside_numbers_decide_for_a_model_with_names(save):
    rows = [{"text": text, "label": at % 2, "label_text": ["good", "bad"][at % 2]} for at, text in enumerate(TEXTS)]
    assert labels_of(save(rows), labels=("bad", "good"))[1] == ["good", "bad"] * 2
    assert labels_of(save(rows))[1] == ["0", "1"] * 2
    reading = DataFile(Source(save(with_labels(0, 1)), labels=("bad", "good"))).read("classify")
    assert "0 = bad, 1 = good" in reading.summary()


def test_a_text_with_two_annotations_is_trained_on_twice_and_answered_once(save, caplog):
    def task(text, *choices):
        results = [{"from_name": "topic", "type": "choices", "value": {"choices": [choice]}} for choice in choices]
        return {"data": {"text": text}, "annotations": [{"result": [result]} for result in results]}

    path = save(json.dumps([task(TEXTS[0], "a", "b"), task(TEXTS[1], "b"), task(TEXTS[2], "a")]), "a.json")
    assert labels_of(path)[1] == list("abba") and "1 row kept as a further annotation" in caplog.text
    assert [example.line for example in DataFile(Source(path), labelled=False).read("classify")] == [1, 2, 3]


def test_ignored_rows_are_left_out_of_a_question_about_one_label(save):
    answers = ["accept", "reject", "ignore", "accept"]
    path = save([{"text": text, "label": "SPAM", "answer": said} for text, said in zip(TEXTS, answers, strict=True)])
    assert labels_of(path) == ("classify", ["SPAM", "not SPAM", "SPAM"])


def test_a_file_with_an_unknown_separator_is_told_the_known_ones(save):
    with pytest.raises(bert_tf.InputError, match="has only one column"):
        read(save("".join(f"{text} .@good\n" for text in TEXTS), "a.txt"))


def test_a_total_below_scores_is_no_example(save):
    rows = "text,score\n" + "".join(f"{text},{at}.5\n" for at, text in enumerate(TEXTS))
    with pytest.raises(bert_tf.InputError, match="line 6: the last row looks like a total"):
        read(save(rows + "Total,8\n"))
    assert labels_of(save(rows)) == ("regress", [0.5, 1.5, 2.5, 3.5])


def test_queries_and_positives_are_for_retrieval_unless_a_column_is_the_label(save):
    rows = [{"Anchor": f"Question {at}?", "Positive": text, "negative": None} for at, text in enumerate(TEXTS)]
    task, examples = read(save(rows))
    assert (task, examples[1].texts) == ("embed", {"query": "Question 1?", "positive": TEXTS[1], "negative": ""})
    flagged = [{"query": text, "positive": at % 2} for at, text in enumerate(TEXTS)]
    assert labels_of(save(flagged)) == ("classify", list("0101"))
    assert DataFile(Source(save([row | {"label": at % 2} for at, row in enumerate(rows)]))).task() == "classify"
