import json
import platform
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import bert_tf
from bert_tf import hardware
from bert_tf.runtime import saved_model
from bert_tf.runtime.saved_model import GraphModel
from bert_tf.schema import formats
from bert_tf.schema.inputs import strings
from bert_tf.tokenization.size_checks import size_check_nodes
from tests.resources import TEXTS, assert_same, tf220

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN's kernels are for x86")

MANY = [*TEXTS, "many words " * 90]  # Enough tokens for the fused norm.


@pytest.fixture(scope="module")
def fused(trained, tmp_path_factory):
    return trained.export(tmp_path_factory.mktemp("fused"), fused=True)


def onednn_ops(graph):
    functions = graph.meta_graph.graph_def.library.function
    return sorted(node.op for function in functions for node in function.node_def if node.op.startswith("_Mkl"))


def assert_it_is_our_loaders_graph(fused, portable):
    untouched, ours = GraphModel(fused, fuse=False), GraphModel(portable)
    assert onednn_ops(untouched) == onednn_ops(ours) != []
    assert {node.op for node in size_check_nodes(untouched.meta_graph.graph_def.library)} == {"Assert"}
    request = {"text": strings(MANY, "text")}
    assert_same(untouched.run("serving_default", request), ours.run("serving_default", request))


def test_loaded_untouched_it_has_our_loaders_kernels_and_answers(fused, exported):
    assert_it_is_our_loaders_graph(fused, exported)


def test_bfloat16_is_fused_only_where_the_cpu_can_check_it(trained, sample, tmp_path):
    def export(fused):
        return trained.export(tmp_path, "bfloat16", *sample, max_loss=1, fused=fused)

    if hardware.cpu_has(hardware.BFLOAT16_FEATURES):
        assert_it_is_our_loaders_graph(export(True), export(False))
    else:
        with pytest.raises(bert_tf.InputError, match="runs only on a CPU with avx512_bf16"):
            export(True)


@pytest.mark.parametrize(("python", "onednn"), [("this", "0"), ("this", "1"), ("2.20", "1")])
def test_it_answers_through_the_cpp_loader(trained, fused, python, onednn, monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", onednn)
    signature = GraphModel(fused).signatures["serving_default"]
    names = (signature.inputs["text"].name, signature.outputs["probabilities"].name)
    program = [sys.executable if python == "this" else tf220("python"), Path(__file__).with_name("c_loader.py")]
    found = json.loads(subprocess.check_output([*program, fused, *names, *MANY]))
    np.testing.assert_allclose(found, trained.predict(MANY)["probabilities"].ravel(), atol=1e-5)


def test_tensorflows_python_loader_reads_it(trained, fused):
    answers = tf.saved_model.load(str(fused)).signatures["serving_default"](text=tf.constant(MANY))
    np.testing.assert_allclose(answers["probabilities"], trained.predict(MANY)["probabilities"], atol=1e-5)


def test_it_stays_on_an_x86_cpu(fused, monkeypatch):
    monkeypatch.setattr(saved_model, "default_device", lambda: "GPU")
    assert formats.SAVED_MODEL.read(fused)["fused"] and GraphModel(fused).device == "CPU"
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(bert_tf.InputError, match="needs an x86 CPU"):
        bert_tf.load(fused)


def test_the_images_user_can_read_it_wherever_the_umask_allows(fused, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    for path in (fused, *fused.rglob("*")):
        usual = tmp_path / ("folder" if path.is_dir() else "file")
        assert stat.S_IMODE(path.stat().st_mode) & 0o005 == stat.S_IMODE(usual.stat().st_mode) & 0o005


def test_tflite_cannot_be_fused(trained, tmp_path):
    with pytest.raises(bert_tf.InputError, match="only a SavedModel"):
        trained.export(tmp_path, format="tflite", fused=True)
