import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bert_tf
from bert_tf.modeling.config import BertConfig
from bert_tf.pretraining.batches import Mixture, SplitCorpus, training_batches
from bert_tf.pretraining.planning import CorpusProfile, Start, settled
from bert_tf.pretraining.prepared import PreparedCorpus
from bert_tf.pretraining.recipe import resolved

WORDS = "the a of and in to was is for on as by with he that at from his it an".split()  # noqa: SIM905


def tickets(count, words=WORDS):
    draws = random.Random(count)
    return [" ".join(draws.choices(words, k=draws.randint(4, 24))) for _ in range(count)]


@pytest.fixture
def prepared(corpus, tmp_path):
    def make(lines, name="tickets"):
        (file := tmp_path / f"{name}.txt").write_text("\n".join(lines))
        bert_tf.prepare(file, tmp_path / name, corpus.tokenizer)
        return PreparedCorpus(tmp_path / name)

    return make


def plan(corpus, name, is_embedder=False, **changes):
    profile = CorpusProfile(Mixture([SplitCorpus(corpus)]), corpus.tokenizer)
    return settled(resolved(name, changes), profile, Start(BertConfig(), name != "scratch", is_embedder), {})


def test_held_out_documents_come_from_everywhere_and_have_no_copy_in_training(prepared):
    split = SplitCorpus(prepared(tickets(400) * 2 + ["the the"] * 300))
    held_out = split.held_out()
    assert len(set(held_out.passages())) == len(held_out.passages()) > 30
    assert set(held_out.passages()).isdisjoint(split.training().passages())
    assert min(np.histogram(held_out.documents, 4, (0, 400))[0]) > 3
    assert split.sizes.sum() == len(split.training().tokens)


def test_one_long_document_gives_passages_from_all_through_it(prepared):
    split = SplitCorpus(corpus := prepared([". ".join(tickets(400))]))
    assert len(split.held_out().tokens) == pytest.approx(corpus.tokens / 10, rel=0.15)
    assert len(split.held_out().tokens) + len(split.training().tokens) == corpus.tokens


def test_only_documents_of_several_sentences_get_a_sentence_task(prepared, corpus):
    short = prepared(tickets(400))
    assert [plan(each, "adapt").pair_task for each in (short, corpus)] == ["none", "next"]
    assert plan(short, "adapt", sentence_task="order").pair_task == "order"
    assert plan(short, "domain") == bert_tf.PretrainingRecipe.from_file("domain")
    assert [plan(short, "adapt", is_embedder).anchor_weight > 0 for is_embedder in (False, True)] == [False, True]


def test_epochs_are_passes_over_the_texts_tokens(prepared):
    corpus = prepared(tickets(400))
    recipe, split = plan(corpus, "scratch", epochs=3), SplitCorpus(corpus)
    batches = training_batches(split, corpus.tokenizer, recipe, 0).as_numpy_iterator()
    read = sum(each["padding_mask"].sum() - 2 * each["example_ids"].max(1).sum() for each, _ in batches)
    assert read / split.sizes.sum() == pytest.approx(3, abs=0.1)


def test_corpora_get_rows_by_their_weights_and_not_their_sizes(prepared):
    small, large = prepared(tickets(50, WORDS[:2]), "small"), prepared(tickets(500, WORDS[2:8]), "large")
    mixture = Mixture([SplitCorpus(small), SplitCorpus(large)], [3, 1])
    recipe = bert_tf.PretrainingRecipe(max_steps=8, batch_size=5, max_length=32, objective="left_to_right")
    batches = training_batches(mixture, small.tokenizer, recipe, 0).as_numpy_iterator()
    first_tokens = np.concatenate([features["token_ids"][:, 1] for features, _ in batches])
    assert np.isin(first_tokens, mixture.parts[0].training().tokens).sum() == 30


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5), st.integers(0, 10**9))
def test_each_next_row_comes_from_exactly_one_corpus(weights, rows):
    mixture = Mixture([], weights)
    assert sorted(np.subtract(*map(mixture.rows_of_each, (rows + 1, rows)))) == [0] * (len(weights) - 1) + [1]


def test_a_run_that_overfits_stops_keeps_its_best_and_can_be_extended(prepared, size_file, tmp_path, caplog):
    caplog.set_level("INFO", "bert_tf")
    corpus = prepared(tickets(60))
    model = bert_tf.Pretrainer.from_scratch(corpus.tokenizer, size=str(size_file), xla=False, seed=0)
    history = model.fit(corpus, max_steps=400, evaluation_steps=4, learning_rate=0.3, verbose=False).history
    curve = history["val_perplexity"]
    assert np.argmin(curve) == len(curve) - 4
    assert model.outcome.after["perplexity"] == min(curve) < model.outcome.before["perplexity"]
    assert "nsp_loss" not in history
    assert "[MASK]" in caplog.text

    model.save_pretrained(tmp_path / "first")
    longer = bert_tf.Pretrainer.from_pretrained(tmp_path / "first")
    longer.fit(corpus, max_steps=1, verbose=False)
    assert longer.outcome.before["perplexity"] == pytest.approx(min(curve), rel=1e-4)
    assert longer.optimizer.recipe.learning_rate == 0.3
