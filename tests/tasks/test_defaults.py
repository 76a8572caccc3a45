"""What a run with no recipe chooses, and how sure its model is."""

import csv
import json
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import torchmetrics
import transformers
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

import bert_tf
from tests.checkpoints.published import write_peer_model
from tests.resources import MINILM, SAMPLE, TEXTS, TINY, assert_same, shared, weights_of

QUICK = {"max_steps": 2, "calibrate": False, "verbose": 0}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """BERT-Tiny as a model of sentence-transformers, with mean pooling."""
    bert_tf.load(TINY, task="embed").save_pretrained(folder := tmp_path_factory.mktemp("models") / "embedder")
    return folder


@pytest.mark.slow
def test_eight_rows_a_class_beat_the_frozen_embeddings_with_honest_scores():
    with shared("data/hwu64/train.csv").open() as file:
        table = np.array([row[:2] for row in csv.reader(file)][1:])
    labels, chance = sorted(set(table[:, 1]))[:16], np.random.default_rng(0)
    rows = [chance.permutation(table[table[:, 1] == label])[:33] for label in labels]
    train, test = (np.concatenate([each[part] for each in rows]).T for part in (slice(8), slice(8, None)))
    frozen = bert_tf.load(MINILM)
    probe = LogisticRegression(alpha=0.1).fit(frozen.predict(train[0])["embedding"], train[1])
    model = bert_tf.TextClassifier.from_pretrained(MINILM, labels)
    model.fit(*train, seed=0, verbose=0)
    found = model.score(*test)
    assert found["accuracy"] > probe.score(frozen.predict(test[0])["embedding"], test[1])
    assert found["calibration_error"] < 0.08


@pytest.mark.slow_except("TextRegressor")
@pytest.mark.parametrize(
    ("name", "output", "changes"),
    [
        ("TextClassifier", "probabilities", {}),
        ("MultiLabelClassifier", "probabilities", {"lora_rank": 2}),
        ("TextRegressor", "score", {}),
    ],
)
def test_a_head_on_mean_pooling_is_one_for_sentence_transformers_alone(
    name, output, changes, embedder, sample, tmp_path
):
    texts, labels = sample
    has_labels = name != "TextRegressor"
    model = getattr(bert_tf, name).from_pretrained(embedder, *[sorted(set(labels))] * has_labels)
    model.fit(texts, labels if has_labels else [100.0 * len(text) for text in texts], **QUICK, **changes)
    texts, folder = [text for text in TEXTS if "[SEP]" not in text], tmp_path / "model"
    expected = model.predict(texts)
    model.save_pretrained(folder)
    if changes:
        model.save_adapter(tmp_path / "adapter")
        assert_same(bert_tf.load(tmp_path / "adapter").predict(texts), expected)

    assert_same(bert_tf.load(folder).predict(texts), expected)
    theirs = SentenceTransformer(str(folder), device="cpu").encode(texts)
    np.testing.assert_allclose(theirs.squeeze(), expected[output], rtol=1e-4, atol=1e-4)
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["BertModel"]
    with pytest.raises(bert_tf.InputError, match='trained with pooling "mean"'):
        bert_tf.load(folder, pooling="cls")
    if name == "TextClassifier":
        _, loaded = transformers.AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
        assert "classifier.weight" in loaded["missing_keys"]
        model.save(tmp_path / "model.keras")
        assert_same(keras.models.load_model(tmp_path / "model.keras").predict(texts), expected)
        assert_same(bert_tf.load(model.export(tmp_path / "lite", format="tflite")).predict(texts), expected)
        more = bert_tf.TextClassifier.from_pretrained(folder, [*model.labels, "new"])
        assert more.predict(texts)["label"].tolist() == expected["label"].tolist()


