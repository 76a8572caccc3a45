"""The shape of the source: what a new task touches, who imports whom, and what starts without TensorFlow."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bert_tf
from tests.resources import ROOT, SAMPLE, TINY, Server, installed_copy

MAIN = (sys.executable, "-c", "from bert_tf.cli.main import main; main()")
# Prints, as the last line, which of the slow libraries were loaded.
WATCHED = """
import atexit, sys
atexit.register(lambda: print(sorted({"tensorflow", "keras"} & sys.modules.keys())))
from bert_tf.cli.main import main
main()
"""


@pytest.mark.slow
def test_a_task_is_two_files_and_one_row(tmp_path, monkeypatch):
    package = installed_copy(tmp_path / "source") / "bert_tf"
    shutil.copy(ROOT / "tests/toy_task/schema.py", package / "schema/count.py")
    shutil.copy(ROOT / "tests/toy_task/model.py", package / "tasks/count.py")
    table, last = package / "schema/__init__.py", '"bert_tf.tasks.fill_mask:MaskFiller"),'
    with_row = table.read_text().replace(last, f'{last} TaskRow(Counting, "bert_tf.tasks.count:Counter"),')
    table.write_text(with_row.replace("class TaskRow", "from bert_tf.schema.count import Counting\nclass TaskRow"))
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    monkeypatch.chdir(tmp_path)
    texts = ["no cats at all", "a single cat", "a pair of cats", "three whole cats"]
    Path("cats.csv").write_text("text,score\n" + "".join(f"{text},{n}\n" for n, text in enumerate(texts)) * 4)

    def run(line):
        return json.loads(subprocess.check_output([*MAIN, *line.split()]))

    flags = "--task count --most 2 --epochs 80 --learning_rate 1e-3"
    assert run(f"finetune --model {TINY} --train cats.csv --dev cats.csv --out run {flags}")["accuracy"] == 0.75
    run("export --model run --out saved")
    run("export --model run --out lite --format tflite --precision int8 --data cats.csv")
    assert run("evaluate --model lite --data cats.csv")["accuracy"] == 0.75
    for export in ("saved", "lite"):
        with Server(export, program=(*MAIN, "serve")) as server:
            assert server.predict(inputs=texts)[1]["outputs"]["number"] == [0, 1, 2, 2]


def test_a_task_model_has_two_bases_of_ours_and_one_shim():
    ours = [base.__name__ for base in bert_tf.TextClassifier.__mro__[1:] if base.__module__.startswith("bert_tf")]
    assert ours == ["TaskModel", "Trainer", "WholeBatchModel"]


@pytest.mark.parametrize(
    ("file", "planted"),
    [
        (None, None),
        ("tasks/model.py", "import bert_tf.serving.client"),
        ("serving/core.py", "import bert_tf.cli.main"),
        ("export/tflite.py", "import bert_tf.serving.core"),
        ("readers/cells.py", "import tensorflow"),
    ],
)
def test_the_layers_are_kept_and_a_violation_is_found(tmp_path, file, planted):
    installed_copy(tmp_path)
    if file:
        with (tmp_path / "bert_tf" / file).open("a") as source:
            print(planted, file=source)
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache", ROOT / "pyproject.toml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"COLUMNS": "200"})
    assert done.returncode == bool(file), done.stdout
    assert not file or f"-> {planted.split()[1]}" in done.stdout


@pytest.fixture(scope="module")
def lite(trained, tmp_path_factory):
    return trained.export(tmp_path_factory.mktemp("lite"), format="tflite")


def watched(line):
    done = subprocess.run([sys.executable, "-c", WATCHED, *line.split()], capture_output=True, text=True)
    *output, loaded = done.stdout.splitlines()
    assert loaded == "[]"
    return output, done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("finetune --model {model} --train {data} --out {out} --text_column txet", "txet"),
        ("finetune --model {model} --train {data} --out {out} --dev missing.csv", "no such file"),
        ("finetune --model {model} --train {data} --out {out} --epochs 0", "epochs must be positive"),
        ("finetune --model {model} --train {data} --out {model}", "already exists"),
        ("distill --teacher {model} --student 1 --train {data} --out {out} --label_column lable", "lable"),
        ("evaluate --model {model} --data {data} --label_column lable", "lable"),
        ("predict --model {export} --data {data} --text_column txet", "txet"),
        ("export --model {model} --out {out} --precision int8", "give --data"),
        ("pretrain --corpus missing/ --out {out}", "missing"),
        ("prepare --corpus missing/ --out {out}", "missing"),
        ("vocab --corpus missing/ --out {out}", "missing"),
        ("serve --port 1", "--model_base_path"),
        ("serve --prot 1", "prot"),
        ("finetune --help", ""),
    ],
)
def test_a_mistake_is_reported_without_loading_tensorflow(trained_folder, exported, tmp_path, line, message):
    _, errors = watched(line.format(model=trained_folder, export=exported, data=SAMPLE, out=tmp_path / "out"))
    assert message in errors and "Traceback" not in errors


def test_a_tflite_folder_and_a_rest_address_need_no_tensorflow(trained, sample, lite):
    with Server(lite) as server:
        for model in (lite, server.url):
            [scores], _ = watched(f"evaluate --model {model} --data {SAMPLE}")
            assert json.loads(scores)["accuracy"] == trained.score(*sample)["accuracy"]
            assert len(watched(f"predict --model {model} --data {SAMPLE}")[0]) == len(sample[0])
