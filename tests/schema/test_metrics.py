import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics
from torchmetrics.functional.text import squad

from bert_tf.schema.classify import classification_metrics
from bert_tf.schema.metrics import correlations
from bert_tf.schema.qa import answer_scores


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


@pytest.mark.filterwarnings("ignore::scipy.stats.ConstantInputWarning")
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(-40, 40)), min_size=2, max_size=30))
def test_correlations_equal_scipys_with_ties(pairs):
    true, predicted = np.array(pairs).T / 4
    expected = {"pearson": stats.pearsonr(true, predicted)[0], "spearman": stats.spearmanr(true, predicted)[0]}
    assert correlations(true, predicted) == pytest.approx({name: np.nan_to_num(r) for name, r in expected.items()})


PHRASES = st.lists(st.sampled_from(["The", "a", "an", "cat", "Cat.", "cats", "-", "é", "U.S.", "the-cat"]), max_size=4)


@given(answer=PHRASES.map(" ".join), accepted=st.lists(PHRASES.map(" ".join).map("{} dog".format), max_size=3))
def test_answer_scores_equal_torchmetrics_squad_scores(answer, accepted):
    answer += " dog" * (len(answer) % 2)
    expected = squad({"prediction_text": answer, "id": "0"}, {"answers": {"text": accepted or [""]}, "id": "0"})
    assert answer_scores(answer, accepted) == pytest.approx(
        [float(expected[name]) / 100 for name in ("exact_match", "f1")]
    )
