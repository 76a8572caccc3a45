import keras
import numpy as np
import pytest
import tensorflow as tf

import bert_tf
from bert_tf.modeling.layers import Dropout
from bert_tf.pretraining.batches import SplitCorpus, training_batches
from bert_tf.training.strategies import create_strategy
from tests.resources import weights_of
from tests.training.replicas import replicas

TEXTS = [f"order {index} is late " * (1 + index % 4) for index in range(13)]
WORDS = [text.split() for text in TEXTS]
EXACT = {"epochs": 2, "batch_size": 8, "precision": "float32", "seed": 0, "verbose": 0}


@pytest.mark.slow
def test_pretraining_is_the_same_however_the_batch_is_dealt(pretrainer, corpus):
    def run(count, **settings):
        with replicas(count).scope():
            model = pretrainer(batch_size=32, clip_norm=0.1, **settings)
        history = model.fit(corpus, verbose=False).history
        return model, {name: values for name, values in history.items() if name != "tokens_per_second"}

    alone, scores = run(1)
    for count, settings in [(2, {"accumulation_steps": 2}), (4, {}), (2, {"xla": True})]:
        model, found = run(count, **settings)
        np.testing.assert_allclose(weights_of(model), weights_of(alone), atol=2e-4)
        assert found == {name: pytest.approx(values, rel=1e-4) for name, values in scores.items()}

    # Under XLA each replica has one compiled call before the exchange and one after it, and no arithmetic outside.
    batch = next(iter(training_batches(SplitCorpus(corpus), corpus.tokenizer, model.recipe, 0)))
    with model.strategy.scope():
        operations = tf.function(model.train_step, autograph=False).get_concrete_function(batch).graph.get_operations()
    assert sum("_XlaMustCompile" in op.node_def.attr and op.get_attr("_XlaMustCompile") for op in operations) == 4
    assert "MatMul" not in {op.type for op in operations}


@pytest.mark.slow_except("TokenTagger")
@pytest.mark.parametrize(
    ("model_type", "settings", "data", "count", "parts"),
    [
        (bert_tf.TextClassifier, {"labels": ["a", "b"]}, (TEXTS, [0, 1] * 6 + [0]), 4, 1),
        (
            bert_tf.TokenTagger,
            {"labels": ["O", "B-X"]},
            (WORDS, [["O", "B-X"] * (len(row) // 2) for row in WORDS]),
            2,
            2,
        ),
        (bert_tf.MultipleChoice, {}, ({"context": TEXTS, "choices": [row[:5] for row in WORDS]}, [1] * 13), 1, 3),
    ],
)
def test_fine_tuning_is_the_same_with_uneven_shares_and_clips_after_summing(
    small, model_type, settings, data, count, parts
):
    def run(count, parts):
        with replicas(count).scope():
            model = small(model_type, dropout=0.0, **settings)
            # Unlike Adam, plain descent shows the size of a gradient.
            model.compile(keras.optimizers.SGD(0.5, global_clipnorm=0.1), steps_per_execution=parts)
        history = model.fit(*data, validation_data=data, accumulation_steps=parts, **EXACT).history
        return weights_of(model), history, model

    (expected, scores, _), (found, found_scores, model) = run(1, 1), run(count, parts)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert found_scores == {name: pytest.approx(values, rel=1e-4) for name, values in scores.items()}
    assert model.optimizer.iterations.numpy() == 4


@pytest.mark.slow
def test_a_model_that_was_trained_on_replicas_exports(small, tmp_path):
    with replicas(2).scope():
        model = small(bert_tf.TextRegressor)
        model.fit(TEXTS, range(13), lora_rank=2, **EXACT)
    found = bert_tf.load(model.export(tmp_path)).predict(TEXTS)["score"]
    np.testing.assert_allclose(found, model.predict(TEXTS)["score"], atol=1e-4)


def test_replicas_draw_different_dropout_masks():
    strategy = replicas(2)
    masks = strategy.run(lambda: Dropout(tf.constant([1, 2]))(tf.ones([20, 20]), 0.5))
    first, second = strategy.experimental_local_results(masks)
    assert 0.4 < np.mean(first != second) < 0.6


@pytest.mark.slow
def test_a_float16_overflow_on_one_replica_skips_the_step_on_all(small):
    with (strategy := replicas(2)).scope():
        model = small(bert_tf.TextClassifier, labels=["a", "b"])
    before, settings = weights_of(model), EXACT | {"precision": "float16", "epochs": 1, "shuffle": False}
    model.fit(TEXTS[:2], [0, 1], sample_weight=[1e-3, 1e6], **settings)
    np.testing.assert_array_equal(weights_of(model), before)
    assert list(map(float, strategy.experimental_local_results(model.optimizer.loss_scale.value))) == [2**14] * 2
    model.fit(TEXTS[:2], [0, 1], sample_weight=[1e-3, 1e-3], **settings)
    assert (weights_of(model) != before).any()


@pytest.mark.slow
def test_under_xla_the_step_has_static_shapes_and_no_strings(pretrainer, corpus):
    model = pretrainer(dropout=0.1, accumulation_steps=2, xla=True, max_steps=1, precision="bfloat16")
    model.fit(corpus, verbose=False)
    batch = next(iter(training_batches(SplitCorpus(corpus), corpus.tokenizer, model.recipe, 0)))
    function = tf.function(model.train_step, jit_compile=True, autograph=False)
    assert "<=" not in function.experimental_get_compiler_ir(batch)("hlo")  # How XLA marks a size that varies.
    graph = function.get_concrete_function(batch).graph
    assert not [output for op in graph.get_operations() for output in op.outputs if output.dtype == tf.string]


@pytest.mark.parametrize(
    ("name", "tpu", "message"),
    [("tpu", None, "go together"), ("mirrored", "local", "go together"), ("multi_worker", None, "needs TF_CONFIG")],
)
def test_no_cluster_is_looked_for_unless_it_is_named(monkeypatch, name, tpu, message):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    with pytest.raises(bert_tf.InputError, match=message):
        create_strategy(name, tpu)