@pytest.mark.slow_except("small_model")
@pytest.mark.parametrize(
    ("flags", "pooling", "length"),
    [("--pooling cls --max_length 64", "cls", 64), ("--config small_model", "cls", 128), ("", "mean", 512)],
)
def test_flags_and_recipes_override_what_the_data_suggests(flags, pooling, length, embedder, command):
    [printed] = command(f"finetune --model {embedder} --train {SAMPLE} --out out --max_steps 1 --nocalibrate {flags}")
    stored = json.loads(Path("out/bert_tf.json").read_text())
    assert (printed["steps"], stored["pooling"], stored["max_length"]) == (1, pooling, length)
    assert ("Settings for this data: 1 step of 32 rows" in command.stderr) == ("--config" not in flags)


@pytest.mark.slow
def test_a_resumed_run_takes_unstated_settings_from_its_checkpoint(embedder, sample, tmp_path):
    def fit(**settings):
        model = bert_tf.TextClassifier.from_pretrained(embedder, sorted(set(sample[1])))
        model.fit(*sample, checkpoint_folder=tmp_path, verbose=0, **settings)
        return model

    whole = fit(epochs=1, learning_rate=1e-3, batch_size=40, max_length=9, checkpoint_steps=2)
    resumed = fit()
    assert resumed.resumed_from_step == 2 and resumed.task == whole.task
    np.testing.assert_array_equal(weights_of(resumed), weights_of(whole))


@pytest.mark.slow
def test_long_rows_are_taken_in_parts_for_the_same_update(small, sample, monkeypatch):
    base = bert_tf.TextClassifier.parts_for
    sizes = type("Sizes", (), {"encoder": type("Encoder", (), {"config": bert_tf.BertConfig()})})
    sizes.strategy = small(bert_tf.TextRegressor).strategy
    assert [base(sizes, 32, width, 32 * width) for width in (20, 128, 512)] == [1, 1, 8]

    def trained(parts_for):
        monkeypatch.setattr(bert_tf.TextClassifier, "parts_for", parts_for)
        model = small(bert_tf.TextClassifier, dropout=0.0, labels=sorted(set(sample[1])))
        model.fit(*sample, batch_size=50, epochs=1, learning_rate=1e-3, calibrate=False, seed=0, verbose=0)
        return weights_of(model), model.step_settings.accumulation_steps

    whole, split = trained(base), trained(lambda _, rows, *__: 1 if rows == 50 else 3)
    assert (whole[1], split[1]) == (1, 3)
    np.testing.assert_allclose(split[0], whole[0], atol=1e-5)


@pytest.mark.slow
def test_where_the_rows_for_calibration_come_from(small, sample, caplog):
    caplog.set_level("INFO", "bert_tf")
    texts, labels = sample

    def fit(*data, **settings):
        caplog.clear()
        model = small(bert_tf.TextClassifier, labels=sorted(set(labels)))
        model.fit(*data, max_steps=1, seed=0, verbose=0, **settings)
        return model

    plain, calibrated = fit(*sample, calibrate=False), fit(*sample)
    assert "without 40 of the rows" in caplog.text
    temperature = float(re.search(r"temperature is (\d+\.\d+)", caplog.text)[1])
    np.testing.assert_allclose(plain.head.dense.kernel / calibrated.head.dense.kernel, temperature, atol=0.006)
    fit(texts * 20, labels * 20)
    assert "240 of the 2400 rows are held out" in caplog.text and "on 240 held-out rows" in caplog.text
    fit(texts[::10], labels[::10])
    assert "not calibrated" in caplog.text


@pytest.mark.slow
def test_each_label_gets_a_threshold_unless_one_is_stated(sample, tmp_path):
    model = bert_tf.MultiLabelClassifier.from_pretrained(TINY, sorted(set(sample[1])))
    model.fit(*sample, validation_split=0.4, max_steps=1, seed=0, verbose=0)
    model.save_pretrained(tmp_path)
    thresholds = json.loads((tmp_path / "bert_tf.json").read_text())["thresholds"]
    assert len(set(thresholds.values())) > 1 and max(thresholds.values()) < 0.5
    for settings, lowest in (({}, thresholds), ({"threshold": 0.3}, dict.fromkeys(thresholds, 0.3))):
        for row in bert_tf.load(tmp_path, **settings).predict_rows(sample[0]):
            scores = zip(model.labels, row["probabilities"], strict=True)
            assert set(row["labels"]) == {label for label, score in scores if score >= lowest[label]}


