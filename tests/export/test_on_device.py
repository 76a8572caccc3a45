"""Fixed-length and MediaPipe exports, in the runtimes that apps use."""

import numpy as np
import pytest
import tensorflow as tf
import tokenizers
from ai_edge_litert import schema_py_generated as schema

import bert_tf
from bert_tf.schema import TASKS
from tests.checkpoints.families import FAMILIES, write_family
from tests.export.in_mediapipe import ask_mediapipe, can_isolate
from tests.export.plain_litert import SOFTWARE_GPU, in_compiled_model, on_gpu
from tests.resources import CASED, ROBERTA, SST2, TEXTS, TINY, assert_same, shared, slow

LENGTH = 24
SETTINGS = {
    "classify": {"labels": ["a", "b", "c"]},
    "multi_label": {"labels": ["a", "b", "c"]},
    "tag": {"labels": ["O", "B-PER", "I-PER"]},
    "embed": {"normalize": True},
}
needs_isolation = pytest.mark.skipif(not can_isolate(), reason="MediaPipe runs only under `unshare --net`")


def assert_app_gets_the_models_numbers(model, folder):
    squash = {"softmax": tf.nn.softmax, "sigmoid": tf.nn.sigmoid}.get(getattr(model.task, "activation", ""), np.array)
    for text in TEXTS:
        text = text.replace("[SEP]", "") if model.tokenizer.config.pipeline else text  # As the manual says.
        texts = ["Who?", text] if model.task.reads_pairs else [text]
        tokens = model.tokenizer(*([each] for each in texts), max_length=LENGTH)
        expected = np.array(squash(model(tokens)))
        found = in_compiled_model(folder, *texts)[tuple(map(slice, expected.shape))]
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name", ["classify", "qa", *slow("tag", "embed", "multi_label", "regress", "choice", "features")]
)
def test_a_fixed_length_export_gives_the_models_answers_on_a_cpu_and_wholly_on_a_gpu(small, name, tmp_path):
    model = small(TASKS[name].model_type(), layers_deep=2, **SETTINGS.get(name, {}))
    folder = model.export(tmp_path / "out", format="tflite", fixed_length=LENGTH)
    assert model.max_length > LENGTH
    model.max_length = LENGTH
    assert_app_gets_the_models_numbers(model, folder)
    x = model.task.samples(TEXTS)[0]
    assert_same(bert_tf.load(folder).predict(x), model.predict(x))

    [graph] = schema.ModelT.InitFromPackedBuf((folder / "model.tflite").read_bytes()).subgraphs
    assert all(tensor.shapeSignature is None and tensor.type != schema.TensorType.STRING for tensor in graph.tensors)
    assert (folder / "labels.txt").read_text().split() == model.labels if model.labels else not model.labels
    if not SOFTWARE_GPU:
        pytest.skip("the GPU delegate runs here on Chromium's SwiftShader, which is absent")
    np.testing.assert_allclose(on_gpu(folder, TEXTS[0]), in_compiled_model(folder, TEXTS[0]), atol=1e-4, rtol=1e-4)


@pytest.mark.slow_except("modernbert-mean")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("head", ["ForSequenceClassification", *slow("ForQuestionAnswering")])
def test_every_family_has_a_fixed_length_export(family, head, tmp_path):
    model = bert_tf.load(write_family(tmp_path / "model", family, head), max_length=LENGTH)
    assert_app_gets_the_models_numbers(model, model.export(tmp_path / "out", format="tflite", fixed_length=LENGTH))


def test_the_dynamic_form_has_a_tokenizer_and_labels_too(small, tmp_path):
    model = small(bert_tf.TextClassifier, labels=["a", "two\nlines"], max_length=LENGTH)
    folder = model.export(tmp_path / "out", format="tflite")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in TEXTS:
        assert tokenizer.encode(text).ids == model.tokenizer([text], max_length=LENGTH)["token_ids"].numpy()[0].tolist()
    assert (folder / "labels.txt").read_text() == "a\ntwo lines\n"


@pytest.mark.slow
def test_an_embedders_prompt_is_inside_the_flatbuffer(small, tmp_path):
    model = small(bert_tf.TextEmbedder, prompt="query: ", max_length=LENGTH)
    folder = model.export(tmp_path / "out", format="tflite", fixed_length=LENGTH)
    found = np.concatenate([in_compiled_model(folder, text) for text in TEXTS])
    np.testing.assert_allclose(found, model.predict(TEXTS)["embedding"], atol=1e-4)


