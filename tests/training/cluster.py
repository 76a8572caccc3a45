"""Run as a script: `worker ADDRESS...  INDEX`, or `train ADDRESS... CORPUS OUT`, which drives them as a TPU's hosts."""

import json
import os
import signal
import sys
from pathlib import Path

import bert_tf

# ruff: isort: off
import keras
import tensorflow as tf

TEXTS = [f"order {index} is late " * (1 + index % 4) for index in range(12)]


class Killer(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs):
        if os.environ.get("KILLED_AT_STEP") == str(self.model.optimizer.iterations.numpy()):
            os.kill(os.getpid(), signal.SIGKILL)


def train(strategies, corpus, out):
    """Pretrains under one, and fine-tunes the result under the other. Returns the step that it resumed from."""
    keras.utils.set_random_seed(0)
    tokenizer = bert_tf.Tokenizer.from_pretrained(corpus)
    config = bert_tf.BertConfig(len(tokenizer.vocabulary), 16, 1, 2, 32, "gelu", 0.0, 0.0, initializer_range=0.2)
    shared = {"batch_size": 6, "precision": "float32", "learning_rate": 1e-3, "seed": 0, "steps_per_execution": 2}
    shared["xla"] = strategies[0].num_replicas_in_sync > 1
    recipe = bert_tf.PretrainingRecipe(max_steps=6, max_length=32, checkpoint_steps=2, **shared)
    with strategies[0].scope():
        model = bert_tf.Pretrainer(bert_tf.BertEncoder(config), tokenizer, recipe)
    model.fit(corpus, checkpoint_folder=out / "checkpoints", callbacks=[Killer()], verbose=False)
    model.save_pretrained(out / "pretrained")
    keras.utils.set_random_seed(0)
    with strategies[1].scope():
        tuned = bert_tf.TextRegressor.from_pretrained(out / "pretrained", max_length=32)
    tuned.fit(TEXTS, range(12), epochs=1, validation_data=(TEXTS[:6], range(6)), verbose=0, **shared)
    tuned.save_pretrained(out / "tuned")
    return model.resumed_from_step


def main(role, first, second, *arguments):
    cluster = tf.train.ClusterSpec({"worker": [first, second]})
    if role == "worker":
        tf.distribute.Server(
            cluster, "worker", int(arguments[0]), "grpc", tf.compat.v1.ConfigProto(device_count={"CPU": 2})
        ).join()
    # As with `TPUClusterResolver.connect`, the first worker becomes the default device.
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, master=first, rpc_layer="grpc")
    tf.config.experimental_connect_to_cluster(resolver)
    assert "/job:worker" in tf.zeros([]).device
    # Only TPUStrategy can span hosts from one program, so each worker gets a strategy over its own two devices.
    devices = [[f"/job:worker/replica:0/task:{task}/device:CPU:{index}" for index in range(2)] for task in range(2)]
    strategies = [tf.distribute.MirroredStrategy(each, tf.distribute.ReductionToOneDevice()) for each in devices]
    print(json.dumps(train(strategies, *map(Path, arguments))))


if __name__ == "__main__":
    main(*sys.argv[1:])
