import itertools

import numpy as np
import pytest
import tensorflow as tf
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import bert_tf
from bert_tf.hub import locate
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source
from bert_tf.schema.qa import find_gold
from bert_tf.tokenization.template import Stride
from bert_tf.tokenization.windows import QuestionWindows, cut_spans, cut_windows
from tests.resources import SQUAD, shared


@pytest.fixture(scope="module")
def published():
    return bert_tf.load(SQUAD)


@given(counts=st.lists(st.integers(0, 40), max_size=4), room=st.integers(1, 12), share=st.floats(0, 0.5))
def test_each_piece_is_owned_by_one_window_that_holds_it(counts, room, share):
    row, windows = cut_windows(tf.constant([0, *itertools.accumulate(counts)]), Stride(room, int(room * share)))
    row, first, count, owned_from, owned_to = (values.numpy() for values in (row, *windows))
    owned = [piece for window in zip(first + owned_from, first + owned_to, strict=True) for piece in range(*window)]
    assert owned == list(range(sum(counts)))
    assert set(row) == set(range(len(counts)))
    assert (owned_to <= count).all() and (count <= room).all()


def test_the_best_span_is_the_one_that_a_full_search_of_transformers_logits_finds(published):
    question = "Who built the last bridge?"
    context = "The river floods each spring, and the town has many mills. " * 45 + "Ada Byron built the last bridge."
    tokenizer = tokenizers.Tokenizer.from_file(str(locate(SQUAD) / "tokenizer.json"))
    tokenizer.enable_truncation(384, stride=128, strategy="only_second")
    first, peer, spans = (
        tokenizer.encode(question, context),
        transformers.AutoModelForQuestionAnswering.from_pretrained(SQUAD),
        [],
    )
    for window in (first, *first.overflowing):
        with torch.no_grad():
            starts, ends = (logits[0].tolist() for logits in peer(torch.tensor([window.ids]))[:2])
        inside = [column for column, segment in enumerate(window.sequence_ids) if segment == 1]
        spans += [
            (starts[a] + ends[b], window.offsets[a][0], window.offsets[b][1], starts[0] + ends[0])
            for a, b in itertools.product(inside, inside)
            if 0 <= b - a < 30
        ]
    [row], (score, start, end, _) = published.predict_rows((question, context)), max(spans)
    assert first.overflowing
    assert (row["answer"], row["start"], row["end"]) == ("Ada Byron", start, end)
    assert row["no_answer_margin"] == pytest.approx(min(span[3] for span in spans) - score, abs=1e-3)


@pytest.mark.slow
def test_an_answer_in_the_third_window_of_a_passage_without_spaces_is_learnt_tight(small):
    model = small(bert_tf.QuestionAnswerer, max_length=32)
    context = "😀" + "山水" * 22 + "北京" + "山水" * 10
    model.fit([("where", context)], ["北京"], epochs=60, learning_rate=1e-2, precision="float32", verbose=0)
    [row] = model.predict_rows([("where", context)])
    assert (row["answer"], row["start"], row["end"]) == ("北京", 45, 47)


@pytest.mark.parametrize("language", ["zh", "ar", "de"])
def test_answers_are_slices_of_real_contexts(small, language):
    rows = list(read_examples("qa", Source(shared(f"data/xquad/xquad.{language}.json"))))[::10]
    answers = small(bert_tf.QuestionAnswerer).predict_rows([row.texts for row in rows])
    for row, found in zip(rows, answers, strict=True):
        assert found["answer"] == row.texts[1][found["start"] : found["end"]] != ""


@settings(max_examples=30)
@given(before=st.integers(0, 60), size=st.integers(1, 4), after=st.integers(0, 30))
def test_a_window_that_holds_the_answer_points_at_it(tiny_tokenizer, before, size, after):
    context = "😀 " + "no " * before + "yes " * size + "no " * after
    start = context.index("yes")
    cut = QuestionWindows(tiny_tokenizer, tf.constant(["", "why so"]), tf.constant(["yes", context]), 24)
    columns = cut.columns(tf.constant([-1, start]), tf.constant([-1, start + 4 * size - 1])).numpy()
    is_answer = cut.features["token_ids"].numpy()[1:] == tiny_tokenizer.vocabulary.index("yes")
    expected = [np.flatnonzero(row)[[0, -1]].tolist() if row.sum() == size else [0, 0] for row in is_answer]
    assert columns.tolist() == [[0, 0], *expected]
    assert columns.any()


def test_a_span_takes_in_the_marks_that_follow_it():
    spans, end = cut_spans(
        tf.constant(["x", "😀 cafe\u0301\u0323 b"]), tf.constant([1, 0]), tf.constant([2, 0]), tf.constant([6, 0])
    )
    assert ([span.decode() for span in spans.numpy()], end.numpy().tolist()) == (["cafe\u0301\u0323", ""], [8, 0])


def test_half_a_surrogate_pair_shifts_no_offset(published):
    context = "\ud83d The Seine flows through Paris."
    [row] = published.predict_rows([("Where does the Seine flow?", context)])
    assert context[row["start"] : row["end"]] == "Paris"


def test_the_threshold_is_the_best_on_dev_and_is_stored(small, tmp_path):
    model = small(bert_tf.QuestionAnswerer)
    rows = [(f"which {number}", f"it is {number * 7} or none") for number in range(30)]
    answers = model.predict(rows)
    is_low = answers["no_answer_margin"] < np.median(answers["no_answer_margin"])
    golds = [
        answer if low != (row % 7 == 0) else None
        for row, (answer, low) in enumerate(zip(answers["answer"], is_low, strict=True))
    ]
    tried = []
    for model.no_answer_threshold in answers["no_answer_margin"]:
        tried.append(model.score(rows, golds)["f1"])
    assert model.tune_threshold(rows, golds)["f1"] == max(tried) > min(tried)
    model.save_pretrained(tmp_path)
    reloaded = bert_tf.load(tmp_path)
    assert reloaded.score(rows, golds)["f1"] == max(tried)
    found = reloaded.predict(rows)
    assert set(found["start"][found["answer"] == ""]) == set(found["end"][found["answer"] == ""]) == {0}


@pytest.mark.slow
def test_a_context_of_100_000_words_is_read_to_its_end(small):
    model = small(bert_tf.QuestionAnswerer, max_length=64)
    model.fit(
        [("q", "hay " * size + "needle" + " hay" * 5) for size in range(0, 56, 2)],
        ["needle"] * 28,
        epochs=30,
        learning_rate=1e-2,
        verbose=0,
    )
    assert model.predict([("q", "hay " * 100_000 + "needle hay")])["start"].tolist() == [400_000]


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ("art", (["art"], 9, 12)),
        ({"text": ["art", "an art"], "answer_start": [17, 6]}, (["art", "an art"], 17, 20)),
        ([{"text": "art", "answer_start": 2}], (["art"], 2, 5)),
        (float("nan"), ([], -1, -1)),
        ({"text": [], "answer_start": []}, ([], -1, -1)),
    ],
)
def test_answers_are_found_in_each_form(answers, expected):
    assert find_gold("start an art, an art", answers) == expected


def test_an_answer_that_is_not_in_its_context_is_refused(small):
    with pytest.raises(bert_tf.InputError, match='row 1: the answer "Rome" is not in the context'):
        small(bert_tf.QuestionAnswerer).fit([("a", "Rome"), ("b", "Paris")], ["Rome", "Rome"])
