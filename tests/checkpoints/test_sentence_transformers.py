"""Each setting of sentence-transformers gives its answers here, in our exports, and there again after we save it."""

import json

import keras
import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import bert_tf
from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.checkpoints.sentence_transformers import kept_embedder
from tests.checkpoints.published import TEXTS, edit_json, write_peer_model
from tests.resources import MINILM

PROMPTS = {"prompts": {"query": "query: ", "passage": "passage: "}, "default_prompt_name": "query"}
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_peer_model(tmp_path_factory.mktemp("encoder"))


def write_embedder(encoder, folder, pooling="mean", include_prompt=True, lower=False, **settings):
    parts = [
        modules.Transformer(str(encoder), max_seq_length=24),
        modules.Pooling(16, pooling, include_prompt),
        modules.Normalize(),
    ]
    SentenceTransformer(modules=parts, device="cpu", **settings).save(str(folder), create_model_card=False)
    if lower:
        edit_json(folder / "tokenizer_config.json", do_lower_case=False)
        edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    return folder


def their_embeddings(folder, **options):
    return SentenceTransformer(str(folder), device="cpu").encode(TEXTS, **options)


@pytest.mark.parametrize(
    "settings",
    [
        PROMPTS,
        {"truncate_dim": 6},
        {"lower": True},
        PROMPTS | {"include_prompt": False, "pooling": "mean_sqrt_len_tokens"},
        PROMPTS | {"include_prompt": False, "pooling": "cls"},
        {"include_prompt": False, "pooling": "max"},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_an_embedders_settings_apply_and_survive_saving(encoder, settings, tmp_path):
    expected = their_embeddings(folder := write_embedder(encoder, tmp_path / "theirs", **settings))
    model = bert_tf.load(folder)
    np.testing.assert_allclose(model.predict(TEXTS)["embedding"], expected, atol=1e-5)
    model.save_pretrained(tmp_path / "ours")
    np.testing.assert_allclose(their_embeddings(tmp_path / "ours"), expected, atol=1e-5)
    assert bert_tf.load(tmp_path / "ours").settings() == model.settings()


@pytest.mark.parametrize("format", ["saved_model", "tflite"])
def test_an_embedders_settings_survive_export(encoder, format, tmp_path):
    folder = write_embedder(encoder, tmp_path / "theirs", include_prompt=False, lower=True, truncate_dim=6, **PROMPTS)
    export = bert_tf.load(bert_tf.load(folder).export(tmp_path / "export", format=format))
    answers = export.predict(TEXTS)
    np.testing.assert_allclose(answers["embedding"], their_embeddings(folder), atol=1e-5)
    tokens = export.run("tokenize", {"text": np.array([text.encode() for text in TEXTS], object)})
    from_ids = export.run("from_ids", {name: tokens[name] for name in ("token_ids", "length")})
    np.testing.assert_allclose(from_ids["embedding"], answers["embedding"], atol=1e-5)
    # [CLS], "query", ":" and [SEP] leave room for 20 tokens.
    assert export.predict(["red " * 20, "red " * 21])["truncated"].tolist() == [False, True]


def test_another_prompt_may_be_given_and_is_kept_with_the_named_ones(encoder, tmp_path):
    folder = write_embedder(encoder, tmp_path / "theirs", **PROMPTS)
    bert_tf.load(folder, prompt="how: ").save(tmp_path / "model.keras")
    keras.models.load_model(tmp_path / "model.keras").save_pretrained(tmp_path / "ours")
    np.testing.assert_allclose(their_embeddings(tmp_path / "ours"), their_embeddings(folder, prompt="how: "), atol=1e-5)
    passages = [their_embeddings(each, prompt_name="passage") for each in (folder, tmp_path / "ours")]
    np.testing.assert_allclose(*passages, atol=1e-5)
    with pytest.raises(bert_tf.InputError, match="end it with a space"):
        bert_tf.load(folder, prompt="query")


def test_scoring_uses_the_models_similarity(encoder, tmp_path):
    peer = SentenceTransformer(str(encoder), device="cpu", similarity_fn_name="manhattan")
    peer.save(str(tmp_path), create_model_card=False)
    pairs = [(first, second) for first in TEXTS for second in TEXTS]
    scores = peer.similarity_pairwise(*(peer.encode(list(column)) for column in zip(*pairs, strict=True)))
    assert bert_tf.load(tmp_path).score(pairs, scores.numpy())["pearson"] == pytest.approx(1, abs=1e-6)


def test_what_sentence_transformers_saves_over_our_folder_outranks_our_settings(encoder, tmp_path):
    bert_tf.load(encoder, pooling="max", max_length=64).save_pretrained(tmp_path)
    write_embedder(encoder, tmp_path, truncate_dim=4, **PROMPTS)
    np.testing.assert_allclose(
        bert_tf.load(tmp_path).predict(TEXTS)["embedding"], their_embeddings(tmp_path), atol=1e-5
    )


def test_pretraining_is_given_the_files_that_keep_an_embedder(encoder, tmp_path):
    folder = write_embedder(encoder, tmp_path / "theirs", pooling="max", truncate_dim=6, **PROMPTS)
    plain = write_peer_model(tmp_path / "plain")
    assert kept_embedder(plain, Checkpoint(plain).config) == {}
    for name, values in kept_embedder(folder, Checkpoint(folder).config).items():
        (plain / name).parent.mkdir(exist_ok=True)
        (plain / name).write_text(json.dumps(values))
    np.testing.assert_allclose(their_embeddings(plain), their_embeddings(folder), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("sentence_bert_config.json", {"tokenizer_args": {"model_max_length": 8}}, "tokenizer_args="),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 8}}}, "processing_kwargs="),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length=8"),
        ("sentence_bert_config.json", {"module_output_name": "sentence_embedding"}, "module_output_name="),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length must be"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type='SparseEncoder'"),
        ("config_sentence_transformers.json", {"default_prompt_name": "title"}, 'default_prompt_name "title"'),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "max"]}, r"pooling is \[mean, max\]"),
        ("1_Pooling/config.json", {"pooling_mode": "lasttoken"}, "lasttoken"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name="),
    ],
)
def test_other_settings_are_refused_by_name_before_the_weights_are_read(encoder, file, changes, message, tmp_path):
    edit_json(write_embedder(encoder, tmp_path) / file, **changes)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(bert_tf.InputError, match=message):
        bert_tf.load(tmp_path)


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [([1, 1, 1, 1], {}, "every pair has the score 1"), ([0, 1, 0, 1], {"batch_size": 1}, "two or more")],
)
def test_training_in_which_no_two_scores_can_be_compared_is_refused(encoder, scores, options, message):
    with pytest.raises(bert_tf.InputError, match=message):
        bert_tf.load(encoder).fit(PAIRS, scores, **options)


