import dataclasses

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import bert_tf
from bert_tf.schema.classify import Classification
from bert_tf.training.strategies import training_policy
from tests.resources import TEXTS, TINY

Dataset = tf.data.Dataset
WORDS, SIGNS = ["good", "bad", "fine film", "awful film", "great", "a poor one"], ["pos", "neg"] * 3


@pytest.fixture(scope="module")
def tokenizer():
    return bert_tf.Tokenizer.from_pretrained(TINY)


@pytest.fixture
def make(tokenizer):
    """Makes the same small, untrained classifier each time."""

    def make_model(labels=("neg", "pos"), dropout=0.1):
        keras.utils.set_random_seed(1)
        config = bert_tf.BertConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
        config = dataclasses.replace(config, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)
        return bert_tf.TextClassifier(bert_tf.BertEncoder(config), tokenizer, Classification(labels=labels))

    return make_model


def fitted_weights(model, *data, **settings):
    model.fit(*data, **{"epochs": 2, "batch_size": 4, "seed": 3, "precision": "float32", "verbose": 0, **settings})
    return np.concatenate([weight.numpy().ravel() for weight in model.weights])


def test_it_learns_from_rows_sorted_by_label(trained, sample):
    assert (trained.predict(sample[0])["label"] == sample[1]).mean() > 0.95
    unseen = ["My parcel has not arrived", "I forgot my password"]
    assert trained.predict(unseen)["label"].tolist() == ["delivery", "account"]


def test_evaluate_scores_what_predict_answers(trained, sample):
    texts, labels = sample[0][::3], sample[1][:40]
    answers = trained.predict(texts)
    chosen = answers["probabilities"][range(40), [trained.labels.index(label) for label in labels]]
    expected = {"accuracy": (answers["label"] == labels).mean(), "loss": -np.log(chosen).mean()}
    assert trained.evaluate(texts, labels, verbose=0, return_dict=True) == pytest.approx(expected, rel=1e-4)


def test_evaluate_takes_weights_after_a_call_without_them(trained, sample):
    texts, labels = sample[0][:4], ["billing"] * 4
    plain = trained.evaluate(texts, labels, verbose=0)[0]
    assert trained.evaluate(texts, labels, sample_weight=[3] * 4, verbose=0)[0] == pytest.approx(3 * plain)


def test_predict_takes_every_container(trained):
    expected = trained.predict(TEXTS)
    containers = [
        tuple(TEXTS),
        np.array(TEXTS),
        np.array(TEXTS, object)[:, None],
        tf.constant(TEXTS),
        pd.Series(TEXTS, index=[9, 3, 5, 1, 0]),
        pd.DataFrame({"id": range(5), "text": TEXTS}),
        {"text": TEXTS},
        Dataset.from_tensor_slices(TEXTS),
        Dataset.from_tensor_slices((TEXTS, range(5))).batch(3),
    ]
    for container in containers:
        found = trained.predict(container, batch_size=2, verbose=0)
        assert found["label"].tolist() == expected["label"].tolist()
        np.testing.assert_allclose(found["probabilities"], expected["probabilities"], atol=1e-5)
    assert trained.predict(TEXTS[0])["label"].tolist() == expected["label"][:1].tolist()
    assert trained.predict([])["probabilities"].shape == (0, 4)


def test_an_answer_does_not_depend_on_its_batch(trained):
    texts = [f"order {index} is late " * (1 + index * 7 % 45 + 130 * (index % 50 == 0)) for index in range(150)]
    together = trained.predict(texts)
    alone = [trained(trained.tokenizer(text, max_length=512))[0] for text in texts[::10]]
    np.testing.assert_allclose(together["probabilities"][::10], tf.nn.softmax(alone), atol=1e-5)
    assert together["truncated"].tolist() == (trained.tokenizer.tokenize(texts)["length"].numpy() > 510).tolist()


