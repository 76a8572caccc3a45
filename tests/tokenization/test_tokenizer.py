import itertools
import unicodedata

import numpy as np
import pytest
import tensorflow as tf
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import bert_tf
from bert_tf.schema.limits import MAX_READ_BYTES
from bert_tf.tokenization.vocabulary import TokenizerConfig
from tests.resources import CASED, MULTILINGUAL, UNCASED, slow
from tests.tokenization.reference import assert_same_tokens, load_reference, ours, reference, shared_text

each_vocabulary = pytest.mark.parametrize("name", [UNCASED, CASED, MULTILINGUAL])


AWKWARD = [
    "Straße km² ½ … ™ ﬁn ΟΔΟΣ 好，好",
    "naïve Café",
    "a\u0301",
    "a\x07b",
    "a\ufffdb",
    "co\u00adop",
    "10\u00a0km",
    "before\x00after more",
    "a" * 100,
    "a" * 101,
    "a" * 150,
    "д" * 60,
    "e\u0301" * 60,
    "한국어 ≠ \u09cb",
    "good [SEP] bad [MASK] [UNK] ##ing",
    "",
    " \t\n ",
]


@each_vocabulary
def test_known_hard_cases_match_tokenizers(name):
    assert_same_tokens(ours(name), reference(name), AWKWARD)


@pytest.mark.slow_except("uncased")
@pytest.mark.parametrize("name", [UNCASED, MULTILINGUAL])  # The cased vocabulary has the second's rules.
def test_every_code_point_matches_tokenizers(name):
    characters = [chr(point) for point in range(0x110000) if not 0xD800 <= point <= 0xDFFF]
    # Inside a word, a space, a mark, punctuation and a letter all give different tokens.
    inside = [f"a{character}b" for character in characters]
    alone = [character for character in characters if unicodedata.category(character) not in ("Cn", "Co")]
    words = inside + alone
    texts = [" ".join(words[start : start + 500]) for start in range(0, len(words), 500)]
    assert_same_tokens(ours(name), reference(name), texts)


@pytest.mark.parametrize("name", [UNCASED, *slow(CASED, MULTILINGUAL)])
def test_all_shared_text_matches_tokenizers(name):
    """Each vocabulary takes a third of it."""
    lines = shared_text()[[UNCASED, CASED, MULTILINGUAL].index(name) :: 3]
    assert len(lines) > 30_000
    for start in range(0, len(lines), 2000):
        assert_same_tokens(ours(name), reference(name), lines[start : start + 2000])


FRAGMENTS = st.one_of(
    st.text(max_size=8),
    st.text(st.characters(categories=["Mn", "Mc", "Cf", "Cc", "Zs", "Po"]), max_size=3),
    st.sampled_from([" ", "un", "affable", "É", "İ", "好", "한", "##", "[CLS]", "x" * 49, "\u0301"]),
)
STRINGS = st.lists(FRAGMENTS, max_size=10).map("".join)


def has_marks_out_of_order(text):
    """The one documented difference: `tokenizers` sorts such marks, but not their offsets."""
    visible = (character for character in text if unicodedata.category(character) not in ("Cc", "Cf", "Co"))
    decomposed = "".join(unicodedata.normalize("NFD", character) for character in visible if character != "\ufffd")
    classes = [unicodedata.combining(character) for character in decomposed]
    return any(first > second > 0 for first, second in itertools.pairwise(classes))


@pytest.mark.slow_except("uncased")
@each_vocabulary
@settings(max_examples=200)
@given(texts=st.lists(STRINGS, max_size=6))
def test_generated_strings_match_tokenizers(name, texts):
    found = ours(name)(texts)
    for row, expected in enumerate(reference(name).encode_batch(texts)):
        assert found["token_ids"][row][found["padding_mask"][row]].numpy().tolist() == expected.ids
    compared = [text for text in texts if name != UNCASED or not has_marks_out_of_order(text)]
    assert_same_tokens(ours(name), reference(name), compared)


