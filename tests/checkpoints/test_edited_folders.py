"""Model folders and TFLite folders that were edited, cut short or saved again by another library."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import bert_tf
from tests.checkpoints.published import TEXTS, TOKENS, edit_json, write_peer_model

LABELS = ["a", "b", "c"]
PAIRS = (TEXTS[:2], TEXTS[1::-1])


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    write_peer_model(root / "theirs", "ForSequenceClassification", id2label=dict(enumerate(LABELS)))
    model = bert_tf.load(root / "theirs")
    model.save_pretrained(root / "ours")
    model.export(root / "tflite", format="tflite")
    # As 0.5.0 wrote them: with no checksums, no count of the tokens, and no tokenizer.json.
    for name in ("ours", "tflite"):
        old = shutil.copytree(root / name, root / f"old_{name}")
        (old / "tokenizer.json").unlink(missing_ok=True)
        for file, key in (("bert_tf.json", "checksums"), ("tokenizer_config.json", "token_count")):
            values = json.loads((old / file).read_text())
            (old / file).write_text(json.dumps({name: value for name, value in values.items() if name != key}))
    return root


@pytest.fixture
def copy(originals, tmp_path):
    return lambda name: shutil.copytree(originals / name, tmp_path / name)


def write_tokens(folder, tokens):
    (folder / "vocab.txt").write_text("\n".join(tokens) + "\n")


def their_probabilities(folder, *columns):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        *columns, padding=True, truncation=True, return_tensors="pt"
    )
    with torch.no_grad():
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**tokens).logits.softmax(-1)


@pytest.mark.parametrize("kind", ["ours", "old_ours", "tflite", "old_tflite"])
@pytest.mark.parametrize(
    "tokens", [TOKENS[:60], TOKENS[:20] + TOKENS[21:], [*TOKENS, "extra"], ["[pad]", *TOKENS[1:]]], ids=len
)
def test_a_vocabulary_that_lost_or_gained_lines_is_refused(copy, kind, tokens):
    write_tokens(folder := copy(kind), tokens)
    with pytest.raises(bert_tf.InputError, match=r"vocab\.txt is damaged|tokens, but .*vocab_size|lacks the special"):
        bert_tf.load(folder)


@pytest.mark.parametrize("name", ["vocab.txt", "tokenizer_config.json"])
def test_a_tflite_folder_without_checksums_needs_both_of_its_tokenizers_files(copy, name):
    ((folder := copy("old_tflite")) / name).unlink()
    with pytest.raises(bert_tf.InputError, match=f"lacks {name}"):
        bert_tf.LiteModel(folder)


@pytest.mark.parametrize("kind", ["theirs", "old_tflite"])
def test_a_vocabulary_must_agree_with_tokenizer_json(copy, originals, kind):
    shutil.copy(originals / "theirs" / "tokenizer.json", folder := copy(kind))
    write_tokens(folder, TOKENS)
    bert_tf.load(folder)
    write_tokens(folder, [*TOKENS[:10], TOKENS[11], TOKENS[10], *TOKENS[12:]])
    with pytest.raises(bert_tf.InputError, match=r"'b' on line 11, where tokenizer\.json has 'a'"):
        bert_tf.load(folder)


def test_a_special_token_must_have_the_id_that_the_settings_give_it(copy):
    edit_json((folder := copy("ours")) / "tokenizer_config.json", added_tokens_decoder={"3": {"content": "[CLS]"}})
    with pytest.raises(bert_tf.InputError, match=r"\[CLS\] has the id 2 in the vocabulary, but 3"):
        bert_tf.load(folder)


def test_spare_rows_need_a_witness_or_a_round_number(tmp_path):
    padded, spare = (write_peer_model(tmp_path / str(rows), vocab_size=rows) for rows in (192, 500))
    bert_tf.load(spare).save_pretrained(tmp_path / "ours")
    bert_tf.load(tmp_path / "ours")
    for folder in (padded, spare):
        (folder / "tokenizer.json").unlink()
        write_tokens(folder, TOKENS)
    bert_tf.load(padded)
    with pytest.raises(bert_tf.InputError, match=f'put "token_count": {len(TOKENS)} into'):
        bert_tf.load(spare)
    edit_json(spare / "tokenizer_config.json", token_count=len(TOKENS))
    bert_tf.load(spare)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["bert.embeddings.word_embeddings.weight", "classifier.bias"])
def test_weights_that_are_not_finite_are_refused(copy, name, value):
    tensors = safetensors.numpy.load_file(file := copy("ours") / "model.safetensors")
    tensors[name].flat[-1] = value
    safetensors.numpy.save_file(tensors, file)
    with pytest.raises(bert_tf.InputError, match=f"{name.removeprefix('bert.')} holds NaN or infinity"):
        bert_tf.load(file.parent)


def test_a_flatbuffer_without_a_checksum_is_searched_for_nan(copy, originals):
    row = safetensors.numpy.load_file(originals / "ours" / "model.safetensors")[
        "bert.embeddings.word_embeddings.weight"
    ]
    file = copy("old_tflite") / "model.tflite"
    file.write_bytes(file.read_bytes().replace(row[-1].tobytes(), (row[-1] * np.nan).tobytes()))
    with pytest.raises(bert_tf.InputError, match="holds NaN"):
        bert_tf.LiteModel(file.parent)


def test_a_masked_token_head_with_a_table_of_its_own_is_refused(tmp_path):
    write_peer_model(tmp_path, "ForMaskedLM", tie_word_embeddings=False)
    for tied, message in ((False, "tie_word_embeddings=False"), (True, "differs from the token table")):
        edit_json(tmp_path / "config.json", tie_word_embeddings=tied)
        for load in (bert_tf.load, bert_tf.Pretrainer.from_pretrained):
            with pytest.raises(bert_tf.InputError, match=message):
                load(tmp_path)


def test_edited_labels_and_lengths_outrank_our_own_file(copy):
    edit_json((folder := copy("ours")) / "config.json", id2label={"0": "c", "1": "b", "2": "z"})
    edit_json(folder / "tokenizer_config.json", model_max_length=16)
    answers, expected = bert_tf.load(folder).predict(TEXTS), their_probabilities(folder, TEXTS)
    np.testing.assert_allclose(answers["probabilities"], expected, atol=1e-5)
    assert answers["label"].tolist() == ["cbz"[index] for index in expected.argmax(1)]


@pytest.mark.parametrize(
    ("head", "config", "task"),
    [
        ("ForSequenceClassification", {"num_labels": 3, "problem_type": "multi_label_classification"}, "multi_label"),
        ("ForSequenceClassification", {"num_labels": 1}, "regress"),
        ("ForTokenClassification", {"num_labels": 3}, "tag"),
        ("ForQuestionAnswering", {}, "qa"),
    ],
)
def test_another_head_saved_over_our_folder_is_read_as_that_head(copy, head, config, task):
    assert bert_tf.load(write_peer_model(copy("ours"), head, **config)).task.name == task


def generic(**parts):
    """Edits for a tokenizer.json that transformers runs as it is."""
    names = ["input_ids", "token_type_ids", "attention_mask"]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": names}
    return {"tokenizer_config.json": config, "tokenizer.json": parts}


def edit_files(folder, edits):
    for name, changes in edits.items():
        stored = json.loads((folder / name).read_text()) if name == "tokenizer.json" else {}
        merged = {key: value and (stored[key] or {}) | value for key, value in changes.items() if key in stored}
        edit_json(folder / name, **changes | merged)
    return folder


@pytest.mark.parametrize(
    "edits",
    [
        {"tokenizer_config.json": {"do_lower_case": False}},
        {"tokenizer_config.json": {"strip_accents": False}},
        {"tokenizer_config.json": {"tokenize_chinese_chars": False}},
        {"tokenizer_config.json": {"model_max_length": 12}},
        {"tokenizer_config.json": {"model_input_names": ["input_ids", "attention_mask"]}},
        {"tokenizer_config.json": {"tokenizer_class": "DistilBertTokenizer"}},
        {"special_tokens_map.json": {"cls_token": "[MASK]", "mask_token": {"content": "[CLS]"}}},
        generic(normalizer={"lowercase": False}),
    ],
    ids=str,
)
def test_a_tokenizers_settings_give_the_answers_of_transformers_in_and_out(copy, originals, edits, tmp_path):
    columns = (TEXTS[::3], TEXTS[1::-1])
    expected = their_probabilities(folder := edit_files(copy("theirs"), edits), *columns)
    assert (expected - their_probabilities(originals / "theirs", *columns)).abs().max() > 1e-3
    model = bert_tf.load(folder)
    np.testing.assert_allclose(model.predict(columns)["probabilities"], expected, atol=1e-5)
    model.save_pretrained(tmp_path / "saved")
    np.testing.assert_allclose(their_probabilities(tmp_path / "saved", *columns), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"config.json": {"is_causal": True}}, "is_causal=True"),
        ({"config.json": {"transformers_weights": "other.safetensors"}}, "transformers_weights="),
        ({"config.json": {"id2label": {"0": "a", "1": "b", "5": "c"}}}, "id2label must name each id"),
        ({"tokenizer_config.json": {"padding_side": "left"}}, "padding_side='left'"),
        ({"tokenizer_config.json": {"tokenizer_class": "RoFormerTokenizer"}}, "RoFormerTokenizer"),
        ({"tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["own.Tokenizer"]}}}, "auto_map="),
        ({"tokenizer_config.json": {"extra_special_tokens": ["<e1>"]}}, "tokens, but the model's vocab_size"),
        ({"special_tokens_map.json": {"additional_special_tokens": ["<e1>"]}}, "tokens, but the model's vocab_size"),
        ({"added_tokens.json": {"<e1>": 200}}, "<e1> has the id .* but 200"),
        ({"tokenizer.json": {"truncation": {"direction": "Left"}}}, "truncation.direction='Left'"),
        (generic(normalizer={"clean_text": False}), "clean_text=False"),
        (generic(model={"max_input_chars_per_word": 5}), "max_input_chars_per_word=5"),
        (generic(model={"continuing_subword_prefix": "@@"}), "continuing_subword_prefix='@@'"),
        (generic(post_processor=None), "post_processor is not supported"),
        ({"adapter_config.json": {"peft_type": "LORA"}}, "merge it into its base with PEFT"),
    ],
)
def test_other_settings_are_refused_by_name_before_the_weights_are_read(copy, edits, message):
    (edit_files(folder := copy("theirs"), edits) / "model.safetensors").unlink()
    with pytest.raises(bert_tf.InputError, match=message):
        bert_tf.load(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"use_rslora": True},
        {"alpha_pattern": {"query": 4}},
        {"layers_to_transform": 0},
        {"r": 4},
        {"target_modules": ["x"]},
    ],
    ids=str,
)
def test_an_adapters_config_that_no_longer_describes_it_is_refused_by_name(originals, changes, tmp_path):
    model = bert_tf.load(originals / "ours")
    model.encoder.add_adapters(2, 0)
    model.save_adapter(tmp_path)
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(bert_tf.InputError, match=f"{next(iter(changes))}="):
        bert_tf.load(tmp_path)


@pytest.mark.parametrize("task", ["embed", "features", "fill_mask", "qa", "classify"])
def test_no_task_reads_untrained_positions_by_default(task, tmp_path):
    write_peer_model(tmp_path / "base", "ForPreTraining", trained_positions=48)
    kinds = {"qa": bert_tf.QuestionAnswerer, "classify": bert_tf.TextClassifier}
    settings = {"labels": LABELS} if task == "classify" else {}
    model = (
        kinds[task].from_pretrained(tmp_path / "base", **settings)
        if task in kinds
        else bert_tf.load(tmp_path / "base", task)
    )
    model.save_pretrained(tmp_path / "tuned")
    assert model.max_length == bert_tf.QuestionAnswerer.from_pretrained(tmp_path / "tuned").max_length == 48


@pytest.mark.parametrize(
    ("tokens", "lowers", "strips"),
    [
        (["москва", "Москва", "М"], False, False),
        (["schon", "schön", "##ö"], True, False),
        (["ハス", "バス"], True, False),
        (["कल", "कुल"], True, False),
        ([*(f"word{number}" for number in range(300)), "URL", "café", "<S>"], True, True),
    ],
)
def test_a_bare_vocabulary_shows_whether_it_is_cased_and_keeps_marks(tokens, lowers, strips, tmp_path):
    (tmp_path / "words.txt").write_text("\n".join(TOKENS[:5] + tokens))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": not lowers}))  # Of vocab.txt.
    config = bert_tf.Tokenizer.from_pretrained(tmp_path / "words.txt").config
    assert (config.do_lower_case, config.strips_accents) == (lowers, strips)


@pytest.mark.parametrize(
    ("card", "threshold"),
    [
        ("---\ndatasets:\n- rajpurkar/squad_v2\n---\n", 0),
        ("# A model\nFine-tuned on SQuAD 2.0.", 0),
        ("---\nlicense: [\n---\nTraining data: SQuAD2.0", 0),
        ("---\ndatasets:\n- squad\n---\nFor SQuAD 2.0, see our other model.", None),
        ("Fine-tuned on SQuAD (2016).", None),
    ],
)
def test_a_model_abstains_where_its_card_names_squad_2(card, threshold, tmp_path):
    (write_peer_model(tmp_path / "theirs", "ForQuestionAnswering") / "README.md").write_text(card)
    bert_tf.load(tmp_path / "theirs").save_pretrained(tmp_path / "ours")
    assert bert_tf.load(tmp_path / "ours").no_answer_threshold == threshold


@pytest.mark.slow
@pytest.mark.parametrize("format", ["saved_model", "tflite"])
def test_the_export_of_a_published_classifier_takes_single_texts_and_pairs(originals, format, tmp_path):
    folder = originals / "theirs"
    export = bert_tf.load(originals / format if format == "tflite" else bert_tf.load(folder).export(tmp_path))
    for columns in (PAIRS, PAIRS[:1]):
        rows = columns if len(columns) == 2 else columns[0]
        np.testing.assert_allclose(
            export.predict(rows)["probabilities"], their_probabilities(folder, *columns), atol=1e-5
        )
    if format == "tflite":
        found = bert_tf.LiteModel(originals / format).predict(PAIRS)["probabilities"]
        np.testing.assert_allclose(found, their_probabilities(folder, *PAIRS), atol=1e-5)