@pytest.mark.slow
def test_every_container_and_label_form_trains_the_same_model(make):
    expected = fitted_weights(make(), WORDS, SIGNS)
    ids = [1, 0] * 3
    for data in [
        (np.array(WORDS), np.array(ids)),
        (pd.Series(WORDS), pd.Series(SIGNS, dtype="category")),
        (Dataset.from_tensor_slices((WORDS, SIGNS)),),
        (Dataset.from_tensor_slices(({"text": WORDS}, ids)).filter(lambda *_: True),),
    ]:
        np.testing.assert_array_equal(fitted_weights(make(), *data), expected)
    assert (fitted_weights(make(), WORDS, SIGNS, seed=4) != expected).any()


def test_each_epoch_has_a_new_order(make):
    model, seen = make(), []
    model.compile(metrics=[lambda true, _: seen.extend(true.numpy()) or 0.0], run_eagerly=True)
    model.fit(["text"] * 20, [0] * 10 + [1] * 10, epochs=2, seed=0, verbose=0)
    first, second = seen[-40:-20], seen[-20:]
    assert sorted(first) == sorted(second) != first != second


@pytest.mark.slow
def test_pairs_train_and_predict_in_every_form(make):
    model = make()
    second = WORDS[::-1]
    pairs = list(zip(WORDS, second, strict=True))
    np.testing.assert_array_equal(
        fitted_weights(model, pairs, SIGNS), fitted_weights(make(), Dataset.from_tensor_slices((pairs, SIGNS)))
    )
    expected = tf.nn.softmax(model(model.tokenizer(WORDS, second)))
    columns = {"text": WORDS, "text_pair": second}
    for container in (
        pairs,
        np.array(pairs),
        (WORDS, second),
        pd.DataFrame(pairs),
        Dataset.from_tensor_slices(columns),
    ):
        np.testing.assert_allclose(model.predict(container, verbose=0)["probabilities"], expected, atol=1e-6)
    with pytest.raises(bert_tf.InputError, match="reads pairs of texts"):
        model.predict(WORDS)


@pytest.mark.slow
def test_class_weight_by_name_equals_the_same_sample_weights(make):
    by_class = fitted_weights(make(), WORDS, SIGNS, class_weight={"neg": 5})
    np.testing.assert_array_equal(by_class, fitted_weights(make(), WORDS, SIGNS, sample_weight=[1, 5] * 3))
    assert (by_class != fitted_weights(make(), WORDS, SIGNS)).any()


@pytest.mark.slow
def test_callbacks_validation_and_the_progress_bar(make, tmp_path, capsys):
    model = make()
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "last.keras"),
        keras.callbacks.EarlyStopping("val_loss", min_delta=10, patience=2),
    ]
    history = model.fit(WORDS, SIGNS, validation_data=(WORDS[:3], SIGNS[:3]), epochs=9, callbacks=callbacks).history
    assert {name: len(values) for name, values in history.items()} == dict.fromkeys(
        ["accuracy", "loss", "val_accuracy", "val_loss"], 3
    )
    assert "━" in capsys.readouterr().out
    assert model.evaluate(WORDS[:3], SIGNS[:3], verbose=0)[0] == pytest.approx(history["val_loss"][-1])

    reloaded = keras.models.load_model(tmp_path / "last.keras")
    before = reloaded.predict(WORDS)["probabilities"]
    np.testing.assert_array_equal(before, model.predict(WORDS)["probabilities"])
    reloaded.fit(WORDS, SIGNS, learning_rate=1e-2, verbose=0)
    assert (reloaded.predict(WORDS)["probabilities"] != before).all()


def test_validation_split_holds_out_some_of_each_label(make):
    model = make()
    model.compile(keras.optimizers.SGD(0.0))
    model.classifier.bias.assign([9.0, 0.0])
    history = model.fit(["text"] * 40, ["neg"] * 30 + ["pos"] * 10, validation_split=0.2, epochs=1, verbose=0).history
    assert history["val_accuracy"] == history["accuracy"] == [0.75]


@pytest.mark.slow
def test_max_steps_and_steps_per_epoch_set_the_number_of_steps(make):
    model = make()
    model.fit(WORDS, SIGNS, batch_size=2, max_steps=7, verbose=0)
    assert model.optimizer.iterations.numpy() == 7
    endless = Dataset.from_tensor_slices((WORDS, SIGNS)).batch(2).repeat()
    model.fit(endless, steps_per_epoch=4, epochs=2, verbose=0)
    assert (model.optimizer.iterations.numpy(), float(model.optimizer.learning_rate)) == (8, 0)
    with pytest.raises(bert_tf.InputError, match="needs steps_per_epoch"):
        model.fit(endless)