@pytest.mark.parametrize(("lowercase", "strip_accents", "chinese"), [(True, False, True), (False, True, False)])
def test_the_models_own_accent_and_chinese_settings_hold(lowercase, strip_accents, chinese):
    expected = load_reference(MULTILINGUAL)
    expected.normalizer = tokenizers.normalizers.BertNormalizer(True, chinese, strip_accents, lowercase)
    tokenizer = bert_tf.Tokenizer(ours(MULTILINGUAL).vocabulary, TokenizerConfig(lowercase, strip_accents, chinese))
    assert_same_tokens(tokenizer, expected, [*AWKWARD, "İzmir 中文字 Été"])


@pytest.mark.parametrize("max_length", [5, 8, 9, 30])
def test_truncation_of_texts_and_pairs_matches_tokenizers(max_length):
    expected_from = load_reference(UNCASED)
    expected_from.enable_truncation(max_length)
    expected_from.enable_padding()
    texts = [" ".join("abcdefghijkl"[:count]) for count in range(12)]
    pairs = [(first, second[::-1]) for first, second in itertools.product(texts, texts)]
    for rows, columns in ((texts, [texts]), (pairs, list(zip(*pairs, strict=True)))):
        found = ours(UNCASED)(*columns, max_length=max_length)
        expected = expected_from.encode_batch(rows)
        assert found["token_ids"].numpy().tolist() == [row.ids for row in expected]
        assert found["segment_ids"].numpy().tolist() == [row.type_ids for row in expected]
        assert found["padding_mask"].numpy().tolist() == [row.attention_mask for row in expected]
        whole = reference(UNCASED).encode_batch(rows)
        assert found["truncated"].numpy().tolist() == [len(row) > max_length for row in whole]


def test_offsets_slice_each_token_out_of_the_original():
    text = "Δ café ½ İzmir 😀 won in 1999"
    found = ours(UNCASED).tokenize(text)
    slices = [text[start:end] for start, end in zip(found["start"][0], found["end"][0], strict=True)]
    assert slices == ["", "Δ", "café", "½", "İ", "z", "mir", "😀", "won", "in", "1999", ""]


def test_a_typed_sep_stays_text():
    assert ours(UNCASED)("good [SEP] bad")["token_ids"].numpy().tolist()[0].count(102) == 1


def test_a_scalar_an_empty_batch_and_blank_texts():
    tokenizer = ours(UNCASED)
    assert tokenizer("hello")["token_ids"].numpy().tolist() == [[101, 7592, 102]]
    assert tokenizer([])["token_ids"].shape[0] == tokenizer.tokenize([])["length"].shape[0] == 0
    assert tokenizer(["", "   ", b"\xff"])["token_ids"].numpy().tolist() == [[101, 102]] * 3


@pytest.mark.slow
@given(rows=st.lists(st.binary(max_size=20), min_size=1, max_size=4))
def test_invalid_utf8_reads_as_python_decodes_it(rows):
    found, expected = (ours(CASED).tokenize(texts) for texts in (rows, [row.decode(errors="replace") for row in rows]))
    for key in expected:
        np.testing.assert_array_equal(found[key], expected[key])


def test_a_text_past_the_read_limit_is_reported_as_truncated():
    found = ours(UNCASED)([" " * MAX_READ_BYTES + "late", " " * (MAX_READ_BYTES - 4) + "late"])
    assert found["truncated"].numpy().tolist() == [True, False]
    assert found["padding_mask"].numpy().sum(axis=1).tolist() == [2, 3]


def test_it_runs_inside_a_data_pipeline():
    dataset = tf.data.Dataset.from_tensor_slices(["hello", "hello world"]).batch(2).map(ours(UNCASED))
    assert next(iter(dataset))["token_ids"].numpy().tolist() == [[101, 7592, 102, 0], [101, 7592, 2088, 102]]


def test_of_a_repeated_vocabulary_entry_the_last_counts():
    tokenizer = bert_tf.Tokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "", "##b", "a"])
    assert tokenizer("ab c")["token_ids"].numpy().tolist() == [[2, 7, 6, 1, 3]]
