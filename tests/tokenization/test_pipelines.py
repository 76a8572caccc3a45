"""Tokenizers that are built from a tokenizer.json: byte BPE, Unigram, and added tokens."""

import functools
import json
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf
import tokenizers
import transformers
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers, pre_tokenizers

import bert_tf
from bert_tf.hub import locate
from bert_tf.tokenization import python_tokenizer
from bert_tf.tokenization.characters import as_text, in_planes
from bert_tf.tokenization.python_tokenizer import PythonTokenizer
from bert_tf.tokenization.windows import find_words
from tests.checkpoints.families import their_tokenizer
from tests.checkpoints.published import edit_json
from tests.resources import ALBERT, MODERNBERT, ROBERTA, TINY, XLM_ROBERTA
from tests.tokenization.reference import assert_same_tokens, ours, reference, shared_text

_EVERY = int(os.environ.get("BERT_TF_TEXT_STEP", 64))  # 1 compares on all the shared text, which takes minutes.
FRAGMENTS = [
    *(" ", " ", "  ", "\n", "\r\n", "\t", "\xa0", "\u200b", "\0", "'", "'s", "'ll", "``", ",", "…", "1999", "½", "™"),
    *("a", "the", "Paris", "É", "e\u0301", "\u0323\u0302", "İ", "好", "한", "\u1112\u1161\u11ab", "😀", "❤️", "▁"),
]


def strings(*more):
    return st.lists(st.lists(st.sampled_from([*FRAGMENTS, *more]), max_size=10).map("".join), min_size=10, max_size=20)


@functools.cache
def twin(name):
    return PythonTokenizer(locate(name, weights=False))


def different_ids(name, texts):
    pieces = ours(name).splitter(tf.constant(texts))
    found = map(np.ndarray.tolist, np.split(pieces.ids.numpy(), pieces.row_splits.numpy()[1:-1]))
    expected = reference(name).encode_batch_fast(texts, add_special_tokens=False)
    return [(ids, theirs.ids) for ids, theirs in zip(found, expected, strict=True) if ids != theirs.ids]


@pytest.mark.slow_except("roberta")
@pytest.mark.parametrize("name", [ROBERTA, MODERNBERT])
@settings(max_examples=40)
@given(texts=strings("<s>", "[MASK]", "[unused3]", "\u0f73", "\u09c7\u09be"), others=st.lists(st.text(), max_size=5))
def test_byte_bpe_matches_tokenizers_on_generated_strings(name, texts, others):
    assert_same_tokens(ours(name), reference(name), texts + others)


@pytest.mark.slow
def test_byte_bpe_matches_tokenizers_on_every_assigned_code_point():
    characters = as_text(in_planes((0, 1)))
    texts = ["a1".join(characters[start : start + 200]) for start in range(0, len(characters), 200)]
    assert_same_tokens(ours(MODERNBERT), reference(MODERNBERT), texts)


@pytest.mark.parametrize(("name", "part"), [(ROBERTA, 0), (MODERNBERT, 1)])
def test_byte_bpe_matches_tokenizers_on_shared_text(name, part):
    lines = shared_text()[part % _EVERY :: _EVERY]
    for start in range(0, len(lines), 2000):
        assert_same_tokens(ours(name), reference(name), lines[start : start + 2000])


@pytest.mark.parametrize(("name", "part"), [(ALBERT, 2), (XLM_ROBERTA, 3)])
def test_unigram_differs_from_tokenizers_on_shared_text_only_in_ties(name, part):
    lines = shared_text()[part % _EVERY :: _EVERY]
    differences = different_ids(name, lines)
    assert len(differences) <= 0.002 * len(lines)
    assert all(sorted(found) == sorted(expected) for found, expected in differences)


@settings(max_examples=40)
@given(texts=strings())
def test_unigram_matches_tokenizers_on_generated_strings(texts):
    assert_same_tokens(ours(ALBERT), reference(ALBERT), texts)
    assert all(sorted(found) == sorted(expected) for found, expected in different_ids(XLM_ROBERTA, texts))


@pytest.mark.parametrize("name", [ROBERTA, ALBERT])
def test_pairs_get_the_template_and_the_segments_of_tokenizers(name):
    found, expected = ours(name)(["One two"], ["three"]), reference(name).encode("One two", "three")
    assert [found[key][0].numpy().tolist() for key in ("token_ids", "segment_ids")] == [expected.ids, expected.type_ids]


def test_a_tokenizer_is_the_same_one_after_saving(tmp_path):
    ours(ALBERT).save_pretrained(tmp_path)
    assert bert_tf.Tokenizer.from_pretrained(tmp_path).splitting == ours(ALBERT).splitting != ours(ROBERTA).splitting


@pytest.mark.slow
def test_a_typed_special_token_stays_text_though_unigram_has_it_as_a_piece():
    found = ours(XLM_ROBERTA)("good </s> bad")["token_ids"].numpy().tolist()[0]
    assert found.count(2) == 1 and twin(XLM_ROBERTA).tokenize(b"good </s> bad")["token_ids"].tolist() == found


@pytest.mark.parametrize("name", [ROBERTA, MODERNBERT, ALBERT, XLM_ROBERTA])
def test_words_have_no_spaces_and_no_punctuation(name):
    text = "\x01 “Zoë” in  São-Paulo,\nB2B 😀 Paris"[2 * (name != XLM_ROBERTA) :]
    _, start, end = find_words(ours(name), tf.constant([text]))
    words = [text[first:last] for first, last in zip(start, end, strict=True)]
    assert words == ["“", "Zoë", "”", "in", "São", "-", "Paulo", ",", "B2B", "😀", "Paris"]
    np.testing.assert_array_equal(twin(name).find_words(text.encode())[2:], [start, end])


