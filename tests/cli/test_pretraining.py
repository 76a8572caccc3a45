import json
import os
import subprocess

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from bert_tf.cli.main import run_command
from tests.resources import BERT_TF, SAMPLE, free_ports, wait_until


@pytest.fixture
def command(capsys):
    """Runs one in this process, which saves starting TensorFlow, and returns its JSON line."""

    def run(name, *arguments):
        run_command(name, list(map(str, arguments)))
        return json.loads(capsys.readouterr().out)

    return run


def test_from_text_to_a_fine_tuned_model(command, corpus_file, size_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("vocab", "--corpus", corpus_file, "--out", "words", "--vocab_size", 200)["vocab_size"] == 200
    assert command("prepare", "--corpus", corpus_file, "--out", "shards", "--vocab", "words")["documents"] == 12
    flags = ["--max_steps=10", "--batch_size=4", "--max_length=32", "--checkpoint_steps=4"]
    scores = command("pretrain", "--corpus", "shards", "--out", "bert", "--size", size_file, *flags)
    assert {"mlm_accuracy", "nsp_accuracy", "perplexity", "unigram_perplexity", "tokens_per_second"} <= scores.keys()
    assert (scores["steps"], scores["resumed_from_step"], list(tmp_path.glob("bert/checkpoints/*"))) == (10, 0, [])
    events = [
        tf.compat.v1.Event.FromString(record.numpy())
        for record in tf.data.TFRecordDataset(tf.io.gfile.glob("bert/logs/*"))
    ]
    curve = {
        event.step: value.simple_value
        for event in events
        for value in event.summary.value
        if value.tag == "held_out/perplexity"
    }
    assert (list(curve), min(curve.values())) == (list(range(11)), pytest.approx(scores["perplexity"]))
    assert scores["perplexity_before"] == pytest.approx(curve[0])
    with pytest.raises(ValueError, match="holds a finished model"):
        command("pretrain", "--corpus", "shards", "--out", "bert")

    (tmp_path / "mine/checkpoints").mkdir(parents=True)
    (tmp_path / "mine/checkpoints/epoch1.pt").touch()
    with pytest.raises(ValueError, match="already exists"):
        command("pretrain", "--corpus", "shards", "--out", "mine")

    further = command(
        "pretrain", "--model", "bert", "--corpus", corpus_file, "--out", f"file://{tmp_path}/more", *flags
    )
    assert further["perplexity"] < scores["perplexity"]
    assert command("finetune", "--model", "more", "--train", SAMPLE, "--out", "tuned", "--max_steps=2")["steps"] == 2


@pytest.mark.slow
def test_two_workers_match_one_after_one_is_killed(command, corpus_file, size_file, tmp_path):
    (size := tmp_path / "size.toml").write_text(
        size_file.read_text() + "hidden_dropout_prob = 0\nattention_probs_dropout_prob = 0\n"
    )
    flags = [f"--corpus={corpus_file}", f"--size={size}", "--max_steps=40", "--batch_size=6", "--max_length=32"]
    flags += ["--checkpoint_steps=5", "--precision=float32", "--vocab_size=200"]

    def start():
        cluster = {"worker": [f"127.0.0.1:{port}" for port in free_ports(2)]}
        return [
            subprocess.Popen(
                [BERT_TF, "pretrain", *flags, f"--out={tmp_path}/two", "--strategy=multi_worker"],
                env=os.environ
                | {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})},
                stdout=subprocess.PIPE,
            )
            for index in range(2)
        ]

    workers = start()
    try:
        wait_until(lambda: workers[0].poll() is not None or any(tmp_path.glob("two/checkpoints/*/state.json")), 300)
        workers[1].kill()
        assert workers[0].wait(120) != 0
        workers += start()
        first, second = (json.loads(worker.communicate(timeout=300)[0]) for worker in workers[2:])
    finally:
        for worker in workers:
            worker.kill()
    alone = command("pretrain", *flags, f"--out={tmp_path}/one")
    assert first["resumed_from_step"] == second["resumed_from_step"] >= 5
    assert first["perplexity"] == pytest.approx(alone["perplexity"], rel=1e-4)
    one, two = (safetensors.numpy.load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    for name in one:
        np.testing.assert_allclose(two[name], one[name], atol=2e-4)


@pytest.mark.slow
def test_xla_compiles_the_whole_step_once_for_each_length(corpus, size_file, tmp_path):
    flags = [f"--corpus={corpus.folder}", f"--size={size_file}", f"--out={tmp_path}/out", "--xla", "--batch_size=4"]
    flags += ["--max_steps=8", "--short_length=16", "--max_length=32", "--long_fraction=0.5"]
    dump = {"XLA_FLAGS": f"{os.environ['XLA_FLAGS']} --xla_dump_to={tmp_path}/xla"}
    subprocess.run([BERT_TF, "pretrain", *flags], env=os.environ | dump, check=True, timeout=600)
    modules = [file.name for file in tmp_path.glob("xla/*.before_optimizations.txt")]
    assert sorted(name.split("inference_")[1].split("_step")[0] for name in modules) == ["train", "train"]
