import numpy as np
import pytest

import bert_tf
from bert_tf.training.linear import Sample, fit_linear
from bert_tf.training.spreading import spread_labels

CLASSES = 12


def clusters(count, seed, subject=0):
    """Each class is a long, thin cloud, which three points describe badly."""
    centres, directions = np.random.default_rng(subject).normal(size=(2, CLASSES, 32))
    draws, classes = np.random.default_rng(seed), np.arange(count * CLASSES) % CLASSES
    values = 0.3 * centres[classes] + draws.uniform(-1, 1, (len(classes), 1)) * directions[classes]
    values = (values + draws.normal(0, 0.15, values.shape)).astype("float32")
    return Sample("classes", values, classes, np.ones(len(classes), "float32"))


def test_texts_of_the_same_subject_help_and_others_are_not_used():
    labelled, test = clusters(3, 1), clusters(50, 2)
    found = spread_labels(labelled, clusters(60, 3).values, CLASSES)
    heads = (fit_linear(labelled, CLASSES), found.head)
    without, helped = (np.mean(test.through(*head).values.argmax(1) == test.targets) for head in heads)
    assert found.helps and helped > without + 0.03
    assert not spread_labels(labelled, clusters(60, 3, subject=1).values, CLASSES).helps


def test_only_a_new_classifier_takes_unlabelled_texts(small, trained, sample):
    with pytest.raises(bert_tf.InputError, match="takes no unlabelled texts"):
        small(bert_tf.TextRegressor).fit(["a", "b"], [1, 2], unlabelled=["c"])
    with pytest.raises(bert_tf.InputError, match="help to fit a new head"):
        trained.merged_copy().fit(*sample, unlabelled=["c"])