@pytest.mark.slow
def test_a_published_multi_label_head_gets_thresholds_when_it_is_trained_on(sample, tmp_path):
    config = {"id2label": dict(enumerate(sorted(set(sample[1])))), "problem_type": "multi_label_classification"}
    model = bert_tf.load(write_peer_model(tmp_path, "ForSequenceClassification", **config))
    model.fit(*sample, validation_split=0.4, max_steps=1, seed=0, verbose=0)
    assert model.task.label_thresholds.max() < 0.5


@pytest.mark.slow
def test_a_threshold_answers_none_of_these_for_the_share_that_evaluate_shows(trained, trained_folder, command):
    texts = [f"{first} {second}" for first in ("refund", "parcel", "password", "cat") for second in "abcdefghij"]
    targets = np.arange(40) // 10
    rows = "".join(f"{text},{trained.labels[target]}\n" for text, target in zip(texts, targets, strict=True))
    Path("odd.csv").write_text(f"text,label\n{rows}")
    [printed] = command(f"evaluate --model {trained_folder} --data odd.csv")
    probabilities = torch.tensor(trained.predict(texts)["probabilities"])
    expected = torchmetrics.functional.calibration_error(
        probabilities, torch.tensor(targets), "multiclass", num_classes=4
    )
    assert printed["calibration_error"] == pytest.approx(float(expected), abs=1e-5)

    threshold, accuracy = re.search(r"(\S+) +50% +(\S+)", command.stderr).groups()
    answers = command(f"predict --model {trained_folder} --data odd.csv --threshold {threshold}")
    answered = [
        row["label"] == trained.labels[at]
        for row, at in zip(answers, targets, strict=True)
        if row["label"] != "none of these"
    ]
    assert len(answered) == 20 and np.mean(answered) == pytest.approx(float(accuracy), abs=1e-3)
    [printed] = command(f"evaluate --model {trained_folder} --data odd.csv --threshold {threshold}")
    assert (printed["answered"], printed["accuracy"]) == (0.5, sum(answered) / 40)


@pytest.mark.slow
def test_an_added_class_is_learnt_at_once_beside_the_stored_ones(embedder, sample, tmp_path):
    texts, labels = sample
    model = bert_tf.TextClassifier.from_pretrained(embedder, sorted(set(labels[:90])))
    model.fit(texts[:90], labels[:90], **QUICK)
    model.save_pretrained(tmp_path)
    more = bert_tf.TextClassifier.from_pretrained(tmp_path, sorted(set(labels)))
    more.fit(texts, labels, **QUICK, learning_rate=1e-9)
    np.testing.assert_allclose(more.head.dense.kernel[:, :3], model.head.dense.kernel, atol=1e-6)
    assert more.report(texts, labels).classes[labels[-1]].f1 > 0.7


@pytest.mark.slow
def test_dev_data_may_be_endless_and_tempers_a_model_with_adapters(sample):
    dev = tf.data.Dataset.from_tensor_slices(tuple(sample)).shuffle(120, seed=0).repeat()
    model = bert_tf.TextClassifier.from_pretrained(TINY, sorted(set(sample[1])))
    wrong = sample[1][30:] + sample[1][:30]
    model.fit(
        sample[0], wrong, validation_data=dev, validation_steps=1, validation_freq=9, epochs=2, lora_rank=4, verbose=0
    )
    # The dev data contradicts all that it learnt, so only even odds are honest.
    assert model.predict(sample[0])["score"].max() < 0.4
