"""Runs the examples of the README and the docs, with BERT-Tiny in place of larger models."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bert_tf
from tests.resources import BERT_TF, MINILM, ROOT, SAMPLE, TEXTS, TINY, UNCASED, Server, copy_source, free_ports

PAGES = {file.stem: file for file in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def examples(page, language, **replacements):
    code = "\n".join(re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL))
    for old, new in {
        UNCASED: TINY,
        **{f"{flag} {MINILM}": f"{flag} {TINY}" for flag in ("--student", "--model")},
        **replacements,
    }.items():
        code = code.replace(old, str(new))
    return code


def pages_with(language):
    return [page for page in PAGES if examples(page, language)]


@pytest.fixture
def reader(page, tmp_path, monkeypatch, trained_folder, exported, corpus_file):
    """The folder of a user who has followed the README, with the files of their own that the examples name."""
    monkeypatch.chdir(tmp_path)
    for name in ("demo", "benchmarks", "serving"):
        Path(name).symlink_to(ROOT / name)
    Path(".venv").symlink_to(sys.prefix)
    if page not in ("README", "recipes"):
        shutil.copytree(trained_folder, "runs/support")
        shutil.copytree(exported, "models/support/1")
    for name in ("my.csv", "dev.csv"):
        shutil.copy(SAMPLE, name)
    for name in ("my_texts", "wiki", "MNLI"):
        Path(name).mkdir()
    for name in ("my_texts", "wiki"):
        shutil.copy(corpus_file, name)
    rows = [f"It rains on day {n}.\tIt is wet.\t{label}" for n, label in enumerate(["entailment", "neutral"] * 2)]
    for name in ("train", "dev_matched", "dev_mismatched", "test_matched"):
        lines = ["sentence1\tsentence2\tgold_label", *rows, "It rains.\tIt is dry.\tcontradiction"]
        Path(f"MNLI/{name}.tsv").write_text("\n".join(lines))


def test_every_example_is_in_a_language_that_is_run():
    fences = {fence for file in PAGES.values() for fence in re.findall(r"^```(.*)", file.read_text(), re.M)[::2]}
    assert fences == {"sh", "python", "text", "kotlin", "swift"}  # Output, and two that the manual marks as not run.


@pytest.mark.slow_except("tasks")
@pytest.mark.parametrize("page", pages_with("sh"))
def test_the_shell_examples_run(page, reader, tmp_path, corpus):
    grpc_port, rest_port, *workers = free_ports(4)
    hosts = {f"host-{name}:2222": f"127.0.0.1:{port}" for name, port in zip("ab", workers, strict=True)}
    places = {"/shared/prepared": corpus.folder, "/shared/": "", "PATH_OF_THIS_CHECKOUT": copy_source(tmp_path / "src")}
    for name in ("gpu", "tpu"):  # These installs are for other machines.
        places |= {f"{name}/bin/bert-tf": "bert-tf", f"{name}/bin/pip": "pip_for_another_machine"}
    places |= {
        "--config base --strategy tpu --tpu local": "",
        "--strategy tpu --tpu local": "",
        "export NEXT_": "NEXT_",
        "export TF_PLUG": "TF_PLUG",
    }
    script = (ROOT / "tests/manual.bash").read_text() + examples(page, "sh", **{"8501": rest_port}, **hosts, **places)
    known = {"BERT_TF": BERT_TF, "ROOT": ROOT, "TINY": TINY, "GRPC_PORT": grpc_port, "REST_PORT": rest_port}
    known |= {"PIP_CONSTRAINT": ROOT / "requirements.txt", "PATH": f"{BERT_TF.parent}:{os.environ['PATH']}"}
    environment = os.environ | {name: str(value) for name, value in known.items()}
    output = subprocess.check_output(["bash", "-c", script], env=environment, text=True, timeout=900)
    printed = {key: value for line in output.splitlines() if line[:1] == "{" for key, value in json.loads(line).items()}

    if page == "README":
        answers = re.findall(r"Over \w+:\n((?:  .*\n){3})", output)  # Over REST and over gRPC.
        assert len(answers) == 2 and answers[0] == answers[1]
    if page == "recipes":
        assert "entity" in printed and printed["perplexity"] > 1 and "predictions" in printed
    elif page in ("README", "serving"):
        assert "predictions" in printed and printed["model_version_status"][0]["state"] == "AVAILABLE"
    elif page in ("pretraining", "training", "accelerators"):
        assert printed["perplexity"] > 1
    elif page == "on-device":
        assert printed["accuracy"] > 0.9 and Path(printed["path"]).is_file() and Path("build/web/index.html").is_file()
    elif page == "export":
        assert printed["version"] == 2 and printed["precision"] == "int8"
    elif page == "tasks":
        assert "dev_mismatched" in printed and len(Path("MNLI-m.tsv").read_text().splitlines()) == 6
    elif page == "small-models":
        code = f"""