@pytest.mark.parametrize(
    ("task", "settings", "options", "message"),
    [
        ("classify", {}, {"format": "saved_model", "fixed_length": 16}, "a SavedModel has no fixed_length"),
        ("classify", {}, {"format": "tflite", "fixed_length": 513}, "512 positions, not 513"),
        ("classify", {}, {"format": "tflite", "fixed_length": 0}, "512 positions, not 0"),
        ("fill_mask", {}, {"format": "tflite", "fixed_length": 16}, "no export of a fixed length"),
        ("tag", {}, {"format": "mediapipe"}, "only classifies and embeds"),
        ("classify", {"pairs": True}, {"format": "mediapipe"}, "passes only one"),
    ],
)
def test_what_a_device_cannot_run_is_refused(small, tmp_path, task, settings, options, message):
    model = small(TASKS[task].model_type(), **SETTINGS.get(task, {}), **settings)
    with pytest.raises(bert_tf.InputError, match=message):
        model.export(tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "message"), [(CASED, "this model is cased"), (ROBERTA, "only BERT's tokenizer")])
def test_a_tokenizer_that_mediapipe_lacks_is_refused(name, message, tmp_path):
    tokenizer = bert_tf.Tokenizer.from_pretrained(name)
    encoder = bert_tf.BertEncoder(bert_tf.BertConfig(len(tokenizer.vocabulary), 4, 1, 1, 4), pooler=False)
    model = bert_tf.TextEmbedder(encoder, tokenizer, bert_tf.TextEmbedder.task_type())
    with pytest.raises(bert_tf.InputError, match=message):
        model.export(tmp_path / "out.tflite", format="mediapipe")
    assert not list(tmp_path.iterdir())


@needs_isolation
def test_mediapipe_gives_our_probabilities_and_nothing_below_the_threshold(trained, trained_folder, sample, command):
    texts = [*(text for text in sample[0][::3] if text.isascii()), "", "WHERE is it? " * 400, "[SEP] the"]
    expected = trained.predict(texts)
    threshold = float(np.sort(expected["score"])[4:6].mean())
    [printed] = command(f"export --model {trained_folder} --format mediapipe --threshold {threshold} --out one.tflite")
    found = ask_mediapipe(printed["path"], "classify", texts)
    assert found.count({}) == 5
    for scores, probabilities in zip(found, expected["probabilities"], strict=True):
        wanted = {
            label: value for label, value in zip(trained.labels, probabilities, strict=True) if value >= threshold
        }
        assert scores == pytest.approx(wanted, abs=1e-4)
    with pytest.raises(bert_tf.InputError, match="already exists"):
        trained.export("one.tflite", format="mediapipe")


@needs_isolation
@pytest.mark.slow
def test_mediapipe_gives_our_labels_on_sst2(tmp_path):
    texts = [line.split("\t")[0] for line in shared("data/glue/SST-2/dev.tsv").read_text().splitlines()[1:]]
    model = bert_tf.load(SST2)
    found = ask_mediapipe(model.export(tmp_path / "sst2.tflite", format="mediapipe"), "classify", texts)
    agreeing = np.array([max(scores, key=scores.get) for scores in found]) == model.predict(texts)["label"]
    print(agreeing.sum(), "of", len(texts))
    assert agreeing.mean() >= 0.995


@needs_isolation
@pytest.mark.slow_except("int4")
@pytest.mark.parametrize(("precision", "least"), [("float32", 0.99999), ("int8", 0.999), ("int4", 0.99)])
def test_mediapipe_gives_our_embeddings(precision, least, sample, tmp_path):
    model = bert_tf.TextEmbedder.from_pretrained(TINY, normalize=True, max_length=LENGTH)
    texts = [text for text in sample[0] if text.isascii()]
    folder = model.export(tmp_path / "out", precision, texts[::2], format="mediapipe", fixed_length=LENGTH)
    [graph] = schema.ModelT.InitFromPackedBuf((folder / "model.tflite").read_bytes()).subgraphs
    assert sum(tensor.type == schema.TensorType.INT4 for tensor in graph.tensors) == 2 * 6 * (precision == "int4")
    found = np.array(ask_mediapipe(folder / "model.tflite", "embed", texts[1::2]))
    assert (found * model.predict(texts[1::2])["embedding"]).sum(1).mean() > least
    np.testing.assert_allclose(found, bert_tf.load(folder).predict(texts[1::2])["embedding"], atol=0.01)


@needs_isolation
@pytest.mark.slow
def test_mediapipe_hides_no_label_whose_own_threshold_is_low(small, tmp_path):
    model = small(bert_tf.MultiLabelClassifier, labels=["a", "b"], threshold=0.999, thresholds={"b": 0.001})
    [found] = ask_mediapipe(model.export(tmp_path / "out.tflite", format="mediapipe"), "classify", TEXTS[:1])
    assert found["b"] == pytest.approx(model.predict(TEXTS[:1])["probabilities"][0, 1], abs=1e-4)
