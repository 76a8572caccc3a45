import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import torch
import transformers

import bert_tf
from bert_tf.hub import locate
from tests.resources import CASED, SST2, TEXTS, TINY


def their_logits(folder, *columns):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32
    )
    assert not any(report.values()), report
    return model(**tokenizer(*columns, padding=True, return_tensors="pt")).logits.detach().numpy()


def our_logits(model, *columns):
    return model(model.tokenizer(*columns)).numpy()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    change(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


@pytest.fixture
def copy(trained_folder, tmp_path):
    return shutil.copytree(trained_folder, tmp_path / "copy")


def test_transformers_reads_our_folder(trained, trained_folder):
    columns = (TEXTS, TEXTS[::-1])
    np.testing.assert_allclose(their_logits(trained_folder, *columns), our_logits(trained, *columns), atol=1e-4, rtol=0)
    assert list(transformers.AutoConfig.from_pretrained(trained_folder).id2label.values()) == trained.labels


def test_distilbert_matches_transformers_in_and_out(tmp_path):
    model = bert_tf.load(SST2)
    model.save_pretrained(tmp_path)
    assert (model.labels, model.max_length) == (["NEGATIVE", "POSITIVE"], 512)
    for source in (SST2, tmp_path):
        np.testing.assert_allclose(our_logits(model, TEXTS), their_logits(source, TEXTS), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_cased_bert_base_matches_transformers_on_the_way_out(tmp_path):
    model = bert_tf.TextClassifier.from_pretrained(CASED, labels=["a", "b", "c"])
    model.save_pretrained(tmp_path)
    np.testing.assert_allclose(our_logits(model, TEXTS), their_logits(tmp_path, TEXTS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "activation"), [(torch.float32, "gelu_new"), (torch.bfloat16, "relu"), (torch.float16, "gelu")]
)
def test_we_read_what_transformers_saves_in_shards_and_low_precision(dtype, activation, tmp_path):
    model = transformers.BertForSequenceClassification.from_pretrained(TINY, num_labels=3, hidden_act=activation)
    model.to(dtype).save_pretrained(tmp_path, max_shard_size="4MB")
    transformers.AutoTokenizer.from_pretrained(TINY).save_pretrained(tmp_path)
    np.testing.assert_allclose(our_logits(bert_tf.load(tmp_path), TEXTS), their_logits(tmp_path, TEXTS), atol=1e-4)


def test_a_saved_model_folder_reloads_whole(trained, trained_folder):
    model = bert_tf.load(trained_folder)
    assert model.settings() == trained.settings()
    np.testing.assert_array_equal(our_logits(model, TEXTS), our_logits(trained, TEXTS))


def test_googles_tf1_checkpoint_loads_with_its_classifier(trained, trained_folder, tmp_path):
    """Written by a TF1 Saver under the variable names of google-research/bert, optimizer slots included."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        for name, tensor in safetensors.numpy.load_file(trained_folder / "model.safetensors").items():
            name = re.sub(r"layer\.(\d+)", r"layer_\1", name).replace("_embeddings.weight", "_embeddings")
            name = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
            name = name.replace("classifier.weight", "output_weights").replace("classifier.bias", "output_bias")
            name = name.replace(".weight", ".kernel").replace(".", "/")
            for slot in ("", "/adam_m", "/adam_v"):
                tf.Variable((tensor.T if name.endswith("kernel") else tensor) * (not slot), name=name + slot)
        tf.compat.v1.train.create_global_step()
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.train.Saver().save(session, str(tmp_path / "bert_model.ckpt"), write_state=False)
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 512}
    (tmp_path / "bert_config.json").write_text(json.dumps(sizes))
    shutil.copy(trained_folder / "vocab.txt", tmp_path)

    model = bert_tf.TextClassifier.from_pretrained(tmp_path, labels=trained.labels)
    np.testing.assert_array_equal(our_logits(model, TEXTS), our_logits(trained, TEXTS))


@pytest.mark.parametrize(("name", "lowercase"), [(TINY, True), (CASED, False)])
def test_without_settings_the_vocabulary_tells_its_case(name, lowercase, tmp_path):
    shutil.copy(locate(name, weights=False) / "vocab.txt", tmp_path)
    assert bert_tf.Tokenizer.from_pretrained(tmp_path).config.do_lower_case is lowercase


@pytest.mark.parametrize(
    "name", ["bert.encoder.layer.1.output.dense.bias", "bert.pooler.dense.weight", "classifier.weight"]
)
def test_a_missing_tensor_is_named(copy, name):
    edit_tensors(copy, lambda tensors: tensors.pop(name))
    with pytest.raises(bert_tf.InputError, match=f"lacks {name.removeprefix('bert.')}"):
        bert_tf.load(copy)


def test_a_tensor_of_the_wrong_shape_is_named(copy):
    name = "encoder.layer.0.intermediate.dense.weight"
    edit_tensors(copy, lambda tensors: tensors.update({f"bert.{name}": np.zeros((128, 512), "float32")}))
    with pytest.raises(bert_tf.InputError, match=rf"{name} has shape \(128, 512\).*\(512, 128\)"):
        bert_tf.load(copy)


def test_a_checkpoint_without_a_pooler_gets_one_only_with_a_new_head(copy, caplog):
    edit_tensors(copy, lambda tensors: [tensors.pop(f"bert.pooler.dense.{part}") for part in ("weight", "bias")])
    assert bert_tf.BertEncoder.from_pretrained(copy).pooler is None
    with pytest.raises(bert_tf.InputError, match=r"lacks pooler\.dense"):
        bert_tf.load(copy)
    assert bert_tf.TextClassifier.from_pretrained(copy, labels=["x", "y"]).encoder.pooler.kernel.numpy().std() > 0.01
    assert "has no pooler" in caplog.text


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "longformer"}, 'model_type "longformer" is not supported'),
        ("config.json", {"hidden_act": "swish"}, 'hidden_act "swish" is not supported'),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type='relative_key'"),
        ("config.json", {"add_cross_attention": True}, "add_cross_attention=True"),
        ("config.json", {"num_hidden_layers": 1}, r"no place for: encoder\.layer\.1"),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"30522": {"content": "<url>"}}}, "has 30523 tokens"),
        ("bert_tf.json", {"format_version": 2}, "format version 2"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(copy, file, changes, message):
    edit_json(copy / file, **changes)
    with pytest.raises(bert_tf.InputError, match=message):
        bert_tf.load(copy)


@pytest.mark.parametrize(
    ("changes", "task"),
    [
        ({"problem_type": "multi_label_classification"}, "multi_label"),
        ({"architectures": ["BertForTokenClassification"]}, "tag"),
    ],
)
def test_a_published_config_tells_the_task(copy, changes, task):
    (copy / "bert_tf.json").unlink()
    edit_json(copy / "config.json", **changes)
    assert bert_tf.load(copy).task.name == task
    with pytest.raises(bert_tf.InputError, match=f'no head for single-label classification.*"{task}"'):
        bert_tf.TextClassifier.from_pretrained(copy)


def test_cut_files_are_refused(copy):
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:1_000_000])
    for name in ("model.safetensors", "pytorch_model.bin"):
        weights = weights.rename(copy / name)
        with pytest.raises(bert_tf.InputError, match="damaged or incomplete"):
            bert_tf.load(copy)


def test_pytorchs_weights_are_read_where_pytorch_is_installed(trained, copy, monkeypatch):
    tensors = {
        name: torch.tensor(each) for name, each in safetensors.numpy.load_file(copy / "model.safetensors").items()
    }
    torch.save(tensors, copy / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (copy / "model.safetensors").unlink()
    with pytest.raises(bert_tf.InputError, match=r"from before PyTorch 1\.6"):
        bert_tf.load(copy)
    torch.save(tensors, copy / "pytorch_model.bin")
    np.testing.assert_array_equal(our_logits(bert_tf.load(copy), TEXTS), our_logits(trained, TEXTS))
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(bert_tf.InputError, match=r'pip install "\.\[torch\]"'):
        bert_tf.load(copy)


def test_code_in_a_pickle_never_runs(copy):
    class Intruder:
        def __reduce__(self):
            return Path.touch, (copy / "ran",)

    torch.save({"classifier.bias": Intruder()}, copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    with pytest.raises(bert_tf.InputError, match="holds more than tensors"):
        bert_tf.load(copy)
    assert not (copy / "ran").exists()


def test_the_stored_head_follows_the_order_of_the_labels_and_other_labels_get_a_new_one(trained, trained_folder):
    reordered = bert_tf.TextClassifier.from_pretrained(trained_folder, labels=trained.labels[::-1])
    np.testing.assert_allclose(our_logits(reordered, TEXTS)[:, ::-1], our_logits(trained, TEXTS), atol=1e-6)
    other = bert_tf.TextClassifier.from_pretrained(trained_folder, labels=list("wxyz"))
    assert not other.classifier.bias.numpy().any()


def test_saving_again_keeps_the_users_files_and_a_failed_save_keeps_the_model(trained, copy, monkeypatch):
    (copy / "notes.txt").write_text("mine")
    trained.save_pretrained(copy)
    before = {file.name: file.read_bytes() for file in copy.iterdir()}
    assert before["notes.txt"] == b"mine"

    def fail(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fail)
    with pytest.raises(OSError, match="No space"):
        trained.save_pretrained(copy)
    assert {file.name: file.read_bytes() for file in copy.iterdir()} == before
