import datetime
import io
import json
import subprocess
from importlib.metadata import version

import huggingface_hub
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bert_tf
from bert_tf.cli.tables import table_format
from bert_tf.readers.sources import Source
from bert_tf.readers.table import Table
from tests.resources import BERT_TF, SAMPLE, TINY

TABLE = {
    "id": ["007", "008", "009"],
    "text": ["Where is my parcel?", "=HYPERLINK(1) I can't sign in", 'Café, "two"\nlines of text'],
    "label": ["@home", "#N/A", "x"],
    "amount": [-5, 2, 3],
}
READERS = {
    ".csv": lambda file: pd.read_csv(file, dtype={"id": str}, keep_default_na=False),
    ".tsv": lambda file: pd.read_csv(file, sep="\t", dtype={"id": str}, keep_default_na=False),
    ".xlsx": lambda file: pd.read_excel(file, dtype={"id": str}, keep_default_na=False),
    ".parquet": pd.read_parquet,
    ".jsonl": lambda file: pd.read_json(file, lines=True, dtype=False),
}


@pytest.fixture(scope="module")
def lite(trained, tmp_path_factory):
    return trained.export(tmp_path_factory.mktemp("lite"), format="tflite")


@pytest.mark.parametrize("suffix", READERS)
def test_a_table_comes_out_with_its_own_columns_and_the_answers(command, trained, lite, suffix):
    pd.DataFrame(TABLE).to_parquet("in.parquet")
    assert command(f"predict --model {lite} --data in.parquet --out out{suffix}") == []
    found, expected = READERS[suffix](f"out{suffix}"), trained.predict(TABLE["text"])
    is_text = suffix in (".csv", ".tsv")
    guarded = {"text": [TABLE["text"][0], "'" + TABLE["text"][1], TABLE["text"][2]], "label": ["'@home", "#N/A", "x"]}
    assert found.iloc[:, :4].to_dict("list") == TABLE | (guarded if is_text else {})
    assert found["predicted_label"].tolist() == expected["label"].tolist()
    chances = found["probabilities"].tolist() if "probabilities" in found else found.filter(like="probability_")
    np.testing.assert_allclose(chances, expected["probabilities"], atol=1e-4)
    if suffix == ".xlsx":
        assert {cell.data_type for row in openpyxl.load_workbook("out.xlsx").active for cell in row} == {"s", "n", "b"}


def test_a_workbooks_dates_spacer_rows_and_unsaved_formulas(command, lite):
    sheet = (book := openpyxl.Workbook()).active
    for row in (["text", "day", "sum"], ["my parcel", datetime.date(2026, 3, 1), "=1+1"], [], ["my password", None, 2]):
        sheet.append(row)
    book.save("in.xlsx")
    command(f"predict --model {lite} --data in.xlsx --out out.csv")
    found = READERS[".csv"]("out.csv")
    assert (found.day.tolist(), [bool(label) for label in found.label]) == (["2026-03-01", "", ""], [True, False, True])
    assert "Formulas with no saved value, as in row 2" in command.stderr


@settings(max_examples=15)
@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=5))
def test_any_text_survives_a_workbook(tmp_path_factory, texts):
    file = tmp_path_factory.mktemp("book") / "out.xlsx"
    table_format(file).write(file, iter([["text"], *([text] for text in [*texts, "_x0041_\r"])]))
    assert [row.cells[0] for row in Table(Source(file), labelled=False).rows()] == [*texts, "_x0041_\r"]


def test_a_parquet_column_takes_the_type_of_all_its_rows(tmp_path):
    first, last = [1, 1, None, [], datetime.date(2020, 1, 2)], [1.5, "one", 2, ["a"], None]
    table_format("out.parquet").write(tmp_path / "out.parquet", iter([list("abcde"), *[first] * 5000, last]))
    found = pd.read_parquet(tmp_path / "out.parquet")
    assert (found.a[5000], found.b[0], found.c[5000], list(found.d[5000]), found.e[0]) == (1.5, "1", 2, ["a"], first[4])


def test_texts_come_from_flags_and_from_stdin(command, trained, lite, monkeypatch):
    expected = trained.predict(["parcel", "password"])["label"].tolist()
    assert [row["label"] for row in command(f"predict --model {lite} --text parcel --text password")] == expected
    for piped in (
        b"parcel\npassword\n",
        b'{"text": "parcel"}\n{"text": "password"}\n',
        b"id,Beschreibung\n1,parcel\n2,password\n",
    ):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
        assert [row["label"] for row in command(f"predict --model {lite}")] == expected
    assert subprocess.check_output([BERT_TF, "--version"], text=True).split() == ["bert-tf", version("bert-tf")]


@pytest.mark.slow
def test_a_run_and_its_export_record_what_made_them(command, sample, lite, tmp_path):
    [scores] = command(f"finetune --model {TINY} --train {SAMPLE} --dev {SAMPLE} --out {tmp_path}/run --max_steps 2")
    record = json.loads((tmp_path / "run/provenance.json").read_text())
    [run] = record["runs"]
    assert (record["base_model"], len(record["base_revision"])) == (TINY, 40)
    assert (run["steps"], run["data"]["rows"], run["scores"]["accuracy"]) == (2, 120, scores["accuracy"])
    assert np.mean([loss for _, loss in run["curves"]["loss"]]) == pytest.approx(scores["train_loss"], rel=1e-3)
    [other] = json.loads((lite / "provenance.json").read_text())["runs"]
    assert other["data"] == run["data"]  # The same rows, in another order.
    assert (tmp_path / "run/curves.png").read_bytes().startswith(b"\x89PNG")
    card = huggingface_hub.ModelCard.load(readme := tmp_path / "run/README.md")
    assert (card.data.base_model, card.data.pipeline_tag) == (TINY, "text-classification")
    assert not any(part in card.text + json.dumps(record) for part in (str(tmp_path), str(SAMPLE.parent), *sample[0]))

    readme.write_text(edited := readme.read_text().replace("Model card", "Our model"))
    (model := bert_tf.load(tmp_path / "run")).save_pretrained(tmp_path / "run")
    assert (readme.read_text(), model.provenance.base_model, len(model.provenance.runs)) == (edited, TINY, 1)
