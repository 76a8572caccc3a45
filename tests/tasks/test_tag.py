import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import transformers
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics import f1_score, precision_score, recall_score
from seqeval.metrics.sequence_labeling import get_entities

import bert_tf
from bert_tf.readers.entities import find_entities, retag
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source
from bert_tf.tasks.tag import group_entities
from tests.resources import NER, shared, weights_of

BIO = ["O", "B-A", "I-A", "B-x-y", "I-x-y"]
BIOES = [*BIO, "E-A", "S-A", "E-x-y", "S-x-y"]
ROWS = st.lists(st.lists(st.sampled_from(BIOES), max_size=8), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def published():
    return bert_tf.load(NER)


@given(ROWS)
def test_entities_equal_seqevals_in_python_and_in_the_graph(rows):
    expected = [get_entities(row) for row in rows]
    assert list(map(find_entities, rows)) == expected
    places = tf.constant([word for row in rows for word in range(len(row))], tf.int32)
    tags = tf.constant([BIOES.index(tag) for row in rows for tag in row], tf.int32)
    words = {"tag": tags, "score": tf.ones_like(tags, tf.float32), "start": places, "end": places + 1}
    found = group_entities(BIOES, tf.constant(["abcdefgh"] * len(rows)), tf.constant(list(map(len, rows))), words)
    for row, entities in enumerate(expected):
        columns = (found[name][row, : found["count"][row]].numpy().tolist() for name in ("type", "start", "end"))
        assert [(kind.decode(), start, end - 1) for kind, start, end in zip(*columns, strict=True)] == entities


@given(ROWS, st.sampled_from([None, BIO, BIOES]))
def test_another_scheme_keeps_the_entities(rows, labels):
    for row in rows:
        assert find_entities(retag(row, labels)) == find_entities(row)
        assert set(retag(row, labels)) <= set(labels or BIO)


def test_plain_tags_stand_alone():
    assert retag(["NN", "NN", "-LRB-", "IN"]) == ["NN", "NN", "-LRB-", "IN"]
    assert find_entities(["NN", "NN"]) == [("NN", 0, 0), ("NN", 1, 1)]


def test_scores_equal_seqevals(small):
    model, random = small(bert_tf.TokenTagger, labels=BIO), np.random.default_rng(0)
    words = [random.choice(["Ada", "unaffable", "U.S.", "in", "好"], size).tolist() for size in range(1, 30)]
    true = [random.choice(BIO, len(row)).tolist() for row in words]
    predicted, scores = [row["tags"] for row in model.predict_rows(words)], model.score(words, true)
    assert 0 < scores["f1"] < 1
    for name, peer in (("f1", f1_score), ("precision", precision_score), ("recall", recall_score)):
        assert scores[name] == pytest.approx(peer(true, predicted))


def test_every_word_of_a_long_row_is_tagged_and_is_a_target_once(small):
    model = small(bert_tf.TokenTagger, labels=BIO, max_length=128)
    words, tags = ["unaffable", "\u200b", "U.S.", "in", ""] * 60, ["B-A", "O", "B-x-y", "O", "O"] * 60
    [row] = model.predict_rows([words])
    assert len(row["tags"]) == row["count"] == 300
    assert set(row["tags"]) <= set(BIO)
    batches = model.token_batches(model.task.labelled([words], [tags]), 2, None)
    targets = np.concatenate([targets.numpy().ravel() for _, targets in batches])
    # The three further words that BERT finds in "U.S." continue its tag.
    assert [BIO[at] for at in targets[targets >= 0]] == ["B-A", "O", "B-x-y", *["I-x-y"] * 3, "O", "O"] * 60


def test_an_entity_is_its_slice_of_the_text_to_the_end_of_a_long_one(published):
    texts = [
        "😀😀 Angela Merkel visited 北京 and Paris.",
        "مرحبا Zoe\u0308 Smith",
        "It rained. " * 200 + "Then Angela Merkel left Rome.",
    ]
    rows = list(published.predict_rows([{"text": text} for text in texts]))
    for text, row in zip(texts, rows, strict=True):
        assert row["entity"] == [text[start:end] for start, end in zip(row["start"], row["end"], strict=True)]
    assert {"Angela Merkel", "Paris"} <= set(rows[0]["entity"])
    # After so much repetition this model starts a second entity at "Merkel", in transformers too.
    assert (" ".join(rows[2]["entity"]), rows[2]["type"][-1]) == ("Angela Merkel Rome", "LOC")


def test_the_tags_of_real_words_are_those_of_transformers_first_pieces(published):
    rows = [row.texts for row in read_examples("tag", Source(shared("data/conll2003/eng.testb")))][::200]
    tokenizer, peer = (
        transformers.AutoTokenizer.from_pretrained(NER),
        transformers.AutoModelForTokenClassification.from_pretrained(NER),
    )
    for words, found in zip(rows, published.predict_rows(rows), strict=True):
        tokens = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        best = peer(**tokens).logits[0].argmax(-1).tolist()
        assert found["tags"] == [published.labels[best[tokens.word_ids().index(word)]] for word in range(len(words))]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([["a"], ["b", "c"]], [["O"], ["O"]], "row 1: there are 2 words, but 1 tags"),
        ([["a", "b"], ["c"]], [["O", "O"], ["B-Z"]], 'row 1: label "B-Z" is not one of'),
        (["a b"], [["O", "O"]], "as a list of words"),
        ([["a"], "b"], [["O"], ["O"]], "row 1: words must be a list of strings"),
    ],
)
def test_bad_rows_are_named(small, x, y, message):
    with pytest.raises(bert_tf.InputError, match=message):
        small(bert_tf.TokenTagger, labels=BIO).fit(x, y)


@pytest.mark.slow
def test_spans_train_the_weights_that_their_words_and_tags_do(small):
    texts, spans = ["Ada left New York", "It rains"], [[(0, 3, "A"), {"start": 9, "end": 17, "label": "x-y"}], []]
    from_spans, from_words = (small(bert_tf.TokenTagger, labels=BIO) for _ in range(2))
    from_spans.fit(texts, spans, epochs=2, seed=0, verbose=0)
    from_words.fit(
        [text.split() for text in texts], [["B-A", "O", "B-x-y", "I-x-y"], ["O", "O"]], epochs=2, seed=0, verbose=0
    )
    np.testing.assert_array_equal(weights_of(from_spans), weights_of(from_words))


@pytest.mark.slow
def test_a_span_inside_a_word_is_widened_for_training_and_counted(small, caplog):
    small(bert_tf.TokenTagger, labels=BIO).fit(["Parisians left Rome"], [[(0, 5, "A"), (15, 19, "A")]], verbose=0)
    assert '1 of 2 spans had to be widened to the edges of words, such as "Paris" to "Parisians"' in caplog.text


def test_a_report_on_spans_compares_their_exact_offsets(published):
    report = published.report(["  Angela Merkel visited Paris."], [[(2, 15, "PER"), (24, 28, "LOC")]])
    assert (report.metrics["precision"], report.metrics["recall"]) == (0.5, 0.5)
    assert report.mistakes[0][:3] == (0, ["LOC: Pari"], ["LOC: Paris"])


def test_a_dataframes_other_columns_are_named(published, caplog):
    published.predict(pd.DataFrame({"text": ["In Rome"], "title": ["A trip"]}))
    assert "Ignored: title" in caplog.text
