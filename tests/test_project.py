import doctest
import importlib
import subprocess
import sys
import zipfile

import keras
import pytest

import bert_tf
from tests.resources import FOLDERS, ROOT, copy_source


@pytest.mark.slow
def test_the_wheel_holds_all_the_source_under_one_name(tmp_path):
    source = copy_source(tmp_path / "source")
    expected = {
        f"{home}/{file.relative_to(source / folder)}"
        for folder, home in FOLDERS.items()
        for file in (source / folder).rglob("*.*")
        if file.parent.name != "deploy"
    }
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.slow_except("bert_tf/__init__", "regress", "embed", "loading", "encoder")
@pytest.mark.parametrize(
    "file",
    [str(file.relative_to(ROOT)) for file in sorted((ROOT / "bert_tf").rglob("*.py")) if ">>>" in file.read_text()],
)
def test_docstring_examples_run(file):
    keras.utils.set_random_seed(0)
    module = importlib.import_module(file.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
    failed, attempted = doctest.testmod(module, extraglobs={"bert_tf": bert_tf})
    assert attempted and not failed
