"""`bert-tf export`"""

import json
from pathlib import Path

from absl import flags

from bert_tf.cli.commands import SETTINGS, typed_flags
from bert_tf.cli.files import task_name
from bert_tf.data.glue import GLUE
from bert_tf.tasks.loading import load_trainable


def run(values: flags.FlagValues) -> None:
    settings = {"pairs": GLUE[values.task].pairs} if values.task in GLUE else {}
    model = load_trainable(values.model, task_name(values), **settings | typed_flags(values, SETTINGS))
    folder = model.export(Path(values.out))
    print(json.dumps({"path": str(folder), "version": int(folder.name)}))