def write_cross_encoder(folder, activation, outputs=1, **settings):
    write_peer_model(folder, "ForSequenceClassification", num_labels=outputs)
    peer = CrossEncoder(str(folder), device="cpu", activation_fn=activation, max_length=24, **settings)
    peer.save(str(folder), create_model_card=False)
    return folder


def their_scores(folder):
    return CrossEncoder(str(folder), device="cpu").predict(PAIRS)


@pytest.mark.parametrize("activation", [torch.nn.Sigmoid, torch.nn.Tanh, torch.nn.Identity])
def test_a_cross_encoders_activation_applies_and_survives_saving(activation, tmp_path):
    expected = their_scores(folder := write_cross_encoder(tmp_path / "theirs", activation()))
    model = bert_tf.load(folder)
    np.testing.assert_allclose(model.predict(PAIRS)["score"], expected, atol=1e-5)
    model.save_pretrained(tmp_path / "ours")
    np.testing.assert_allclose(their_scores(tmp_path / "ours"), expected, atol=1e-5)
    assert bert_tf.load(tmp_path / "ours").settings() == model.settings()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["saved_model", "tflite"])
def test_an_activation_in_the_older_layout_applies_and_survives_export(format, tmp_path):
    stated = {"sbert_ce_default_activation_function": "torch.nn.modules.activation.Tanh"}
    folder = write_peer_model(tmp_path / "theirs", "ForSequenceClassification", num_labels=1, **stated)
    export = bert_tf.load(bert_tf.load(folder).export(tmp_path / "export", format=format))
    np.testing.assert_allclose(export.predict(PAIRS)["score"], their_scores(folder), atol=1e-5)


def test_a_sigmoid_over_several_outputs_makes_a_multi_label_classifier(tmp_path):
    expected = their_scores(folder := write_cross_encoder(tmp_path / "theirs", torch.nn.Sigmoid(), outputs=3))
    model = bert_tf.load(folder)
    np.testing.assert_allclose(model.predict(PAIRS)["probabilities"], expected, atol=1e-5)
    model.save_pretrained(tmp_path / "ours")
    np.testing.assert_allclose(their_scores(tmp_path / "ours"), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activation": torch.nn.ReLU()}, "activation_fn .*ReLU"),
        ({"activation": torch.nn.Tanh(), "outputs": 3}, 'activation_fn "tanh"'),
        ({"activation": torch.nn.Sigmoid(), **PROMPTS}, 'default_prompt_name "query"'),
    ],
)
def test_other_cross_encoders_are_refused_by_name(settings, message, tmp_path):
    with pytest.raises(bert_tf.InputError, match=message):
        bert_tf.load(write_cross_encoder(tmp_path, **settings))


def test_a_sigmoid_makes_way_for_scores_that_it_cannot_reach(tmp_path):
    model = bert_tf.load(write_cross_encoder(tmp_path, torch.nn.Sigmoid()))
    model.fit(PAIRS, [2, 3, 4, 5], epochs=1, precision="float32", verbose=0)
    assert model.task.activation == "identity"
    assert model.predict(PAIRS)["score"].max() > 1


@pytest.mark.slow
def test_an_embedder_is_still_that_embedder_after_more_pretraining(tmp_path):
    before = bert_tf.load(MINILM)
    pretrainer = bert_tf.Pretrainer.from_pretrained(MINILM)
    pretrainer.save_pretrained(tmp_path)
    after = bert_tf.load(tmp_path)
    assert (after.task.name, after.task.normalize, after.max_length) == ("embed", True, 256)
    expected = before.predict(TEXTS)["embedding"]
    np.testing.assert_allclose(after.predict(TEXTS)["embedding"], expected, atol=1e-5)
    np.testing.assert_allclose(SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS), expected, atol=1e-5)
