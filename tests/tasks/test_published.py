"""Embeddings, rerankers, fill-mask and features against the libraries that the models were published for."""

import json
import shutil

import keras
import numpy as np
import pytest
import sentence_transformers
import torch
import transformers

import bert_tf
from bert_tf.hub import locate
from tests.resources import ALBERT, MINILM, MODERNBERT, RERANKER, ROBERTA, TEXTS, TINY, XLM_ROBERTA, Server

PLAIN = [*(text.replace("[SEP]", "") for text in TEXTS), "A long review, much too long. " * 60]


@pytest.mark.slow
def test_minilm_embeddings_equal_sentence_transformers():
    answers = bert_tf.load(MINILM).predict(PLAIN)
    expected = sentence_transformers.SentenceTransformer(str(locate(MINILM)), device="cpu").encode(PLAIN)
    np.testing.assert_allclose(answers["embedding"], expected, atol=1e-5)
    assert answers["truncated"].tolist() == [False] * 5 + [True]


@pytest.mark.parametrize("pooling", ["cls", "max", "mean_sqrt_len_tokens"])
def test_each_pooling_goes_to_sentence_transformers_and_back(pooling, tmp_path):
    model = bert_tf.TextEmbedder.from_pretrained(TINY, pooling=pooling, max_length=32)
    model.save_pretrained(tmp_path / "ours")
    peer = sentence_transformers.SentenceTransformer(str(tmp_path / "ours"), device="cpu")
    np.testing.assert_allclose(model.predict(PLAIN)["embedding"], peer.encode(PLAIN), atol=1e-4)
    peer.save(str(tmp_path / "theirs"), create_model_card=False)
    assert bert_tf.load(tmp_path / "theirs").settings() == model.settings()


def test_a_module_that_would_change_the_embedding_is_refused(tmp_path):
    shutil.copytree(locate(TINY), tmp_path, dirs_exist_ok=True)
    (tmp_path / "modules.json").write_text(
        json.dumps([{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}])
    )
    with pytest.raises(bert_tf.InputError, match="not supported: Dense"):
        bert_tf.load(tmp_path)


@pytest.mark.slow
def test_the_reranker_loads_as_a_regressor_of_pairs_with_its_own_scores():
    pairs = [("Was the film any good?", text or "No.") for text in PLAIN]
    model = bert_tf.load(RERANKER)
    expected = sentence_transformers.CrossEncoder(str(locate(RERANKER)), device="cpu").predict(pairs)
    assert (type(model), model.task.pairs) == (bert_tf.TextRegressor, True)
    np.testing.assert_allclose(model.predict(pairs)["score"], expected, atol=1e-4)


@pytest.mark.slow_except("L-2")
@pytest.mark.parametrize("name", [TINY, "distilbert/distilbert-base-uncased"])
def test_filled_masks_equal_transformers(name, tmp_path):
    texts = ["Paris is the [MASK] of[MASK].", "No mask", "[MASK][MASK] and 好 [MASK]"]
    bert_tf.load(name).save_pretrained(tmp_path)
    tokenizer, peer = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModelForMaskedLM.from_pretrained(tmp_path),
    )
    for text, row in zip(texts, bert_tf.load(tmp_path).predict_rows(texts), strict=True):
        ids = tokenizer(text, return_tensors="pt").input_ids
        with torch.no_grad():
            scores, best = peer(ids).logits[ids == tokenizer.mask_token_id].softmax(-1).topk(5)
        assert row["tokens"] == [tokenizer.convert_ids_to_tokens(guesses) for guesses in best.tolist()]
        np.testing.assert_allclose(row["scores"], scores, atol=1e-4)


@pytest.mark.slow_except("0,2")
@pytest.mark.parametrize(
    ("layers", "combine"),
    [
        ("sum_last_four", lambda states: sum(states[-4:])),
        ("concat_last_four", lambda states: torch.cat(states[-4:], -1)),
        ("0,2", lambda states: torch.cat([states[0], states[2]], -1)),
    ],
)
def test_features_are_transformers_hidden_states_for_words_and_tokens(small, layers, combine, tmp_path):
    model = small(bert_tf.FeatureExtractor, layers_deep=4, layers=layers)
    model.save_pretrained(tmp_path)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        "Unaffable cafe\u0301, 好", return_tensors="pt"
    ).input_ids
    with torch.no_grad():
        expected = combine(
            transformers.AutoModel.from_pretrained(tmp_path)(ids, output_hidden_states=True).hidden_states
        )[0]
    [by_word], [given] = (
        model.predict_rows(["Unaffable cafe\u0301, 好"]),
        model.predict_rows([["Unaffable", "cafe\u0301,", "好"]]),
    )
    [by_token] = bert_tf.load(tmp_path, unit="token").predict_rows(["Unaffable cafe\u0301, 好"])
    assert by_word["words"] == ["Unaffable", "cafe\u0301", ",", "好"]
    for found, columns in ((by_word, [1, 4, 5, 6]), (given, [1, 4, 6]), (by_token, range(1, 7))):
        np.testing.assert_allclose(found["features"], expected[list(columns)], atol=1e-4)


@pytest.mark.slow
def test_a_frozen_encoder_gives_fixed_features_to_the_users_layers(tiny_tokenizer):
    encoder = bert_tf.BertEncoder.from_pretrained(TINY, trainable=False)
    inputs = {name: values for name, values in tiny_tokenizer(PLAIN[:4]).items() if name != "truncated"}
    symbols = {name: keras.Input((None,), dtype=values.dtype, name=name) for name, values in inputs.items()}
    features = encoder(symbols, layers="1,2")["sequence_output"]
    model = keras.Model(symbols, keras.layers.Dense(2)(keras.layers.LSTM(4)(features, mask=symbols["padding_mask"])))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    before = encoder(inputs, training=True)["sequence_output"]
    losses = model.fit(inputs, np.array([0, 1, 0, 1]), epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    np.testing.assert_array_equal(encoder(inputs, training=True)["sequence_output"], before)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["all-mpnet-base-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
def test_a_served_embedder_of_another_family_or_tokenizer_gives_the_vectors_of_sentence_transformers(name, tmp_path):
    name, texts = (
        f"sentence-transformers/{name}",
        [*TEXTS, "Wo ist mein Paket?", "我的包裹在哪里？", "A long way. " * 200],
    )
    expected = sentence_transformers.SentenceTransformer(name, device="cpu").encode(texts)
    with Server(bert_tf.load(name).export(tmp_path).parent) as server:
        np.testing.assert_allclose(server.predict(inputs=texts)[1]["outputs"]["embedding"], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [ROBERTA, XLM_ROBERTA, ALBERT, MODERNBERT])
def test_a_published_model_of_another_family_is_as_exact_as_transformers_is_in_float32(name):
    model, theirs = bert_tf.load(name), transformers.AutoModelForMaskedLM.from_pretrained(name)
    features = model.tokenizer(TEXTS, TEXTS[::-1])
    names = {"input_ids": "token_ids", "attention_mask": "padding_mask", "token_type_ids": "segment_ids"}
    inputs, mask = (
        {key: torch.tensor(features[own].numpy()).long() for key, own in names.items()},
        features["padding_mask"].numpy(),
    )
    with torch.no_grad():
        single, exact = theirs(**inputs).logits[mask], theirs.double()(**inputs).logits[mask]
    assert np.abs(model(features).numpy()[mask] - exact.numpy()).max() < max(2 * (single - exact).abs().max(), 1e-4)
