import itertools

import numpy as np
import pytest
import tensorflow as tf

from bert_tf.training.masking import mask_tokens


def test_the_papers_shares_hold_and_special_tokens_are_spared(tiny_tokenizer):
    features = tiny_tokenizer(["word " * 100] * 400 + ["", "one"])
    masked, targets = mask_tokens(features, tiny_tokenizer, tf.constant([1, 2]))
    real, word = targets.numpy() >= 0, tiny_tokenizer.vocabulary.index("word")
    assert real.sum(axis=1).tolist() == [15] * 400 + [0, 1]
    assert set(targets.numpy()[:400].ravel()) == {word}
    shown = np.take_along_axis(masked["token_ids"].numpy(), masked["positions"].numpy(), 1)[:400]
    assert [(shown == tiny_tokenizer.mask_id).mean(), (shown == word).mean()] == pytest.approx([0.8, 0.1], abs=0.02)
    assert (masked["token_ids"] != features["token_ids"]).numpy()[:400].sum() == (shown != word).sum()


def drawn(tokenizer, text, **settings):
    """Which of each row's tokens are targets, and which of them show as [MASK]."""
    masked, targets = mask_tokens(tokenizer([text] * 200), tokenizer, tf.constant([1, 2]), **settings)
    chosen = np.zeros(masked["token_ids"].shape, bool)
    chosen[np.nonzero(targets >= 0)[0], masked["positions"][targets >= 0]] = True
    return chosen[:, 1:-1], masked["token_ids"].numpy()[:, 1:-1] == tokenizer.mask_id


def test_another_share_is_kept_to(tiny_tokenizer):
    assert drawn(tiny_tokenizer, "word " * 100, share=0.4)[0].sum(axis=1).tolist() == [40] * 200


@pytest.mark.parametrize("unit", ["word", "span"])
def test_no_word_is_masked_in_part(tiny_tokenizer, unit):
    chosen, _ = drawn(tiny_tokenizer, "unaffable cat " * 100, unit=unit)  # una ##ffa ##ble cat
    assert set(chosen.reshape(200, 100, 4)[..., :3].sum(axis=-1).ravel()) == {0, 3}
    assert chosen.mean() == pytest.approx(0.15, abs=0.004)


def test_spans_have_spanberts_lengths_and_are_replaced_as_one(tiny_tokenizer):
    chosen, hidden = drawn(tiny_tokenizer, "word " * 500, unit="span")
    runs = [len(list(run)) for row in chosen for is_chosen, run in itertools.groupby(row) if is_chosen]
    # Spans have a mean of 3.8 words, and 15% of them run into the next.
    assert np.mean(runs) == pytest.approx(3.8 / 0.85, abs=0.25)
    assert hidden[chosen].mean() == pytest.approx(0.8, abs=0.03)
    assert (hidden[:, 1:] == hidden[:, :-1])[chosen[:, 1:] & chosen[:, :-1]].mean() > 0.95