import bert_tf, importlib.util, json
assert not importlib.util.find_spec("tensorflow")
print(json.dumps(bert_tf.LiteModel("models/lite").predict({TEXTS!r})["probabilities"].tolist()))
"""
        found = json.loads(subprocess.check_output(["lite/bin/python", "-c", code]))
        np.testing.assert_allclose(found, bert_tf.load(Path("runs/student")).predict(TEXTS)["probabilities"], atol=0.02)


@pytest.mark.slow_except("python", "recipes", "serving")
@pytest.mark.parametrize("page", pages_with("python"))
def test_the_python_examples_run(page, reader, trained, capsys):
    [label], names = trained.predict(["Where is my parcel?"])["label"], {}
    if page == "serving":
        with Server(Path("models/support")) as server:
            exec(examples(page, "python", **{"8500": server.port, "8501": server.rest_port, "support": "m"}), names)
        assert names["answers"]["label"][0] == label and label in capsys.readouterr().out
        return
    exec(examples(page, "python"), names)
    if page in ("README", "python"):
        assert bert_tf.load(Path("models/support")).labels == trained.labels
    elif page == "small-models":
        assert names["answers"]["label"] == names["student"].predict(["Where is my parcel?"])["label"]
    elif page == "recipes":
        assert f"```text\n{capsys.readouterr().out}```" in PAGES[page].read_text()
    elif page == "own-models":
        configs = (
            f"config {{name: '{name}' base_path: 'models/{folder}' model_platform: 'tensorflow'}}"
            for name, folder in (("m", "tickets"), ("deep", "deep"))
        )
        Path("config").write_text(f"model_config_list {{{' '.join(configs)}}}")
        with Server(model_config_file="config") as server:
            [row] = server.predict(instances=[{"text": "Where is my parcel?", "orders": [3]}])[1]["predictions"]
            deep = server.rest("/v1/models/deep:predict", {"inputs": TEXTS})[1]["outputs"]["probabilities"]
        for name, values in names["model"].predict(names["x"], verbose=0).items():
            np.testing.assert_allclose(row[name], values[0], atol=1e-4)
        np.testing.assert_allclose(deep, names["classifier"].predict(TEXTS)["probabilities"], atol=1e-4)
    elif page == "models":
        assert names["model"].tokenizer.vocabulary[-2:] == ("Zyntra", "<order id>")
    elif page == "pretraining":
        assert bert_tf.load(Path("runs/small")).task.name == "fill_mask"
    else:
        assert names["features"].shape == (1, 2, 256)


@pytest.mark.parametrize("file", [*PAGES.values(), ROOT / "WORKSPACE.md", ROOT / "CHANGELOG.md"], ids=lambda f: f.stem)
def test_every_link_leads_to_a_file_and_a_heading(file):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", file.read_text()):
        target = file.parent / path if path else file
        assert target.is_file()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
