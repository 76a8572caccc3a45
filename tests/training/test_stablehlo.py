"""The GPU benchmark's programs are the steps that `fit` runs."""

import importlib
import itertools
import json
import subprocess
import sys

import pytest

import bert_tf
from bert_tf.pretraining.batches import SplitCorpus, training_batches
from tests.resources import ROOT


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pretraining", "fine_tuning"])
def test_jax_gives_the_loss_that_tensorflow_does(gpu, kind, small, sample, pretrainer, corpus, tmp_path):
    if kind == "pretraining":
        model = pretrainer(long_fraction=0)
        recipe, steps = model.recipe, list(training_batches(SplitCorpus(corpus), corpus.tokenizer, model.recipe, 0))
    else:
        model = small(bert_tf.TextClassifier, dropout=0.0, labels=sorted(set(sample[1])))
        recipe = bert_tf.Recipe(precision="float32", learning_rate=0.05, warmup_fraction=0)
        steps = list(itertools.islice(gpu.fine_tuning_steps(model, *sample, len(sample[0])), 3))
    gpu.prepare_step(model, recipe, steps[0])
    gpu.write_steps(model, steps, tmp_path, most_values=10**6)
    command = [sys.executable, ROOT / "benchmarks/contender.py", "gpu_run", "Ours", tmp_path]
    *_, answer = subprocess.check_output(command, input="{}\n", text=True).splitlines()

    model.jit_compile = False
    model.make_train_function()
    losses = [float(model.train_function.run(batch)["loss"]) for batch in steps]
    assert losses[-1] != pytest.approx(losses[0], rel=1e-3)
    assert json.loads(answer)["loss"] == pytest.approx(losses[-1], rel=1e-4)
