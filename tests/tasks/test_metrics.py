import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from bert_tf.tasks.metrics import classification_metrics


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(labels=st.integers(2, 5), data=st.data())
def test_metrics_equal_scikit_learns(labels, data):
    label = st.integers(0, labels - 1)
    true, predicted = np.array(data.draw(st.lists(st.tuples(label, label), min_size=1, max_size=30))).T
    assert classification_metrics(true, predicted, labels) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(true, predicted),
            "f1": metrics.f1_score(true, predicted, average="binary" if labels == 2 else "macro", zero_division=0),
            "matthews": metrics.matthews_corrcoef(true, predicted),
            "examples": len(true),
        }
    )
