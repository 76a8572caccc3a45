import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import bert_tf
from bert_tf.training.optimizer import RecipeOptimizer, WarmupLinearDecay
from tests.resources import TINY


def test_the_rate_rises_to_its_peak_and_falls_to_zero():
    schedule = WarmupLinearDecay(8.0, warmup_steps=2, total_steps=6)
    assert [float(schedule(step)) for step in range(8)] == [4, 8, 8, 6, 4, 2, 0, 0]


def test_updates_match_keras_adamw_after_pytorchs_clipping():
    random = np.random.default_rng(0)
    start = [random.normal(size=shape).astype("float32") for shape in ((6, 4), (4,))]
    ours, theirs = ([keras.Variable(values) for values in start] for _ in range(2))
    optimizer = RecipeOptimizer(bert_tf.Recipe(learning_rate=0.1, weight_decay=0.2), total_steps=10)
    reference = keras.optimizers.AdamW(WarmupLinearDecay(0.1, 1, 10), weight_decay=0.2, epsilon=1e-6)
    reference.exclude_from_weight_decay([theirs[1]])
    for scale in (10, 0.01, 3):
        # Row 2 comes twice, as a repeated token does.
        rows = tf.IndexedSlices(tf.constant(random.normal(size=(3, 4)) * scale, "float32"), [2, 0, 2], [6, 4])
        gradients = [rows, tf.constant(random.normal(size=4) * scale, "float32")]
        optimizer.apply(gradients, ours)

        parameters = [torch.zeros(values.shape) for values in start]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = torch.tensor(tf.convert_to_tensor(gradient).numpy())
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        reference.apply([tf.constant(parameter.grad.numpy()) for parameter in parameters], theirs)
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5)


def test_only_kernels_and_embeddings_decay():
    weights = bert_tf.BertEncoder.from_pretrained(TINY).trainable_weights
    before = [weight.numpy() for weight in weights]
    RecipeOptimizer(bert_tf.Recipe(learning_rate=1.0), total_steps=1).apply(list(map(tf.zeros_like, weights)), weights)
    for weight, old in zip(weights, before, strict=True):
        np.testing.assert_allclose(weight.numpy(), old * (0.99 if weight.name in ("kernel", "table") else 1), rtol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lerning_rate = 1e-4", 'unknown setting "lerning_rate"'),
        ('epochs = "3"', "epochs must be of type int"),
        ("batch_size = 0", "batch_size must be positive"),
        ("epochs: 3", "not a UTF-8 TOML file"),
    ],
)
def test_a_bad_recipe_file_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "recipe.toml").write_text(content)
    with pytest.raises(bert_tf.InputError, match=rf"recipe\.toml.*{message}"):
        bert_tf.Recipe.from_file(tmp_path / "recipe.toml")


def test_lamb_matches_keras_on_matrices_and_adam_on_vectors():
    random = np.random.default_rng(0)
    start = [random.normal(size=shape).astype("float32") for shape in ((6, 4), (4,))]
    ours, theirs = ([keras.Variable(values) for values in start] for _ in range(2))
    recipe = bert_tf.Recipe(optimizer="lamb", learning_rate=0.1, weight_decay=0, clip_norm=1e6)
    optimizer, schedule = RecipeOptimizer(recipe, total_steps=10), WarmupLinearDecay(0.1, 1, 10)
    references = [kind(schedule, epsilon=1e-6) for kind in (keras.optimizers.Lamb, keras.optimizers.Adam)]
    for _ in range(3):
        optimizer.apply(gradients := [tf.constant(100 * random.normal(size=x.shape), "float32") for x in start], ours)
        for reference, gradient, variable in zip(references, gradients, theirs, strict=True):
            reference.apply([gradient], [variable])
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-4)
