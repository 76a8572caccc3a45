"""What earlier releases wrote, opened with today's code. `write.py` made each archive, and none is ever remade."""

import json
import subprocess
import tarfile
from pathlib import Path

import keras
import numpy as np
import pytest
import safetensors.numpy

import bert_tf
from tests.resources import Server, assert_same
from tests.stored.write import MODELS, RUNS, TEXTS, command


@pytest.fixture(scope="module", params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    with tarfile.open(request.param) as archive:
        archive.extractall(root, filter="data")
    for file in root.rglob("*.json"):
        file.write_text(file.read_text().replace("{ROOT}", str(root)))
    return root


@pytest.fixture(scope="module")
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kind", ["folders", "saved_models", "tflite"])
def test_folders_and_exports_give_the_answers_that_they_gave(stored, expected, kind, name):
    assert_same(bert_tf.load(stored / kind / name).predict(MODELS[name][2]), expected[name])


@pytest.mark.parametrize("name", [*MODELS, "lora"])
def test_keras_files_of_task_models_give_the_answers_that_they_gave(stored, expected, name):
    kind, _, rows = MODELS.get(name, MODELS["classify"])
    model_type = getattr(bert_tf, kind)
    model = keras.models.load_model(stored / f"{name}.keras")
    assert type(model) is model_type
    assert_same(model.predict(rows), expected[name])


def test_an_adapter_merges_into_its_base(stored, expected):
    assert_same(bert_tf.load(stored / "adapter").predict(TEXTS), expected["lora"])


def test_a_users_own_model_around_the_encoder_gives_its_outputs(stored, expected):
    encoder_type = bert_tf.BertEncoder
    model, tokens = (
        keras.models.load_model(stored / "own.keras"),
        bert_tf.Tokenizer.from_pretrained(stored / "vocabulary")(TEXTS),
    )
    assert encoder_type in map(type, model.layers)
    outputs = model({name: tokens[name] for name in ("token_ids", "padding_mask")})
    np.testing.assert_allclose(outputs, expected["own"], atol=1e-4)


@pytest.mark.slow_except("tflite")
@pytest.mark.parametrize("kind", ["saved_models", "tflite"])
def test_the_server_takes_old_exports(stored, expected, kind, tmp_path):
    (tmp_path / "1").symlink_to(stored / kind / "classify" / ("1" if kind == "saved_models" else ""))
    with Server(tmp_path) as server:
        status, reply = server.predict(inputs=TEXTS)
    assert status == 200
    assert_same(reply["outputs"], expected["classify"])


@pytest.mark.slow_except("finetune")
@pytest.mark.parametrize("name", RUNS)
def test_a_broken_off_run_ends_with_the_weights_of_that_releases_unbroken_run(stored, name):
    """`pretrain_prepared` also reads the old prepared corpus."""
    done = subprocess.run(command(f"{RUNS[name]} --out broken/{name}"), cwd=stored, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["resumed_from_step"] >= 20
    resumed, unbroken = (
        safetensors.numpy.load_file(stored / run / name / "model.safetensors") for run in ("broken", "unbroken")
    )
    assert resumed.keys() == unbroken.keys()
    # A key's bias does not change attention, so its gradient is rounding noise, which differs between CPUs.
    for key in (key for key in unbroken if not key.endswith("key.bias")):
        np.testing.assert_allclose(resumed[key], unbroken[key], atol=2e-3, err_msg=key)
