"""Each family beside transformers, from text; and what BERT can do, done by its successors."""

import keras
import numpy as np
import peft
import pytest
import tensorflow as tf
import torch
import transformers

import bert_tf
from bert_tf.distillation import student_for
from tests.checkpoints.families import FAMILIES, their_class, write_family
from tests.checkpoints.published import edit_json
from tests.resources import SAMPLE, TINY, assert_same, slow

TEXTS = ["Ada went to Paris, said the  driver.", "", "Café 好!", "the red kettle is on sale " * 4]
PAIRS = [TEXTS, ["to Ada", "It is", "the end", "Why?"]]
HEADS = {
    "ForSequenceClassification": {"num_labels": 3},
    "ForTokenClassification": {"num_labels": 3},
    "ForQuestionAnswering": {},
    "ForMultipleChoice": {},
    "ForMaskedLM": {},
}
SECOND_NAMES = ("xlm-roberta", "camembert", "modernbert-mean", "deberta-v2")  # Their other heads add nothing.


def their_outputs(folder, name, head, columns):
    """And the mask of the cells that are not padding, which XLNet has on the left."""
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(*columns, padding=True, return_tensors="pt")
    model, loading = their_class(name, head).from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    inputs = {key: values[None] for key, values in tokens.items()} if head == "ForMultipleChoice" else tokens
    with torch.no_grad():
        return model(**inputs, output_hidden_states=True), tokens["attention_mask"].numpy() > 0