@pytest.mark.parametrize("name", [ROBERTA, MODERNBERT, ALBERT])
@settings(max_examples=10)
@given(texts=strings())
def test_the_tflite_runner_finds_the_graphs_words_though_it_reads_in_chunks(name, texts):
    text = "".join(texts)
    words, start, end = find_words(ours(name), tf.constant([text]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(python_tokenizer, "_CHUNK_CHARACTERS", 16)
        found = twin(name).find_words(text.encode())
    assert [each.tolist() for each in found] == [
        each.numpy().tolist() for each in (words.ids, words.first_piece, start, end)
    ]


ADDED = [
    AddedToken("<e1>", normalized=False, special=True),
    AddedToken("Covid", single_word=True),
    AddedToken("Covid-19", lstrip=True),
    AddedToken("new york", rstrip=True),
    AddedToken("a.b", normalized=False, lstrip=True, rstrip=True),
]


@pytest.fixture(scope="module", params=["electra", "roberta", "deberta-v3", "xlnet"])
def with_added(request, tmp_path_factory):
    """WordPiece, byte BPE, and Unigram with and without a split at whitespace."""
    their_tokenizer(request.param).save_pretrained(folder := tmp_path_factory.mktemp("added"))
    theirs = transformers.AutoTokenizer.from_pretrained(folder, add_prefix_space=True)
    theirs.add_tokens(ADDED)
    theirs.save_pretrained(folder)
    bert_tf.Tokenizer.from_pretrained(folder).save_pretrained(folder / "again")
    return bert_tf.Tokenizer.from_pretrained(folder / "again"), theirs


@settings(max_examples=15)
@given(texts=strings(*(token.content for token in ADDED), "covid", "New York"))
def test_added_tokens_are_found_as_transformers_finds_them(with_added, texts):
    tokenizer, theirs = with_added
    found = tokenizer(texts)
    rows = [ids[mask].numpy().tolist() for ids, mask in zip(found["token_ids"], found["padding_mask"], strict=True)]
    assert rows == theirs(texts)["input_ids"]


def test_a_users_token_starts_as_the_mean_of_its_pieces_and_transformers_finds_it_too(tiny_tokenizer, tmp_path):
    model = bert_tf.TextClassifier.from_pretrained(
        TINY, ["a", "b"], added_tokens=["Zyntra", "parcel", "<id>", "ZYNTRA"]
    )
    table, text = model.encoder.token_table().numpy(), "zyntra's <id>, not zyntras"
    pieces = tiny_tokenizer("zyntra")["token_ids"].numpy()[0, 1:-1]
    assert len(table) == 30524
    np.testing.assert_allclose(table[30522], table[pieces].mean(0), atol=1e-7)
    found = model.tokenizer(text, text)
    assert [id for id in found["token_ids"].numpy()[0] if id >= 30522] == [30522, 30523] * 2
    model.save_pretrained(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)(text, text)
    assert [theirs["input_ids"], theirs["token_type_ids"]] == [
        found[key][0].numpy().tolist() for key in ("token_ids", "segment_ids")
    ]


def test_robertas_and_debertas_older_files_stand_in_for_tokenizer_json(tmp_path):
    text = "  Café ½ isn't\n far "
    (merges := tmp_path / "merges").mkdir()
    their_tokenizer("roberta").backend_tokenizer.model.save(str(merges))
    assert (
        bert_tf.Tokenizer.from_pretrained(merges)(text)["token_ids"][0].numpy().tolist()
        == their_tokenizer("roberta")(text)["input_ids"]
    )

    shutil.copy(hf_hub_download(ALBERT, "spiece.model"), tmp_path / "spm.model")  # It has no other Unigram at hand.
    parts = json.loads(reference(ALBERT).to_str())
    characters = reference(ALBERT).normalizer[5]
    theirs = transformers.DebertaV2Tokenizer(
        vocab=list(map(tuple, parts["model"]["vocab"])), do_lower_case=True, unk_token="<unk>"
    )
    theirs.backend_tokenizer.normalizer = normalizers.Sequence(
        [
            normalizers.Lowercase(),
            characters,
            normalizers.Strip(left=False),
            normalizers.Replace(tokenizers.Regex(" {2,}"), " "),
        ]
    )
    edit_json(tmp_path / "tokenizer_config.json", do_lower_case=True)
    assert (
        bert_tf.Tokenizer.from_pretrained(tmp_path)(text)["token_ids"][0].numpy().tolist() == theirs(text)["input_ids"]
    )


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("normalizer", normalizers.Prepend("▁"), 'normalizer "Prepend"'),
        ("normalizer", normalizers.Replace(tokenizers.Regex(r"\d"), "0"), r'"Replace" .* pattern'),
        ("pre_tokenizer", pre_tokenizers.Digits(), 'pre_tokenizer "Digits"'),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(use_regex=False), "use_regex=False"),
        ("model", tokenizers.models.BPE({"a": 0}, []), "lacks a token for some bytes"),
        ("model", tokenizers.models.WordLevel({"a": 0}, "a"), 'model "WordLevel"'),
    ],
)
def test_a_component_that_we_lack_is_refused_by_name(part, value, message, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_str(their_tokenizer("roberta").backend_tokenizer.to_str())
    setattr(tokenizer, part, value)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(bert_tf.InputError, match=message):
        bert_tf.Tokenizer.from_pretrained(tmp_path)
