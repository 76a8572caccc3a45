"""LoRA, frozen layers and the best epoch."""

import keras
import numpy as np
import peft
import pytest
import torch
import transformers

import bert_tf
from tests.resources import TEXTS, TINY, weights_of

SIGNS = ["a", "b", "a", "b", "b"]


def snapshot(weights):
    return [weight.numpy() for weight in weights]


def changed(weights, before):
    return [(weight.numpy() != old).any() for weight, old in zip(weights, before, strict=True)]


@pytest.fixture(scope="module")
def adapted(sample):
    keras.utils.set_random_seed(0)
    model = bert_tf.TextClassifier.from_pretrained(TINY, labels=sorted(set(sample[1])))
    model.fit(*sample, epochs=15, learning_rate=5e-3, lora_rank=4, verbose=0)
    return model


def test_lora_learns_and_leaves_the_base_alone_even_through_an_export(adapted, sample, tmp_path):
    assert adapted.score(*sample)["accuracy"] > 0.9
    expected = adapted.predict(TEXTS)["probabilities"]
    folder = adapted.export(tmp_path)
    np.testing.assert_allclose(bert_tf.load(folder).predict(TEXTS)["probabilities"], expected, atol=1e-5)
    assert b"/adapter/" not in (folder / "saved_model.pb").read_bytes()
    base = bert_tf.BertEncoder.from_pretrained(TINY)
    for ours, theirs in zip(adapted.encoder.dense_layers(), base.dense_layers(), strict=True):
        np.testing.assert_array_equal(ours.kernel, theirs.kernel)
    np.testing.assert_array_equal(adapted.encoder.embeddings.token.table, base.embeddings.token.table)


@pytest.mark.slow
def test_exporting_and_saving_change_neither_the_answers_nor_further_training(small, tmp_path):
    def trained(between):
        model = small(bert_tf.TextClassifier, labels=["a", "b"])
        model.fit(TEXTS, SIGNS, lora_rank=2, learning_rate=0.1, verbose=0)
        between(model)
        answers = model.predict(TEXTS)["probabilities"]
        model.fit(TEXTS, SIGNS, learning_rate=0.1, verbose=0)
        return answers, weights_of(model)

    def write(model):
        model.export(tmp_path / "served", "bfloat16", TEXTS, SIGNS, max_loss=1)
        model.export(tmp_path / "lite", "float16", TEXTS, max_loss=1, format="tflite")
        model.save_pretrained(tmp_path / "merged")
        model.save(tmp_path / "model.keras")

    for found, expected in zip(trained(write), trained(lambda _: None), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_the_adapter_alone_is_small_and_loads_here_and_in_peft(adapted, tmp_path):
    adapted.save_adapter(tmp_path / "adapter")
    adapted.save_pretrained(tmp_path / "merged")
    adapted.save(tmp_path / "model.keras")
    sizes = [next((tmp_path / name).glob("*.safetensors")).stat().st_size for name in ("adapter", "merged")]
    assert sizes[0] < sizes[1] / 50
    expected = adapted.predict(TEXTS)["probabilities"]
    for model in (
        *map(bert_tf.load, [tmp_path / "adapter", tmp_path / "merged"]),
        keras.models.load_model(tmp_path / "model.keras"),
    ):
        np.testing.assert_allclose(model.predict(TEXTS)["probabilities"], expected, atol=1e-5)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(TINY, num_labels=4)
    with torch.no_grad():
        ids = torch.tensor(adapted.tokenizer(TEXTS[:1])["token_ids"].numpy())
        logits = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(ids).logits
    np.testing.assert_allclose(logits.softmax(-1), expected[:1], atol=1e-5)


@pytest.mark.slow
def test_an_adapter_is_tied_to_the_weights_under_it(small, tmp_path):
    small(bert_tf.TextClassifier, labels=["a", "b"]).save_pretrained(tmp_path / "base")
    model = bert_tf.load(tmp_path / "base")
    with pytest.raises(bert_tf.InputError, match="has no adapter"):
        model.save_adapter(tmp_path / "adapter")
    model.fit(TEXTS, SIGNS, lora_rank=2, learning_rate=1e-2, verbose=0)
    with pytest.raises(bert_tf.InputError, match="holds a whole model"):
        model.save_adapter(tmp_path / "base")
    model.save_adapter(tmp_path / "adapter")
    model.save_pretrained(tmp_path / "base")
    with pytest.raises(bert_tf.InputError, match="trained on other weights"):
        bert_tf.load(tmp_path / "adapter")
    with pytest.raises(bert_tf.InputError, match="not those of a stored model"):
        model.save_adapter(tmp_path / "again")


@pytest.mark.slow
def test_frozen_layers_stay_for_that_run_only(small):
    model = small(bert_tf.TextClassifier, layers_deep=2, labels=["a", "b"])
    lower = [*model.encoder.embeddings.weights, *model.encoder.blocks[0].weights]
    upper = [model.encoder.blocks[1].expand.kernel, model.classifier.kernel]
    before = snapshot(lower + upper)
    model.fit(TEXTS, SIGNS, freeze_layers=1, learning_rate=1e-2, verbose=0)
    assert changed(lower + upper, before) == [False] * len(lower) + [True, True]
    assert all(weight.trainable for weight in lower)
    with pytest.raises(bert_tf.InputError, match="has 2 blocks"):
        model.fit(TEXTS, SIGNS, freeze_layers=3)


@pytest.mark.slow
def test_the_best_epoch_is_kept_where_later_ones_are_worse(small):
    model, targets = small(bert_tf.TextRegressor), np.arange(5.0)
    settings = {"epochs": 8, "learning_rate": 1e-2, "keep_best": "mean_squared_error", "verbose": 0}
    errors = model.fit(TEXTS, targets, validation_data=(TEXTS, targets[::-1]), **settings).history[
        "val_mean_squared_error"
    ]
    assert model.score(TEXTS, targets[::-1])["mean_squared_error"] == min(errors) < errors[-1]
    with pytest.raises(bert_tf.InputError, match="keep_best needs data"):
        model.fit(TEXTS, targets, keep_best="pearson")
    with pytest.raises(bert_tf.InputError, match="not one of this task's metrics: loss, pearson"):
        model.fit(TEXTS, targets, validation_split=0.4, keep_best="f1")
