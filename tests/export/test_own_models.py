"""The manual's examples are the quick tests of these."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import bert_tf
from tests.resources import Server, assert_same, slow
from tests.serving import playground

TEXTS = ["Where is my parcel?", "Café 😀", "", "It rains in Paris today"]


def head(outputs):
    return keras.Sequential([keras.layers.Dense(8, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(outputs)])


@pytest.fixture(scope="module")
def own(tiny_tokenizer, tmp_path_factory):
    """Text, numbers and a category, to two heads; after a round through a `.keras` file."""
    keras.utils.set_random_seed(0)
    config = bert_tf.BertConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    text, numbers = keras.Input((), dtype="string", name="text"), keras.Input((2,), name="numbers")
    plan = keras.Input((1,), dtype="string", name="plan")
    pooled = bert_tf.BertEncoder(config)(bert_tf.TokenizerLayer(tiny_tokenizer, 16)(text))["pooled_output"]
    flags = keras.layers.StringLookup(vocabulary=["free", "paid"], output_mode="multi_hot", dtype="float32")(plan)
    joined = keras.layers.Concatenate()([pooled, numbers, keras.ops.cast(flags, "float32")])
    outputs = [keras.layers.Dense(2, "softmax", name="topic")(joined), keras.layers.Dense(1, name="days")(joined)]
    model = keras.Model([text, numbers, plan], outputs)
    model.compile(keras.optimizers.Adam(0.05), ["sparse_categorical_crossentropy", "mse"])
    x = [
        tf.constant(TEXTS),
        np.float32([[1, 0], [0, 2], [3, 1], [0, 0]]),
        tf.constant([["free"], ["paid"]] * 2),
    ]
    losses = model.fit(x, [np.array([0, 1, 1, 0]), np.float32([1, 2, 3, 4])], epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    model.save(file := tmp_path_factory.mktemp("own") / "own.keras")
    folder = bert_tf.export_model(keras.models.load_model(file), file.parent / "export")
    with Server(folder.parent) as server:
        yield server, x, dict(zip(("topic", "days"), model.predict(x, verbose=0), strict=True))


@pytest.mark.slow
def test_a_model_of_ones_own_trains_reloads_exports_and_answers_over_rest(own):
    server, x, expected = own
    inputs = {"text": TEXTS, "numbers": x[1].tolist(), "plan": ["free", "paid"] * 2}
    outputs = server.predict(inputs=inputs)[1]["outputs"]
    assert_same({name: np.float32(values) for name, values in outputs.items()}, expected)
    assert server.predict(inputs=inputs | {"text": TEXTS[:1]})[0] == 400
    assert "must have the shape [2]" in server.predict(inputs=inputs | {"numbers": [[1.0]] * 4})[1]["error"]


@pytest.mark.slow
def test_the_playground_has_a_field_for_each_of_its_inputs(own, page):
    playground.opened(page, own[0])
    assert playground.ask(page, "[1, 0]", "free", TEXTS[0]) == "done"
    assert json.loads(page.text_content("#answer"))["days"] == pytest.approx(own[2]["days"][0], abs=1e-4)
    assert playground.ask(page, "one") == "error"


@pytest.mark.slow
@pytest.mark.parametrize("kind", slow(bert_tf.TextClassifier, bert_tf.TokenTagger))
def test_a_task_model_with_a_head_of_ones_own_learns_reloads_and_exports(small, tmp_path, kind):
    model = small(kind, labels=["O", "B-X"])
    model.use_head(head(2))
    x, y = (TEXTS, ["O", "B-X"] * 2) if kind is bert_tf.TextClassifier else ([["a", "cat"]], [["O", "B-X"]])
    model.fit(x, y, epochs=40, learning_rate=0.02, verbose=0)
    assert model.score(x, y)["accuracy"] == 1
    model.save(tmp_path / "model.keras")
    folder = keras.models.load_model(tmp_path / "model.keras").export(tmp_path / "export")
    assert_same(bert_tf.load(folder).predict(TEXTS), model.predict(TEXTS))
    with pytest.raises(bert_tf.InputError, match="cannot hold a head of your own"):
        model.save_pretrained(tmp_path / "folder")


def test_a_head_of_ones_own_is_calibrated(small, sample, caplog):
    caplog.set_level("INFO", "bert_tf")
    model = small(bert_tf.TextClassifier, labels=sorted(set(sample[1])))
    model.use_head(head(4))
    model.fit(*sample, validation_split=0.2, max_steps=1, verbose=0)
    kernel = model.head.dense.kernel.numpy()
    np.testing.assert_array_equal(kernel, np.eye(4) * kernel[0, 0])
    assert f"the temperature is {1 / kernel[0, 0]:.2f}" in caplog.text


def test_a_head_that_gives_no_logits_for_the_labels_is_refused(small):
    model = small(bert_tf.TextClassifier, labels=["a", "b"])
    for layer, message in [(head(3), r"to \[rows, 2\] logits"), (keras.layers.Dense(2, "softmax"), "must give logits")]:
        with pytest.raises(bert_tf.InputError, match=message):
            model.use_head(layer)
