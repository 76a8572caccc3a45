import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_text
from bert_tf.export.checks import STOCK_TEXT_OPS, ops_missing_from_tf_serving
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow_serving.apis import prediction_log_pb2

import bert_tf
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source
from bert_tf.runtime.saved_model import GraphModel
from bert_tf.schema.formats import WARMUP_FILE
from tests.resources import SST2, TEXTS, TINY, shared, tf220


@pytest.fixture(scope="module")
def graph(exported):
    return GraphModel(exported)


def strings(values):
    return tf.constant(values, tf.string).numpy()


def json_output(*command, **environment):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_export_answers_as_the_model_does(trained, exported):
    expected, found = trained.predict(TEXTS), bert_tf.load(exported.parent).predict(TEXTS, batch_size=2)
    assert list(found) == ["label", "probabilities", "score", "truncated"]
    assert found["label"].tolist() == expected["label"].tolist()
    np.testing.assert_allclose(found["probabilities"], expected["probabilities"], atol=1e-5)
    np.testing.assert_array_equal(found["score"], found["probabilities"].max(axis=1))


@pytest.mark.slow
def test_the_published_sst2_model_scores_as_its_card_says_and_is_stored_once(tmp_path):
    examples = list(read_examples("classify", Source(shared("data/glue/SST-2/dev.tsv"))))
    model = bert_tf.load(SST2)
    folder = model.export(tmp_path)
    labels = bert_tf.load(folder).predict([example.texts[0] for example in examples])["label"]
    assert round(np.mean(labels == [model.labels[int(example.label)] for example in examples]), 4) == 0.9106
    assert sum(file.stat().st_size for file in folder.rglob("*")) < 1.05 * 4 * model.count_params()


def test_an_export_after_fit_holds_no_optimizer_state(trained, exported):
    assert sum(file.stat().st_size for file in (exported / "variables").iterdir()) < 1.01 * 4 * trained.count_params()


def test_from_ids_of_tokenize_equals_serving_default_whatever_the_padding(graph):
    text = strings([*TEXTS, "many words " * 300])
    tokens = graph.run("tokenize", {"text": text})
    assert tokens["length"][-1] == 602
    # TF Serving's batcher pads with the first element of the request.
    token_ids = np.pad(tokens["token_ids"], [(0, 0), (0, 3)])
    token_ids[np.arange(605) >= tokens["length"][:, None]] = 101
    found = graph.run("from_ids", {"token_ids": token_ids, "length": tokens["length"]})
    expected = graph.run("serving_default", {"text": text})
    np.testing.assert_allclose(found["probabilities"], expected["probabilities"], atol=1e-6)
    assert found["truncated"].tolist() == expected["truncated"].tolist() == [False] * len(TEXTS) + [True]


@settings(max_examples=50)
@given(rows=st.lists(st.binary(max_size=30) | st.text(max_size=30).map(str.encode), max_size=5))
def test_no_string_makes_the_graph_fail(graph, rows):
    for signature in ("serving_default", "tokenize"):
        assert {len(values) for values in graph.run(signature, {"text": strings(rows)}).values()} == {len(rows)}


def test_huge_texts_are_answered_from_their_start(graph):
    huge = ["late parcel " * 5_000_000, "x" * 50_000_000, "好" * 10_000_000, b"\xff" * 10_000_000]
    found = graph.run("serving_default", {"text": strings([*huge, "late parcel " * 255])})
    assert found["truncated"].tolist() == [True] * 4 + [False]
    np.testing.assert_allclose(found["probabilities"][0], found["probabilities"][-1], atol=1e-5)


@pytest.mark.slow
def test_a_pair_model_takes_two_texts_and_versions_count_up(tmp_path):
    model = bert_tf.TextClassifier.from_pretrained(TINY, labels=["same", "other"], pairs=True)
    (tmp_path / "0007").mkdir()
    assert model.export(tmp_path) == tmp_path / "8"
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    expected = tf.nn.softmax(model(model.tokenizer(TEXTS, TEXTS[::-1])))
    np.testing.assert_allclose(bert_tf.load(tmp_path).predict(pairs)["probabilities"], expected, atol=1e-5)
    assert set(GraphModel(tmp_path / "8").signatures["from_ids"].inputs) == {"token_ids", "length", "segment_ids"}


