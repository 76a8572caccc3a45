"""Files as other tools write them, through the commands with their default flags."""

import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from absl import flags

import bert_tf
from bert_tf.schema.fill_mask import MaskFilling
from tests.resources import CASES, NER, SQUAD, TINY

TAGS = ["O", "B-LOC", "I-LOC", "B-ORG", "I-ORG", "B-PER", "I-PER"]
COMPLAINTS = ["billing", "broken", "late"]


@pytest.fixture(scope="module")
def speck(tiny_tokenizer, tmp_path_factory):
    """A pretrained model's folder, with next to nothing to compute."""
    config = bert_tf.BertConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    folder = tmp_path_factory.mktemp("speck") / "model"
    bert_tf.MaskFiller(bert_tf.BertEncoder(config, pooler=False), tiny_tokenizer, MaskFilling()).save_pretrained(folder)
    return folder


def stored(folder="run"):
    return json.loads(Path(folder, "bert_tf.json").read_text())


@pytest.mark.slow_except("labelstudio")
@pytest.mark.parametrize(
    ("name", "options", "settings", "said"),
    [
        ("labelstudio_spans_min.json", "", {"task": "tag", "labels": TAGS}, "5 examples with 3 labels: LOC, ORG, PER"),
        ("prodigy_tokens.jsonl", "", {"task": "tag", "labels": TAGS}, "0 of 9 spans had to be widened"),
        ("multi_hot.csv", "", {"task": "multi_label", "labels": ["0", "1", "2"]}, "10 examples"),
        ("multi_hot_tuple.csv", "--labels late,broken,billing", {"labels": COMPLAINTS[::-1]}, '-> ["late"]'),
        ("fasttext.txt", "", {"task": "multi_label", "labels": COMPLAINTS}, "10 examples"),
        ("folder_per_class", "", {"task": "classify", "labels": ["neg", "pos"]}, "6 examples"),
        ("numpy_int_tags.csv", "--labels O,B-PER,I-PER,B-ORG,I-ORG,B-LOC,I-LOC", {"task": "tag"}, "5 examples"),
        ("snli_minus_one.jsonl", "--skip_unlabelled", {"labels": ["0", "1", "2"]}, "no label: lines 4, 8"),
        ("boolq_pair.jsonl", "", {"pairs": True}, 'Text: "question", second text: "passage", label: "label"'),
    ],
)
def test_finetune_trains_the_model_that_the_file_means(command, speck, name, options, settings, said):
    command(f"finetune --model {speck} --train {CASES / name} --out run --max_steps 1 {options}")
    assert settings.items() <= stored().items()
    assert said in command.stderr


@pytest.mark.slow
def test_a_tagger_learns_spans_and_its_answers_can_be_trained_on(command, tmp_path):
    data = CASES / "doccano_spans.jsonl"
    [trained] = command(
        f"finetune --model {TINY} --train {data} --dev {data} --out run --epochs 40 --learning_rate 1e-3"
    )
    assert (trained["f1"], stored()["labels"]) == (1, TAGS)
    answers = command(f"predict --model run --data {data}")
    for answer, row in zip(answers, map(json.loads, data.read_text().splitlines()), strict=True):
        assert (answer["id"], answer["text"]) == (row["id"], row["text"])
        assert list(map(list, zip(answer["start"], answer["end"], answer["type"], strict=True))) == row["label"]
    (tmp_path / "answers.jsonl").write_text("".join(json.dumps(answer) + "\n" for answer in answers))
    assert command("evaluate --model run --data answers.jsonl --confusion_matrix a.svg")[0]["f1"] == 1
    (tmp_path / "more.txt").write_text("Irene flew to Vienna\n\nPaul left Oslo\n")
    [student] = command(
        "distill --teacher run --student 1 --train answers.jsonl --unlabelled more.txt --dev answers.jsonl"
        " --out small --max_steps 2"
    )
    assert student["teacher"]["f1"] == 1
    assert "Training on 7 examples" in command.stderr


