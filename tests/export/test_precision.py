import json
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from bert_tf.export.checks import AccuracyCheck
from bert_tf.serving.models import Models
from bert_tf.serving.settings import ServerSettings

import bert_tf
from bert_tf import hardware
from bert_tf.hardware import INT8_FEATURES, cpu_has
from bert_tf.runtime.predictor import Predictor
from bert_tf.runtime.saved_model import GraphModel
from bert_tf.schema import formats
from bert_tf.schema.embed import cosines
from bert_tf.schema.inputs import strings
from tests.resources import SAMPLE, TEXTS, TINY, assert_same, bert_tf_command, slow

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN's kernels are for x86")


def ops_of(graph):
    return [node.op for function in graph.meta_graph.graph_def.library.function for node in function.node_def]


@pytest.fixture(scope="module", params=["bfloat16", *(["int8"] if cpu_has(INT8_FEATURES) else slow("int8"))])
def reduced(request, trained, sample, tmp_path_factory):
    return trained.export(tmp_path_factory.mktemp("reduced"), request.param, *sample), request.param


def test_fused_kernels_give_the_answers_of_the_plain_graph(exported):
    fused, plain = GraphModel(exported), GraphModel(exported, fuse=False)
    assert ops_of(fused).count("_MklNativeFusedMatMul") == 2 * 6 and "_MklLayerNorm" in ops_of(fused)
    assert not any(op.startswith("_") for op in ops_of(plain))
    for texts in (TEXTS[:1], TEXTS, ["many words " * 90] * 9, TEXTS[2:3]):
        request = {"text": strings(texts, "text")}
        assert_same(fused.run("serving_default", request), plain.run("serving_default", request))


def test_it_stays_near_float32_and_stores_what_it_measured(reduced, trained, sample):
    folder, precision = reduced
    export, stored = bert_tf.load(folder), formats.SAVED_MODEL.read(folder)
    gap = np.abs(export.predict(sample[0])["probabilities"] - trained.predict(sample[0])["probabilities"])
    assert 1e-5 < gap.max() < 0.05
    before, after = trained.score(*sample)["accuracy"], export.score(*sample)["accuracy"]
    expected = {"metric": "accuracy", "float32": before, "export": after, "loss": before - after, "examples": 120}
    assert (stored["precision"], stored["measured"]) == (precision, pytest.approx(expected))
    assert ("_QuantizedMatMul" in ops_of(GraphModel(folder))) == (precision == "int8")


def test_an_answer_does_not_depend_on_its_batch(reduced):
    """Attention sums in another order on a wider grid, which can move a value to its neighbouring level."""
    export, outlandish = bert_tf.load(reduced[0]), ["!" * 120, "好 " * 100]
    alone = export.predict(TEXTS, batch_size=1, verbose=0)["probabilities"]
    np.testing.assert_allclose(export.predict(TEXTS + outlandish)["probabilities"][: len(TEXTS)], alone, atol=0.01)
    same_lengths = [export.predict([TEXTS[0], mate * 9])["probabilities"][0] for mate in ("a ", "! ")]
    np.testing.assert_array_equal(*same_lengths)


def test_it_answers_through_the_cpp_loader(reduced):
    signature = GraphModel(reduced[0]).signatures["serving_default"]
    names = (signature.inputs["text"].name, signature.outputs["probabilities"].name)
    found = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("c_loader.py"), reduced[0], *names, *TEXTS]
    )
    expected = bert_tf.load(reduced[0]).predict(TEXTS)["probabilities"].ravel()
    np.testing.assert_allclose(json.loads(found), expected, atol=0.03)


@pytest.mark.slow
def test_a_host_without_its_instructions_is_told(reduced, monkeypatch, caplog):
    folder, precision = reduced
    monkeypatch.setattr(hardware, "_cpu_features", lambda: frozenset(["sse2"]))
    settings = ServerSettings(model_base_path=str(folder.parent))
    if precision == "int8":
        with pytest.raises(bert_tf.InputError, match="is in int8, which needs a CPU with avx"):
            Models(settings)
    else:
        Models(settings)
        assert "needs a CPU with avx512_bf16 or amx_bf16" in caplog.text


@pytest.mark.slow
def test_outlier_channels_do_not_ruin_int8(sample, tmp_path):
    """The model computes the same, but a few channels of each dense layer's input are 100 times as large."""
    model = bert_tf.TextEmbedder.from_pretrained(TINY)
    for block in model.encoder.blocks:
        factors = np.where(np.arange(128) % 50 == 0, np.float32(100), np.float32(1))
        for weight in block.value.weights:
            weight.assign(weight * factors)
        block.attention_output.kernel.assign(block.attention_output.kernel / factors[:, None])
    folder = model.export(tmp_path, "int8", sample[0])
    measured = formats.SAVED_MODEL.read(folder)["measured"]
    assert measured["metric"] == "agreement" and 0.998 < measured["export"] < 1
    assert ops_of(GraphModel(folder)).count("_QuantizedMatMul") >= 2 * 10


@pytest.mark.slow
def test_an_export_that_loses_too_much_is_refused(sample, tmp_path):
    model = bert_tf.TextEmbedder.from_pretrained(TINY)
    with pytest.raises(bert_tf.InputError, match=r"its agreement is .* raise max_loss"):
        model.export(tmp_path, "bfloat16", sample[0], max_loss=0)
    assert not list(tmp_path.iterdir())
    assert model.predict(TEXTS)["embedding"].dtype == np.float32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "int8"}, "give --data"),
        ({"precision": "float16"}, "not one of"),
        ({"max_loss": np.nan}, "0 or more"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(trained, tmp_path, arguments, message):
    with pytest.raises(bert_tf.InputError, match=message):
        trained.export(tmp_path, **arguments)


def test_without_labels_the_loss_is_the_share_of_changed_answers(trained, sample):
    def always_billing(signature, request):
        return {"label": np.full(len(request["text"]), "billing", object)}

    kept = np.mean(trained.predict(sample[0])["label"] == "billing")
    measured = AccuracyCheck(trained.predictor, sample[0], None).measure(Predictor(trained.task, always_billing), 1)
    assert measured["loss"] == pytest.approx(1 - kept)


@pytest.mark.slow
def test_the_command_prints_the_measurement(trained_folder, tmp_path):
    done = bert_tf_command("export", "--model", trained_folder, "--out", tmp_path, "--precision=int8", "--data", SAMPLE)
    printed = json.loads(done.stdout)
    assert (printed["version"], printed["measured"]["metric"], printed["measured"]["examples"]) == (1, "accuracy", 120)
    assert hardware.cpu_has(printed["cpu_features"])


@pytest.mark.slow
def test_tflite_keeps_in_float_the_layer_that_int8_would_ruin(tmp_path):
    model = bert_tf.load(TINY, task="embed")
    block, factors = model.encoder.blocks[0], np.where(np.arange(512) < 4, 3000, 1).astype("float32")
    # Four units become outliers, as in ModernBERT, and the next layer's weights take that back.
    block.expand.kernel.assign(block.expand.kernel * factors)
    block.expand.bias.assign(block.expand.bias * factors)
    block.contract.kernel.assign(block.contract.kernel / factors[:, None])
    lite = bert_tf.LiteModel(model.export(tmp_path, "int8", TEXTS, format="tflite"))
    found, expected = (each.predict(TEXTS)["embedding"] for each in (lite, model))
    assert lite.settings["float_layers"] == 2 and cosines(found, expected).min() > 0.99
    assert (tmp_path / "model.tflite").stat().st_size < 0.3 * 4 * model.count_params()
