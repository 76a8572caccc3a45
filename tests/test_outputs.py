"""Where models, exports and runs may be written, and what is left when that fails."""

import concurrent.futures
import contextlib
import dataclasses
import json
import resource
import shutil
import signal
import uuid

import keras
import pytest
import safetensors.numpy

import bert_tf
from bert_tf import storage
from bert_tf.cli.main import run_command
from bert_tf.schema import formats
from bert_tf.schema.classify import Classification
from bert_tf.settings import stable_values
from tests.resources import SAMPLE, TEXTS, assert_same


def command(line):
    name, *arguments = line.split()
    run_command(name, arguments)


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@contextlib.contextmanager
def no_room():
    """No file can grow past 100 kB. Python ignores the signal, so a write fails as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture(scope="module")
def written(tiny_tokenizer, tmp_path_factory):
    """A folder of each kind."""
    root = tmp_path_factory.mktemp("kinds")
    keras.utils.set_random_seed(0)
    encoder = bert_tf.BertEncoder(bert_tf.BertConfig(30522, 8, 1, 2, 8, initializer_range=0.3))
    model = bert_tf.TextClassifier(encoder, tiny_tokenizer, Classification(labels=["a", "b"], pairs=False))
    model.save_pretrained(root / "model")
    model.export(root / "versions")
    model.export(root / "lite", format="tflite")
    for name, file in {"foreign": "config.json", "torch": "pytorch_model.bin", "words": "tokenizer.json"}.items():
        (root / name).mkdir()
        (root / name / file).write_text('{"port": 80}')
    return root


@pytest.fixture(scope="module")
def model(written):
    return bert_tf.load(written / "model")


WRITERS = {
    "model": lambda model, path: model.save_pretrained(path),
    "versions": lambda model, path: model.export(path),
    "lite": lambda model, path: model.export(path, format="tflite"),
    "run": lambda _, path: command(f"finetune --model nowhere --train nothing.csv --out {path}"),
}
PLACES = ["model", "versions", "versions/1", "lite", "foreign", "torch", "words", "model/config.json"]
ALLOWED = [("model", "model"), ("versions", "versions"), ("versions", "words")]


@pytest.mark.parametrize(("writer", "place"), [(w, p) for w in WRITERS for p in PLACES if (w, p) not in ALLOWED])
def test_a_folder_of_another_program_or_kind_is_refused_and_untouched(model, written, writer, place):
    before = contents(written)
    with pytest.raises(bert_tf.InputError, match=rf"{place} .*; give"):
        WRITERS[writer](model, written / place)
    assert contents(written) == before


def test_saving_again_keeps_the_users_files_and_none_of_the_old_models(model, written, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/plan.md").write_text("mine")
    model.tokenizer.save_pretrained(tmp_path)
    bert_tf.load(written / "model", "embed").save_pretrained(tmp_path)
    (tmp_path / "model-00001-of-00002.safetensors").touch()
    model.save_pretrained(tmp_path)
    assert storage.files_in(tmp_path) == sorted([*storage.files_in(written / "model"), "notes/plan.md"], key=str)
    assert (tmp_path / "notes/plan.md").read_text() == "mine"


@pytest.mark.parametrize("writer", ["model", "versions", "lite", "keras"])
def test_a_full_disk_gives_one_error_and_leaves_what_was_there(model, written, tmp_path, writer):
    write = WRITERS.get(writer, lambda model, path: model.save(path))
    path = tmp_path / ("old.keras" if writer == "keras" else "new")
    if writer in ("model", "keras"):
        write(model, path)
    before = contents(tmp_path)
    with no_room(), pytest.raises(OSError, match=rf"{path.name}(/1)? could not be written: File too large"):
        write(model, path)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_run_holds_its_folder_and_resumes_after_sigterm_in_its_last_save(written, tmp_path, monkeypatch, capsys):
    (out := tmp_path / "out").mkdir()
    (out / "train.log").write_text("mine")
    line = f"finetune --model {written}/model --train {SAMPLE} --out {out} --max_steps 3 --checkpoint_steps 2"
    line += f" --lora_rank 2 --adapter_out {tmp_path}/adapter"
    save_file, refusals = safetensors.numpy.save_file, []

    def interrupted(tensors, file, **options):
        save_file(tensors, file, **options)
        if file.name == "model.safetensors":
            with concurrent.futures.ThreadPoolExecutor() as pool:
                refusals.append(pool.submit(command, line.replace(str(SAMPLE), "never-read.csv")).exception())
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(safetensors.numpy, "save_file", interrupted)
        command(line)
    assert f"another run is writing to {out}" in str(refusals[0])
    assert (storage.names_in(tmp_path), storage.names_in(out)) == (["out"], ["checkpoints", "train.log"])
    command(line)
    assert json.loads(capsys.readouterr().out)["resumed_from_step"] == 2
    assert_same(bert_tf.load(tmp_path / "adapter").predict(TEXTS), bert_tf.load(out).predict(TEXTS))
    assert (out / "train.log").read_text() == "mine"


@pytest.mark.slow
def test_models_and_exports_go_to_and_come_from_urls(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    root = f"ram://{uuid.uuid4().hex}"
    model.save_pretrained(f"{root}/model")
    command(f"export --model {root}/model --out {root}/served")
    assert json.loads(capsys.readouterr().out) == {"path": f"{root}/served/1", "version": 1}
    assert model.export(f"{root}/lite", format="tflite") == f"{root}/lite"
    for name in ("model", "served", "lite", "lite/model.tflite"):
        assert_same(bert_tf.load(f"{root}/{name}").predict(TEXTS), model.predict(TEXTS))
    assert storage.names_in(tmp_path) == []


@pytest.mark.parametrize(
    "name", ["versions/1/saved_model.pb", "versions/1/variables/variables.index", "lite/model.tflite", "lite/vocab.txt"]
)
def test_an_export_with_a_changed_or_missing_file_is_refused(written, tmp_path, name):
    kind = name.split("/")[0]
    shutil.copytree(written / kind, tmp_path / kind)
    data = bytearray((file := tmp_path / name).read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(bert_tf.InputError, match=f"{file.name} is damaged"):
        bert_tf.load(tmp_path / kind)
    if file.name in ("variables.index", "vocab.txt"):
        file.unlink()
        with pytest.raises(bert_tf.InputError, match=f"lacks .*{file.name}"):
            bert_tf.load(tmp_path / kind)


def test_a_new_version_of_one_format_migrates_its_old_files(written):
    later = dataclasses.replace(
        formats.MODEL_FOLDER, migrations=(*formats.MODEL_FOLDER.migrations, lambda old: old | {"new": 1})
    )
    assert later.read(written / "model") == formats.MODEL_FOLDER.read(written / "model") | {"new": 1}
    with pytest.raises(bert_tf.InputError, match="upgrade bert-tf"):
        formats.MODEL_FOLDER.unstamped(later.stamped({}), "a later release's folder")


def test_a_new_field_counts_in_a_digest_only_once_it_is_set():
    later = dataclasses.make_dataclass("Later", [("first", int, 1), ("added", str, "off")])
    assert stable_values(later(5), ["first"]) == [5]
    assert stable_values(later(5, "on"), ["first"]) == [5, ("added", "on")]
