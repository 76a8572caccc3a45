import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bert_tf
from bert_tf.pretraining import preparation
from bert_tf.pretraining.batches import RowStream, SplitCorpus, shuffled_rows, training_batches
from bert_tf.pretraining.examples import lay_out, make_examples, most_examples
from bert_tf.pretraining.prepared import PreparedCorpus, Text
from bert_tf.tokenization.template import Template

TEMPLATE = Template(start=(101,), middle=(102,), end=(102,), pad=0)


def numbered(documents):
    """From each document's sentence lengths, a text whose tokens count up from 1000."""
    lengths = np.concatenate(documents)
    numbers = np.repeat(range(len(documents)), list(map(len, documents)))
    return Text(np.arange(lengths.sum(), dtype="int32") + 1000, lengths, numbers)


@pytest.fixture(scope="module")
def text():
    draws = np.random.default_rng(0)
    return numbered([draws.integers(3, 60, draws.integers(1, 80)) for _ in range(600)])


def test_half_of_the_pairs_are_true_and_half_from_another_document(text):
    document = np.repeat(text.documents, text.lengths)
    examples = make_examples(text, TEMPLATE, 128, "next", random.Random(0))
    for (first, second), label, _ in examples:
        assert document[first[0]] == document[first[1] - 1] and document[second[0]] == document[second[1] - 1]
        assert document[first[0]] != document[second[0]] if label else first[1] == second[0]
    assert np.mean([label for _, label, _ in examples]) == pytest.approx(0.5, abs=0.015)
    lengths = [np.mean([example.length for example in examples if example.label == label]) for label in (0, 1)]
    assert lengths[0] == pytest.approx(lengths[1], rel=0.03)


def test_for_sentence_order_half_of_the_pairs_are_swapped(text):
    examples = make_examples(text, TEMPLATE, 128, "order", random.Random(0))
    assert all(spans[label][1] == spans[1 - label][0] for spans, label, _ in examples)
    assert np.mean([label for _, label, _ in examples]) == pytest.approx(0.5, abs=0.015)


@pytest.mark.parametrize("length", [128, 512])
@pytest.mark.parametrize("task", ["next", "none"])
def test_packing_fills_97_percent_of_the_slots(text, length, task):
    rows = shuffled_rows(text, TEMPLATE, length, task, 0)
    assert sum(example.length for _, row in rows for example in row) / (len(rows) * length) >= 0.97


@given(
    documents=st.lists(st.lists(st.integers(1, 70), min_size=1, max_size=6), min_size=1, max_size=5),
    length=st.integers(8, 50),
    task=st.sampled_from(["next", "order", "none"]),
)
def test_any_text_gives_well_formed_rows(tiny_tokenizer, documents, length, task):
    text = numbered(documents)
    rows = shuffled_rows(text, TEMPLATE, length, task, 0)
    grids = lay_out(rows, length, tiny_tokenizer.template)
    for row, (_, examples) in enumerate(rows):
        assert 0 < len(examples) <= most_examples(length)
        for number, example in enumerate(examples):
            parts = [[*range(start + 1000, end + 1000), 102] for start, end in example.spans]
            cells = np.flatnonzero(grids["example_ids"][row] == number + 1)
            assert min(map(len, parts)) > 1 and cells[0] == grids["starts"][row, number]
            assert grids["token_ids"][row, cells].tolist() == [101, *np.concatenate(parts)]
            assert grids["segment_ids"][row, cells].sum() == sum(map(len, parts[1:]))
    if task == "none":
        assert sorted(grids["token_ids"][grids["token_ids"] >= 1000]) == text.tokens.tolist()


def test_rows_do_not_depend_on_where_reading_starts_and_spare_held_out_documents(
    corpus_file, corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(preparation, "SHARD_CHARACTERS", 2000)
    monkeypatch.setattr("bert_tf.pretraining.batches.BLOCK_SHARDS", 2)
    bert_tf.prepare(corpus_file, tmp_path, corpus.tokenizer)
    split = SplitCorpus(prepared := PreparedCorpus(tmp_path))

    def rows(first, count):
        return lay_out(RowStream(split, TEMPLATE, 16, "next", 0).take(first, count), 16, TEMPLATE)["token_ids"]

    np.testing.assert_array_equal(rows(0, 400)[333:], rows(333, 67))
    everything = split.training(range(len(prepared.shards)))
    assert len(prepared.shards) > 2
    assert len(everything.tokens) + len(split.held_out().tokens) == prepared.tokens
    whole = SplitCorpus(corpus, at_ends=True)
    assert set(whole.held_out().documents).isdisjoint(whole.training().documents)


def test_the_last_tenth_is_long_and_a_row_is_masked_afresh_in_each_pass(corpus):
    recipe = bert_tf.PretrainingRecipe(max_steps=20, batch_size=8, sentence_task="none")
    batches = list(training_batches(SplitCorpus(corpus), corpus.tokenizer, recipe, 0).as_numpy_iterator())
    assert [features["token_ids"].shape for features, _ in batches] == [(8, 128)] * 18 + [(2, 512)] * 2
    assert len({row.tobytes() for features, _ in batches[:18] for row in features["positions"]}) == 8 * 18
    np.testing.assert_equal(
        list(training_batches(SplitCorpus(corpus), corpus.tokenizer, recipe, 0, 17).as_numpy_iterator()), batches[17:]
    )
