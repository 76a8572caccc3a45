import numpy as np
import pytest
import tensorflow as tf

from bert_tf.pretraining.masking import mask_tokens


def test_the_papers_shares_hold_and_special_tokens_are_spared(tiny_tokenizer):
    features = tiny_tokenizer(["word " * 100] * 400 + ["", "one"])
    masked, targets = mask_tokens(features, tiny_tokenizer, tf.constant([1, 2]))
    real, word = targets.numpy() >= 0, tiny_tokenizer.vocabulary.index("word")
    assert real.sum(axis=1).tolist() == [15] * 400 + [0, 1]
    assert set(targets.numpy()[:400].ravel()) == {word}
    shown = np.take_along_axis(masked["token_ids"].numpy(), masked["positions"].numpy(), 1)[:400]
    assert [(shown == tiny_tokenizer.mask_id).mean(), (shown == word).mean()] == pytest.approx([0.8, 0.1], abs=0.02)
    assert (masked["token_ids"] != features["token_ids"]).numpy()[:400].sum() == (shown != word).sum()
