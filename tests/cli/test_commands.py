import json
import subprocess
import sys

import pytest

import bert_tf
from tests.resources import SAMPLE, TINY, bert_tf_command


def results(*arguments):
    done = bert_tf_command(*arguments)
    assert done.returncode == 0, done.stderr
    for noise in ("oneDNN", "cuda", "absl", "Traceback", "WARNING", "Warning"):
        assert noise not in done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.slow
def test_finetune_export_and_evaluate_agree_and_a_seed_repeats(tmp_path):
    (tmp_path / "recipe.toml").write_text("learning_rate = 1e-3\nmax_steps = 99\nbatch_size = 16")
    finetune = ["finetune", "--model", TINY, "--train", SAMPLE, "--dev", SAMPLE, "--config", tmp_path / "recipe.toml"]
    [trained] = results(*finetune, "--max_steps=30", "--out", tmp_path / "run")
    assert (trained["steps"], trained["resumed_from_step"], trained["examples"]) == (30, 0, 120)
    assert trained["accuracy"] > 0.7
    results(*finetune, "--max_steps=30", "--out", tmp_path / "again")
    assert (tmp_path / "run/model.safetensors").read_bytes() == (tmp_path / "again/model.safetensors").read_bytes()

    [export] = results("export", "--model", tmp_path / "run", "--out", tmp_path / "models")
    assert export == {"path": str(tmp_path / "models" / "1"), "version": 1}
    [scored] = results("evaluate", "--model", tmp_path / "models", "--data", SAMPLE)
    names = ("accuracy", "f1", "matthews", "examples", "calibration_error")
    assert scored == pytest.approx({name: trained[name] for name in names}, abs=1e-5)


@pytest.mark.slow
def test_predict_prints_a_line_for_each_row_in_order(trained, trained_folder, sample, tmp_path):
    texts = sample[0] * 3
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    rows, expected = (
        results("predict", "--model", trained_folder, "--data", tmp_path / "texts.txt"),
        trained.predict(texts),
    )
    assert [row["label"] for row in rows] == expected["label"].tolist()
    assert [row["score"] for row in rows] == pytest.approx(expected["score"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file_labels", "model_labels"),
    [("0123", ["account", "billing", "delivery", "returns"]), ("1234", ["1", "2", "3", "4"])],
)
def test_integer_labels_keep_the_models_names_only_if_they_index_them(
    trained_folder, tmp_path, file_labels, model_labels, command
):
    (tmp_path / "train.csv").write_text("text,label\n" + "".join(f"some text,{label}\n" for label in file_labels))
    command(f"finetune --model {trained_folder} --train train.csv --out run --max_steps 1 --nocalibrate")
    assert bert_tf.load(tmp_path / "run").labels == model_labels


@pytest.mark.slow_except("absent.csv", "typo", "this flag", "Did you mean")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train", 'unknown command "train"'),
        ("finetune --modle x", "Did you mean: model"),
        ("evaluate --model x", "--data=None: this flag is required"),
        ("evaluate --model {model} --data {folder}/typo.csv", 'typo.csv line 3: label "biling" is not one of: account'),
        ("predict --model {model} --data {folder}/absent.csv", "absent.csv: no such file"),
        ("export --model {folder}/absent --out {folder}/out", "absent: no such folder"),
        (f"export --model {TINY} --task classify --out {{folder}}/out", 'has no head for the task "classify"'),
        (f"finetune --model {TINY} --train {SAMPLE} --out {{model}}", "already exists"),
        (f"finetune --model {TINY} --train {SAMPLE} --out {{folder}}/out --learning_rate 1e30", "no model was written"),
        ("serve --model_base_path {model}", "holds no numbered versions"),
    ],
)
def test_a_mistake_gives_one_message_and_no_traceback(trained_folder, tmp_path, arguments, message):
    (tmp_path / "typo.csv").write_text("text,label\nHello there,account\nGood day,biling\n")
    done = bert_tf_command(*(part.format(model=trained_folder, folder=tmp_path) for part in arguments.split()))
    assert done.returncode != 0
    assert done.stdout == ""
    assert "Traceback" not in done.stderr
    assert message in done.stderr.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_help_needs_no_tensorflow():
    script = "import sys; from bert_tf.cli.main import main; main(); sys.exit('tensorflow' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, "finetune", "--help"], text=True)
    assert "--learning_rate" in output
    assert "else 5e-05)" in output