def test_warm_up_requests_cover_every_signature(exported):
    records = tf.data.TFRecordDataset(str(exported / WARMUP_FILE)).as_numpy_iterator()
    requests = [prediction_log_pb2.PredictionLog.FromString(record).predict_log.request for record in records]
    assert {request.model_spec.signature_name for request in requests} == {
        "serving_default",
        "tokenize",
        "from_ids",
        "classify",
        "settings",
    }


def test_an_export_that_differs_from_the_model_is_never_published(trained_folder, tmp_path, monkeypatch):
    model = bert_tf.load(trained_folder)
    save = tf.saved_model.save

    def save_then_drift(*arguments):
        save(*arguments)
        model.classifier.bias.assign_add([0.05, 0, 0, 0])

    monkeypatch.setattr(type(model), "merged_copy", lambda self: self)
    monkeypatch.setattr(tf.saved_model, "save", save_then_drift)
    with pytest.raises(bert_tf.InputError, match="differs from the Keras model's"):
        model.export(tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_text_ops_that_we_allow_are_in_stock_tf_serving():
    assert set(shared("reference/tf-serving-text-ops.txt").read_text().split()) >= STOCK_TEXT_OPS


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda ids: tf.numpy_function(np.negative, [ids], tf.int32), "PyFunc"),
        (tf.function(lambda ids: ids + 1, jit_compile=True), "jit_compile"),
        (lambda ids: tensorflow_text.utf8_binarize(tf.as_string(ids)), "TFText>Utf8Binarize"),
    ],
)
def test_ops_that_the_server_lacks_are_found_inside_functions(function, name):
    inner = tf.function(function)
    traced = tf.function(lambda ids: inner(ids)).get_concrete_function(tf.TensorSpec([None], tf.int32))
    assert name in " ".join(ops_missing_from_tf_serving(traced.graph.as_graph_def()))


@pytest.mark.skipif(sys.platform != "linux", reason="knows only the Linux names of TensorFlow's libraries")
@pytest.mark.parametrize("onednn", ["0", "1"])
def test_it_answers_through_the_cpp_loader(trained, exported, graph, onednn):
    signature = graph.signatures["serving_default"]
    names = (signature.inputs["text"].name, signature.outputs["probabilities"].name)
    script = Path(__file__).with_name("c_loader.py")
    found = json_output(sys.executable, script, exported, *names, *TEXTS, TF_ENABLE_ONEDNN_OPTS=onednn)
    np.testing.assert_allclose(found, trained.predict(TEXTS)["probabilities"].ravel(), atol=1e-5)


IN_OLD_TENSORFLOW = """
import json, sys, tensorflow as tf, tensorflow_text
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    signatures = tf.compat.v1.saved_model.load(session, ["serve"], sys.argv[1]).signature_def
    def run(name, **inputs):
        feeds = {info.name: inputs[key] for key, info in signatures[name].inputs.items()}
        return session.run({key: info.name for key, info in signatures[name].outputs.items()}, feeds)
    answers = [run("serving_default", text=sys.argv[2:]), run("from_ids", **run("tokenize", text=sys.argv[2:]))]
print(json.dumps([tf.__version__, tensorflow_text.__version__, [each["probabilities"].tolist() for each in answers]]))
"""


def test_it_answers_under_tensorflow_2_20(trained, exported):
    *versions, answers = json_output(tf220("python"), "-c", IN_OLD_TENSORFLOW, exported, *TEXTS)
    assert [version[:5] for version in versions] == ["2.20.", "2.20."]
    np.testing.assert_allclose(answers, [trained.predict(TEXTS)["probabilities"]] * 2, atol=1e-5)


@pytest.mark.slow
def test_labels_whose_scores_tie_do_not_fail_the_export(tmp_path):
    labels = [f"label {number}" for number in range(1000)]
    model = bert_tf.MultiLabelClassifier.from_pretrained(TINY, labels=labels, threshold=0.01)
    model.export(tmp_path / "export")
    assert sorted(bert_tf.load(tmp_path / "export").predict(TEXTS[:1])["labels"][0]) == sorted(labels)
