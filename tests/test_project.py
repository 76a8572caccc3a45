import doctest
import importlib
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import keras
import pytest

import bert_tf
from tests.resources import ROOT, TINY

FOLDERS = {"bert_tf": "bert_tf", "configs": "bert_tf/configs", "export": "bert_tf/export", "serving": "bert_tf/serving"}


def test_the_wheel_holds_all_the_source_under_one_name(tmp_path):
    source = tmp_path / "source"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {
        f"{home}/{file.relative_to(source / folder)}"
        for folder, home in FOLDERS.items()
        for file in (source / folder).rglob("*.*")
        if file.parent.name != "deploy"
    }
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize(
    "file",
    [str(file.relative_to(ROOT)) for file in sorted((ROOT / "bert_tf").rglob("*.py")) if ">>>" in file.read_text()],
)
def test_docstring_examples_run(file):
    keras.utils.set_random_seed(0)
    module = importlib.import_module(file.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
    failed, attempted = doctest.testmod(module, extraglobs={"bert_tf": bert_tf})
    assert attempted and not failed


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("python", "tasks", "pretraining", "small-models"))]
)
def test_the_python_examples_of_the_manual_run(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    shutil.copytree(ROOT / "demo", tmp_path / "demo")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks).replace("google-bert/bert-base-uncased", TINY), names := {})
    if "model" in names:
        assert bert_tf.load(Path("models/support")).labels == ["account", "billing", "delivery", "returns"]
    elif "student" in names:
        assert names["answers"]["label"] == names["student"].predict(["Where is my parcel?"])["label"]
    elif "pretrainer" in names:
        assert bert_tf.load(Path("runs/small")).task.name == "fill_mask"
    else:
        assert names["features"].shape == (1, 2, 256)


def test_the_demo_gets_the_same_answers_over_rest_and_grpc(tmp_path):
    output = subprocess.check_output([sys.executable, ROOT / "demo/run.py", f"--model={TINY}"], cwd=tmp_path, text=True)
    rest, grpc = re.findall(r"Over \w+:\n((?:  .*\n){3})", output)
    assert rest == grpc
