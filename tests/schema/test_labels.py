import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bert_tf
from bert_tf.schema.labels import discover_labels, label_ids, stratified_split


def test_spellings_of_one_label_are_merged():
    assert discover_labels(["Spam", "ham ", "spam", "spam", "HAM", "ham"]) == ["ham", "spam"]
    assert discover_labels(["10", "2", 2.0, "1.0", 1, "1.000e+01"]) == ["1", "2", "10"]
    assert discover_labels(["café", "cafe\u0301", "café", "tea"]) == ["café", "tea"]


def test_integers_index_the_labels_unless_they_are_names():
    values = [1, "0", 1.0, " positive", b"NEGATIVE", True]
    assert label_ids(values, ["NEGATIVE", "POSITIVE"]).tolist() == [1, 0, 1, 1, 0, 1]
    assert label_ids([1, "4"], ["1", "2", "3", "4"]).tolist() == [0, 3]
    with pytest.raises(bert_tf.InputError, match='label "0" is not one of: 1, 2, 3, 4'):
        label_ids([0], ["1", "2", "3", "4"])


@given(sizes=st.lists(st.integers(1, 60), min_size=1, max_size=5), fraction=st.floats(0.05, 0.5))
def test_a_split_gives_each_label_its_share(sizes, fraction):
    sizes = np.array([20, *sizes])
    strata = np.repeat(np.arange(len(sizes)), sizes)
    train, held_out = stratified_split(strata, fraction, seed=0)
    assert sorted([*train, *held_out]) == list(range(len(strata)))
    assert len(held_out) == round(fraction * len(strata))
    assert set(strata[train]) == set(strata)
    assert np.abs(np.bincount(strata[held_out], minlength=len(sizes)) - fraction * sizes).max() < 3.5