def assert_same_logits(model, folder, name, head, columns):
    outputs, mask = their_outputs(folder, name, head, columns)
    features = model.tokenizer(*columns)
    found = model(features).numpy()
    if head == "ForQuestionAnswering":
        found, expected = found.swapaxes(1, 2), np.stack([outputs.start_logits, outputs.end_logits], 2)
    else:
        expected = outputs.logits.numpy()
    if found.ndim == 3:
        found, expected = found[features["padding_mask"]], expected[mask]
    np.testing.assert_allclose(found, expected.reshape(found.shape), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_layers_states_are_those_of_transformers(name, tmp_path):
    write_family(tmp_path, name)
    encoder, tokenizer = bert_tf.BertEncoder.from_pretrained(tmp_path), bert_tf.Tokenizer.from_pretrained(tmp_path)
    layers = tuple(range(encoder.config.num_hidden_layers + 1))
    for columns in ([TEXTS], PAIRS):
        (outputs, mask), features = their_outputs(tmp_path, name, "Model", columns), tokenizer(*columns)
        found = encoder(features, hidden_layers=layers)["hidden_states"].numpy()[features["padding_mask"]]
        np.testing.assert_allclose(found, np.stack(outputs.hidden_states, 2)[mask], atol=1e-4, rtol=0)


@pytest.mark.slow_except("ForSequenceClassification")
@pytest.mark.parametrize(
    ("name", "head"),
    [
        (name, head)
        for name in FAMILIES
        for head in list(HEADS)[: 1 if name in SECOND_NAMES else 4 if name == "xlnet" else 5]
    ],
)
def test_a_heads_logits_are_those_of_transformers_in_and_out(name, head, tmp_path):
    model = bert_tf.load(write_family(tmp_path / "theirs", name, head, **HEADS[head]))
    assert_same_logits(model, tmp_path / "theirs", name, head, [TEXTS])
    model.save_pretrained(tmp_path / "ours")
    assert_same_logits(model, tmp_path / "ours", name, head, PAIRS)
    again = bert_tf.load(tmp_path / "ours")
    np.testing.assert_array_equal(again(again.tokenizer(*PAIRS)), model(model.tokenizer(*PAIRS)))


@pytest.mark.parametrize("name", ["roberta", "mpnet", "modernbert", "deberta-v2", "xlnet"])
def test_packed_rows_and_chosen_columns_give_the_states_of_the_rows_alone(name, tmp_path):
    encoder = bert_tf.BertEncoder.from_pretrained(write_family(tmp_path, name))

    def encode(ids, **inputs):
        inputs = {key: tf.constant([values]) for key, values in (inputs | {"token_ids": ids}).items()}
        return encoder(inputs | {"padding_mask": inputs["token_ids"] > 0})["sequence_output"][0].numpy()

    ids = list(range(7, 30))
    alone = encode(ids)
    packed = encode([5, 6, 9, *ids, 0], example_ids=[1] * 3 + [2] * len(ids) + [0])
    np.testing.assert_allclose(packed[3:-1], alone, atol=2e-5)
    np.testing.assert_allclose(encode(ids, positions=[22, 0, 9]), alone[[22, 0, 9]], atol=2e-5)


def test_modernbert_reads_a_long_row_without_a_table_of_all_its_scores(tmp_path, monkeypatch):
    folder = write_family(tmp_path, "modernbert")
    encoder, sizes, softmax = bert_tf.BertEncoder.from_pretrained(folder), [], tf.nn.softmax
    monkeypatch.setattr(
        tf.nn, "softmax", lambda scores: sizes.append(scores.shape[2:].num_elements()) or softmax(scores)
    )
    ids = np.random.default_rng(0).integers(5, 400, (1, 1100), "int32")
    found = encoder({"token_ids": ids, "padding_mask": ids > 0})["sequence_output"]
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(folder)(torch.tensor(ids)).last_hidden_state
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert max(sizes) == 256 * 1100 and min(sizes) <= 17 * 1100


SENTENCES = ["Ada went to Paris, said Bob.", "(Paris) is  far", "It rains", "Café 好 Ada"]
SPANS = [[(0, 3, "PER"), (12, 17, "LOC")], [(1, 6, "LOC")], [], [(7, 10, "PER")]]
QUESTIONS = [("Who?", text) for text in SENTENCES]
TAGS = {"labels": ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]}
TRAINED = {
    "roberta": (bert_tf.TokenTagger, TAGS, SENTENCES, SPANS),
    "modernbert": (bert_tf.QuestionAnswerer, {}, QUESTIONS, ["Paris", "far", "It rains", "Ada"]),
    "deberta-v3": (bert_tf.TokenTagger, TAGS, SENTENCES, SPANS),
    "xlnet": (bert_tf.QuestionAnswerer, {}, QUESTIONS, ["Bob", "Paris", None, "Café"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["modernbert", "deberta-v3", *slow("roberta", "xlnet")])
def test_entities_and_answers_are_learnt_and_slice_the_text_in_both_exports(name, tmp_path):
    kind, settings, x, y = TRAINED[name]
    keras.utils.set_random_seed(0)
    model = kind.from_pretrained(write_family(tmp_path / "base", name), **settings)
    model.fit(x, y, recipe=bert_tf.Recipe(epochs=150, learning_rate=1e-2, seed=0), verbose=0)
    exports = [bert_tf.load(model.export(tmp_path / format, format=format)) for format in ("saved_model", "tflite")]
    for export in exports:
        rows = list(export.predict_rows(x))
        if kind is bert_tf.TokenTagger:
            assert [list(zip(row["start"], row["end"], row["type"], strict=True)) for row in rows] == y
            assert [row["entity"] for row in rows] == [["Ada", "Paris"], ["Paris"], [], ["Ada"]]
        else:
            assert [row["answer"] or None for row in rows] == y
            assert [text[row["start"] : row["end"]] or None for row, text in zip(rows, SENTENCES, strict=True)] == y


@pytest.mark.slow_except("albert")
@pytest.mark.parametrize("name", ["modernbert-mean", "albert", "xlnet", *slow("electra", "mpnet", "deberta-v2")])
def test_adapters_keras_files_and_students_keep_the_logits(name, tmp_path):
    head = "ForSequenceClassification"
    model = bert_tf.load(write_family(tmp_path / "base", name, head))
    features = model.tokenizer(*PAIRS)
    whole = student_for(model, model.encoder.config.num_hidden_layers)
    np.testing.assert_allclose(whole(features), model(features), atol=1e-6)

    model.encoder.add_adapters(2)
    for weight in model.encoder.adapter_weights():
        weight.assign(np.random.default_rng(0).normal(0, 0.2, weight.shape))
    expected = model(features).numpy()
    model.save_adapter(tmp_path / "adapter")
    model.save(tmp_path / "model.keras")
    for other in (bert_tf.load(tmp_path / "adapter"), keras.models.load_model(tmp_path / "model.keras")):
        np.testing.assert_allclose(other(other.tokenizer(*PAIRS)), expected, atol=1e-4)
    if name != "xlnet":  # Its kernels are no modules, so PEFT cannot adapt them.
        theirs = peft.PeftModel.from_pretrained(
            their_class(name, head).from_pretrained(tmp_path / "base"), tmp_path / "adapter"
        )
        tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")(
            *PAIRS, padding=True, return_tensors="pt"
        )
        np.testing.assert_allclose(theirs(**tokens).logits.detach(), expected, atol=1e-4)


@pytest.mark.slow
def test_pretraining_goes_on_with_the_stored_head_and_added_tokens(corpus_file, command, tmp_path):
    write_family(tmp_path / "base", "modernbert", "ForMaskedLM")
    (tmp_path / "words.txt").write_text("\ufeffZyntra\r\n\r\n<order id>\r\n")
    flags = "--max_steps 2 --batch_size 4 --short_length 32 --max_length 32 --mask_unit word --added_tokens words.txt"
    command(f"pretrain --model base --corpus {corpus_file} --out out {flags}")
    assert "random weights" not in command.stderr
    model, texts = bert_tf.load(tmp_path / "out"), ["the <order id> of Zyntra, not Zyntras"]
    assert model.tokenizer(texts)["token_ids"].numpy().tolist()[0].count(400) == 1
    assert_same_logits(model, tmp_path / "out", "modernbert", "ForMaskedLM", [texts])
    assert_same(model.predict(["Ada is <mask>."]), model.predict(["Ada is [MASK]."]))
    [theirs] = transformers.pipeline("fill-mask", str(tmp_path / "out"), top_k=1)("Ada is<mask>.")
    assert model.predict(["Ada is [MASK]."])["scores"][0, 0, 0] == pytest.approx(theirs["score"], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("words.txt", '["Zyntra", "Quorvex"]', "table or JSON"),
        ("words.csv", "token,count\nZyntra,12\n", "table or JSON"),
        ("words.txt", " \n", "is empty"),
    ],
)
def test_added_tokens_in_another_format_are_refused(name, content, message, command, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(bert_tf.InputError, match=message):
        command(f"finetune --model {TINY} --train {SAMPLE} --out out --added_tokens {name}")


def test_a_new_model_of_electras_objective_is_saved_as_electra(pretrainer, tmp_path):
    model = pretrainer(objective="replaced")
    model.save_pretrained(tmp_path)
    theirs, loading = transformers.AutoModelForPreTraining.from_pretrained(tmp_path, output_loading_info=True)
    assert type(theirs).__name__ == "ElectraForPreTraining" and not loading["missing_keys"]
    features, objective = model.tokenizer(TEXTS[:1]), model.objective
    odds = objective.detector.on_grid(objective.transform.on_grid(model.encoder(features)["sequence_output"]))
    expected = theirs(torch.tensor(features["token_ids"].numpy())).logits.detach()
    np.testing.assert_allclose(odds[..., 0], expected, atol=1e-5)
    assert bert_tf.Pretrainer.from_pretrained(tmp_path).recipe.objective == "replaced"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("modernbert", {"mlp_bias": True}, "mlp_bias=True"),
        ("modernbert", {"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "rope_parameters=.*yarn"),
        ("deberta-v3", {"embedding_size": 8}, "embedding_size=8"),
        ("albert", {"inner_group_num": 2}, "inner_group_num=2"),
        ("xlnet", {"attn_type": "uni"}, "attn_type='uni'"),
        ("roberta", {"is_decoder": True}, "left to right"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(name, changes, message, tmp_path):
    edit_json(write_family(tmp_path, name) / "config.json", **changes)
    with pytest.raises(bert_tf.InputError, match=message):
        bert_tf.load(tmp_path)


def test_an_embedders_prompt_gives_the_tokens_of_the_joined_text(tmp_path):
    model = bert_tf.load(write_family(tmp_path, "roberta"), "embed", prompt="the query: ")
    found = model.tokenize(text=tf.constant(TEXTS[:2]))
    expected = model.tokenizer([f"the query: {text}" for text in TEXTS[:2]])
    np.testing.assert_array_equal(*(each["token_ids"][each["padding_mask"]] for each in (found, expected)))