@pytest.mark.slow
def test_a_published_tagger_reads_named_integers_and_offsets_as_the_file_has_them(command):
    [scored] = command(
        f"evaluate --model {NER} --data {CASES}/hf_int_ner_tags.parquet --data {CASES}/hf_named_ner_tags.jsonl"
    )
    assert scored["f1"] == scored["hf_named_ner_tags"]["f1"] == 1
    spaced = command(f"predict --model {NER} --data {CASES}/leading_space_ner.jsonl")
    [broken] = command(f"predict --model {NER} --data {CASES}/crlf_ner.csv")
    assert (spaced[0]["start"], broken["start"]) == ([3, 16], [25, 38])


@pytest.mark.slow
def test_an_answers_offset_counts_windows_line_ends(command):
    [answer] = command(f"predict --model {SQUAD} --data {CASES}/crlf_qa.csv")
    assert answer["start"] == 60


@pytest.mark.parametrize(
    ("name", "options", "lines", "ids"),
    [
        ("blank_lines.txt", "", [1, 2, 3, 4, 5, 6, 7], None),
        ("ids_and_gaps.csv", "", [2, 3, 4, 5, 6], ["A1", "A2", "A3", "", "A5"]),
        ("one_column_header.csv", "--header", [2, 3, 4, 5, 6, 7], None),
        ("one_column_header.csv", "--noheader", [1, 2, 3, 4, 5, 6, 7], None),
        ("pandas_default.json", "", [1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 4, 5]),
    ],
)
def test_predict_answers_each_row_once(command, trained_folder, name, options, lines, ids):
    answers = command(f"predict --model {trained_folder} --data {CASES / name} {options}")
    assert [answer["line"] for answer in answers] == lines
    assert [answer.get("id") for answer in answers] == (ids or [None] * len(lines))
    assert f"Answered {len(lines)} rows" in command.stderr


def test_a_submission_keeps_the_files_own_index(command, small, tmp_path):
    small(bert_tf.TextClassifier, labels=["0", "1"]).save_pretrained("run")
    (tmp_path / "test.tsv").write_text("index\tsentence\n3\tA fine film\n4\tA dull one\n9\tNot bad at all\n")
    command("predict --model run --task sst2 --data test.tsv --submission ram://submissions/SST-2.tsv")
    with bert_tf.storage.reading("ram://submissions/SST-2.tsv") as file:
        assert [line.split()[0] for line in file] == [b"index", b"3", b"4", b"9"]


def test_one_missing_label_is_a_bad_row_for_distill(command, trained_folder):
    with pytest.raises(bert_tf.InputError, match="line 2: the label is missing"):
        command(f"distill --teacher {trained_folder} --student 1 --train {CASES}/first_label_blank.csv --out run")


def test_a_second_model_or_file_is_refused_not_dropped(command):
    with pytest.raises(flags.Error, match=r"--model=B.*given twice"):
        command("finetune --model A --model B --train a.csv --out run")
    with pytest.raises(flags.Error, match=r"--train=b.*given twice"):
        command("finetune --model A --train a --train b --out run")


@pytest.mark.slow
def test_a_label_with_control_characters_stays_text(command, speck, tmp_path):
    odd = "a\x1b[2J\x08\nb"
    rows = [{"text": f"Text number {row}", "label": label} for row, label in enumerate([odd, "plain", "plain"])]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command(f"finetune --model {speck} --train a.jsonl --out run --max_steps 1")
    assert stored()["labels"] == [odd, "plain"]
    said = [line for line in command.stderr.split("\n") if "[2J" in line]
    command("evaluate --model run --data a.jsonl --confusion_matrix a.svg")
    said += [line for line in command.stderr.split("\n") if "[2J" in line]
    assert len(said) > 3
    assert all("a\\x1b[2J\\x08\\nb" in line for line in said)
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")


@pytest.mark.slow
def test_a_class_may_be_named_like_a_split(command, speck, tmp_path):
    shutil.copytree(CASES / "folder_per_class/train/pos", tmp_path / "texts/training")
    shutil.copytree(CASES / "folder_per_class/train/neg", tmp_path / "texts/devices")
    [trained] = command(f"finetune --model {speck} --train texts --dev texts --out run --max_steps 1")
    assert (stored()["labels"], trained["examples"]) == (["devices", "training"], 6)
    assert re.search(r"File 1: .* -> \"devices\"", command.stderr)