def test_compile_overrides_the_recipe_and_a_loss_by_name_reads_logits(make):
    model = make(dropout=0)
    model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
    probabilities = model.predict(["good"])["probabilities"][0]
    history = model.fit(["good"], ["pos"], epochs=1, precision="float32", verbose=0).history
    assert history["loss"][0] == pytest.approx(-np.log(probabilities[1]), rel=1e-5)
    np.testing.assert_allclose(model.classifier.bias.numpy(), -0.5 * (probabilities - [0, 1]), atol=1e-6)
    with pytest.raises(bert_tf.InputError, match="learning_rate belongs to the recipe"):
        model.fit(WORDS, SIGNS, learning_rate=1e-3)
    with pytest.raises(bert_tf.InputError, match="binary_crossentropy does not fit"):
        model.compile(loss="binary_crossentropy")


@pytest.mark.slow_except("way0")
@pytest.mark.parametrize("way", [{"jit_compile": True}, {"run_eagerly": True}, {"steps_per_execution": 2}])
def test_every_way_of_running_the_step_trains_the_same_model(make, way):
    model = make(dropout=0)
    model.compile(**way)
    found = fitted_weights(model, WORDS, SIGNS, batch_size=2, learning_rate=1e-3)
    expected = fitted_weights(make(dropout=0), WORDS, SIGNS, batch_size=2, learning_rate=1e-3)
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.slow
def test_bfloat16_trains_where_the_cpu_has_it_and_answers_stay_float32(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: [])
    monkeypatch.setattr("bert_tf.hardware._cpu_features", lambda: {"avx2", "avx512f"})
    assert training_policy("auto") == "float32"
    monkeypatch.setattr("bert_tf.hardware._cpu_features", lambda: {"avx2", "avx512_bf16"})

    keras.utils.set_random_seed(0)
    model = bert_tf.TextClassifier.from_pretrained(TINY, labels=sorted(set(sample[1])))
    products = set()
    matmul = tf.matmul
    with monkeypatch.context() as patch:
        patch.setattr(tf, "matmul", lambda left, *rest, **kw: products.add(left.dtype) or matmul(left, *rest, **kw))
        losses = model.fit(*sample, epochs=8, learning_rate=1e-3, verbose=0).history["loss"]
    assert tf.bfloat16 in products
    assert losses[-1] < 0.75 * losses[0]
    model.save_pretrained(tmp_path / "model")
    expected = bert_tf.load(tmp_path / "model").predict(TEXTS)["probabilities"]
    np.testing.assert_array_equal(model.predict(TEXTS)["probabilities"], expected)


@pytest.mark.slow
def test_a_run_that_predicts_one_class_or_cuts_texts_says_so(make, caplog):
    model = make()
    model.classifier.bias.assign([0.0, 9.0])
    model.fit(WORDS, SIGNS, max_length=5, verbose=0)
    assert "cut to max_length" not in caplog.text
    assert 'predicts "pos" for all of 6' in caplog.text
    model.fit(["one two three four", "five"], SIGNS[:2], verbose=0)
    assert "1 of 2 texts are cut to max_length=5" in caplog.text


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [
        (["a", "b"], ["pos", "Postive"], 'row 1: label "Postive" is not one of: neg, pos'),
        (["a", "b"], [0, 2], 'row 1: label "2"'),
        (pd.Series(["a", None]), [0, 1], "row 1: text must be a string"),
        (["a", "b"], [0], "2 texts, but 1 labels"),
        (["a", "b"], [[0, 1], [1, 0]], "one label name or index for each text"),
        ([["a", "b", "c"]] * 2, [0, 1], r"shape \(2, 3\)"),
        (["a"], None, "labels are missing"),
        ([], [], "no texts"),
        (Dataset.from_tensor_slices((["a", "b"], ["pos", "maybe"])), None, 'label "maybe"'),
    ],
)
def test_bad_training_data_is_refused_before_training(make, texts, labels, message):
    with pytest.raises(bert_tf.InputError, match=message):
        make().fit(texts, labels)
