import pytest

import bert_tf

THAI = "สวัสดีครับ"  # One [UNK] to an English vocabulary.


@pytest.mark.slow_except("TextClassifier")
@pytest.mark.parametrize(
    ("model_type", "settings", "x", "y"),
    [
        (bert_tf.TextClassifier, {"labels": ["a", "b"]}, [f"{THAI} {THAI}", f"{THAI} late"], ["a", "b"]),
        (bert_tf.TokenTagger, {"labels": ["O", "X"]}, [[THAI, THAI], [THAI, "late"]], [["O", "X"], ["X", "O"]]),
    ],
)
@pytest.mark.parametrize("steps_per_epoch", [None, 1])
def test_text_that_is_mostly_unknown_is_refused_with_the_share(small, model_type, settings, x, y, steps_per_epoch):
    with pytest.raises(bert_tf.InputError, match=r"75% of the tokens .* \(3 of 4\).*multilingual"):
        small(model_type, **settings).fit(x, y, steps_per_epoch=steps_per_epoch)


@pytest.mark.slow
def test_a_notable_share_is_reported(small, caplog):
    texts = ["my order is very late", f"where is my order {THAI}"]
    small(bert_tf.TextClassifier, labels=["a", "b"]).fit(texts, ["a", "b"], max_steps=1, verbose=0)
    assert "10% of the tokens of the training text are [UNK] (1 of 10)" in caplog.text
