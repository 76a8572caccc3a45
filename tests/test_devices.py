"""What can be known of a GPU or a TPU without one."""

import json
import platform
import re
import subprocess

import pytest
import tensorflow as tf
from bert_tf.serving.servable import Servable
from bert_tf.serving.settings import ServerSettings
from tensorflow.python.framework import kernels

import bert_tf
from bert_tf import devices, hardware, internals
from bert_tf.runtime import saved_model
from bert_tf.runtime.saved_model import ONEDNN_OPS, GraphModel
from bert_tf.tasks.fitting import for_step
from bert_tf.training.optimizer import RecipeOptimizer
from tests.resources import ROOT, SAMPLE, TEXTS, TINY, Server, tf220


def machine(root, files, driver=None):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    if driver:
        (root / "sys/bus/pci/devices/0000:01:00.0/driver").symlink_to(f"../../drivers/{driver}")
    return root


def on_bus(vendor, kind):
    return {"sys/bus/pci/devices/0000:01:00.0/vendor": vendor, "sys/bus/pci/devices/0000:01:00.0/class": kind}


@pytest.mark.parametrize(
    ("files", "driver", "expected"),
    [
        ({"dev/nvidia0": ""}, None, True),
        ({"usr/lib/wsl/lib/libcuda.so.1": ""}, None, True),
        (on_bus("0x10de\n", "0x030200\n"), None, True),
        (on_bus("0x10de\n", "0x030000\n"), "nouveau", True),
        (on_bus("0x10de\n", "0x030200\n"), "nvidia", False),  # The card of a container's host.
        (on_bus("0x10de\n", "0x040300\n"), None, False),  # Sound.
        (on_bus("0x8086\n", "0x030000\n"), "i915", False),
        ({"dev/nvidiactl": ""}, None, False),
    ],
)
def test_a_card_is_found_with_or_without_its_driver(tmp_path, files, driver, expected):
    assert hardware.has_nvidia_card(machine(tmp_path, files, driver)) is expected


@pytest.fixture
def unusable_card(monkeypatch):
    if tf.config.list_physical_devices("GPU"):
        pytest.skip("TensorFlow can use this machine's GPU")
    monkeypatch.setattr(devices, "has_nvidia_card", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.slow
def test_an_unusable_card_stops_a_command_until_the_cpu_is_chosen(unusable_card, command, exported, monkeypatch):
    line = f"finetune --model {TINY} --train {SAMPLE} --out out --max_steps 1 --precision float32"
    for start in (lambda: command(line), lambda: Servable("m", 1, exported, ServerSettings())):
        with pytest.raises(bert_tf.InputError, match=r"cannot use it.*(\[gpu\]|nvidia-smi).*CUDA_VISIBLE_DEVICES=-1"):
            start()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    command(line)
    assert re.search(r"Using the CPU \(\d+ cores?\), in float32\.", command.stderr)


def test_a_graph_for_a_gpu_gets_no_onednn_kernels_and_no_tf32(exported, monkeypatch):
    monkeypatch.setattr(saved_model, "default_device", lambda: "GPU")
    rounding, callable_for = [], internals.session_callable

    def spying(*arguments):
        rounding.append(tf.config.experimental.tensor_float_32_execution_enabled())
        return callable_for(*arguments)

    monkeypatch.setattr(internals, "session_callable", spying)
    tf.config.experimental.enable_tensor_float_32_execution(True)
    graph = GraphModel(exported)
    graph.run("serving_default", {"text": bert_tf.schema.inputs.strings(TEXTS, "text")})
    ops = {node.op for function in graph.meta_graph.graph_def.library.function for node in function.node_def}
    assert graph.device == "GPU" and not ops & ONEDNN_OPS
    assert rounding == [False] and tf.config.experimental.tensor_float_32_execution_enabled()


def has_gpu_kernel(node):
    def allows(constraint):
        given = node.attr[constraint.name]
        return set(given.list.type or [given.type]) <= set(constraint.allowed_values.list.type)

    found = kernels.get_registered_kernels_for_op(node.op).kernel
    return any(each.device_type in ("GPU", "DEFAULT") and all(map(allows, each.constraint)) for each in found)


@pytest.mark.slow_except("float32")
@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="needs the GPU kernels' registrations")
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_every_op_of_the_padding_free_step_has_a_gpu_kernel(small, precision):
    """One that has none is run on the CPU, with its inputs copied there and back."""
    model = small(bert_tf.TextClassifier, layers_deep=2, labels=["a", "b"])
    batches = for_step(model, model.token_batches(model.predictor.labelled(TEXTS[:2], [0, 1]), 2, None))
    model.start_run(recipe := bert_tf.Recipe(precision=precision), {}, None)
    model.optimizer = RecipeOptimizer(recipe, 10)
    model.optimizer.build(model.trainable_weights)
    model.build_metrics(next(iter(batches)))
    graph = tf.function(model.train_step, autograph=False).get_concrete_function(batches.element_spec).graph
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(node for function in definition.library.function for node in function.node_def)]
    assert {"Where", "GatherV2", "ResourceApplyAdam"} <= {node.op for node in nodes}
    assert not has_gpu_kernel(tf.compat.v1.NodeDef(op="Erf", attr={"T": {"type": tf.complex64.as_datatype_enum}}))
    assert {(node.op, node.name) for node in nodes if not has_gpu_kernel(node)} == set()


def test_the_tpu_lock_pins_everything_and_has_no_plain_tensorflow():
    lines = [line for line in (ROOT / "requirements-tpu.txt").read_text().splitlines() if not line.startswith("#")]
    names = {re.fullmatch(r"([\w-]+)==[\w.]+", line)[1] for line in lines}
    assert {"tensorflow-tpu", "libtpu"} <= names and "tensorflow" not in names
    subprocess.run([tf220("pip"), "check"], check=True)


def test_the_commands_run_under_tensorflow_2_20(corpus, size_file, tmp_path):
    fused = "--fused" * (platform.machine() == "x86_64")
    lines = [
        f"pretrain --corpus {corpus.folder} --size {size_file} --max_steps 2 --batch_size 4 --max_length 32 --out bert",
        f"finetune --model bert --train {SAMPLE} --max_steps 2 --xla --steps_per_execution 2 --out tuned",
        f"export --model tuned --out served {fused}",
    ]
    script = f"""
from bert_tf.cli.main import run_command
for name, *arguments in map(str.split, {lines}):
    run_command(name, arguments)
import tensorflow
assert tensorflow.__version__.startswith("2.20.")
"""
    printed = subprocess.check_output([tf220("python"), "-c", script], cwd=tmp_path, text=True, timeout=600)
    assert [json.loads(line).get("steps") for line in printed.splitlines()] == [2, 2, None]
    with Server(tmp_path / "served", (tf220("bert-tf"), "serve")) as server:
        found = server.predict(inputs={"text": TEXTS})[1]["outputs"]["probabilities"]
    expected = bert_tf.load(tmp_path / "tuned").predict(TEXTS)["probabilities"]
    assert found == [pytest.approx(row, abs=1e-5) for row in expected.tolist()]
