import numpy as np
import pytest
from scipy import special
from sklearn import linear_model, metrics

from bert_tf.training.linear import (
    Sample,
    best_temperature,
    best_thresholds,
    cross_validated,
    fit_linear,
    resting_logits,
)


def unit_rows(count, size=12):
    values = np.random.default_rng(0).normal(0.3, size=(count, size)).astype("float32")
    return values / np.linalg.norm(values, axis=1, keepdims=True)


def sample(distribution, values, targets, weights=None):
    return Sample(distribution, values, targets, np.ones(len(values)) if weights is None else weights)


def test_a_fitted_head_is_scikit_learns_regression():
    x, weights = unit_rows(90), np.tile([0.5, 1.5], 45)
    classes, flags, values = x[:, :3].argmax(1), (x[:, :2] > 0).astype("float32"), x[:, 0] * 3 + 1
    logistic = linear_model.LogisticRegression(alpha=0.1, tol=1e-8, max_iter=1000)

    def outputs(distribution, targets, count):
        rows = sample(distribution, x, targets, weights)
        return rows.through(*fit_linear(rows, count)).values

    expected = logistic.fit(x, classes, weights).predict_proba(x)
    np.testing.assert_allclose(special.softmax(outputs("classes", classes, 3), 1), expected, atol=3e-3)
    expected = np.stack([logistic.fit(x, column, weights).predict_proba(x)[:, 1] for column in flags.T], 1)
    np.testing.assert_allclose(special.expit(outputs("flags", flags, 2)), expected, atol=3e-3)
    expected = linear_model.Ridge().fit(x, values, weights).predict(x)
    np.testing.assert_allclose(outputs("value", values, 1)[:, 0], expected, atol=3e-3)


def test_cross_validation_cannot_learn_random_labels():
    rows = sample("classes", unit_rows(61, 200), np.array([0, 1] * 30 + [2]))
    assert (rows.through(*fit_linear(rows, 3)).values.argmax(1) == rows.targets).mean() > 0.95
    unseen = cross_validated(rows, 3)
    assert len(unseen.targets) == 60 and (unseen.values.argmax(1) == unseen.targets).mean() < 0.7


@pytest.mark.parametrize("temperature", [0.4, 1, 3])
def test_the_temperature_is_the_one_that_the_labels_were_drawn_with(temperature):
    chance = np.random.default_rng(0)
    logits = chance.normal(0, 2, (5000, 4))
    classes = (logits + chance.gumbel(size=logits.shape)).argmax(1)
    flags = chance.random(logits.shape) < special.expit(logits)
    for distribution, targets in (("classes", classes), ("flags", flags)):
        found = best_temperature(sample(distribution, logits * temperature, targets))
        assert found == pytest.approx(temperature, rel=0.05)


def test_logits_that_say_nothing_of_rare_flags_are_drawn_to_the_flags_frequencies():
    chance = np.random.default_rng(0)
    flags = chance.random((300, 20)) < 0.05
    resting = resting_logits("flags", lambda: flags)
    logits = resting + chance.normal(0, 1.5, flags.shape)
    tempered = (logits - resting) / best_temperature(sample("flags", logits, flags), resting) + resting
    assert special.expit(logits).max() > 0.8 and special.expit(tempered).max() < 0.2


def test_a_few_rows_that_are_all_right_do_not_make_it_certain():
    temperature = best_temperature(sample("classes", np.tile([7.0, 0], (48, 1)), np.zeros(48, int)))
    assert special.expit(7 / temperature) == pytest.approx(49 / 50, abs=0.015)


def test_an_added_class_does_not_claim_rows_that_are_like_none():
    classes = np.repeat(np.arange(4), 16)
    rows = sample("classes", np.eye(8, dtype="float32")[classes], classes)
    stored = np.eye(8, 4) * [9, 9, 9, 0]
    kernel, bias = fit_linear(rows, 4, rows.values @ stored, np.arange(4) == 3)
    answers = special.softmax(np.eye(8) @ (stored + kernel) + bias, 1)
    assert answers[:4].argmax(1).tolist() == [0, 1, 2, 3] and answers[7, 3] < 0.3


def test_a_rare_label_gets_a_lower_threshold_and_a_better_f1():
    chance = np.random.default_rng(0)
    logits = chance.normal([1, -3], 1.5, (4000, 2))
    true = chance.random(logits.shape) < special.expit(logits)
    common, rare = best_thresholds(sample("flags", logits[:2000], true[:2000]))
    before, after = (metrics.f1_score(true[2000:, 1], special.expit(logits[2000:, 1]) >= at) for at in (0.5, rare))
    assert rare < common < 0.5 and after > before + 0.1
