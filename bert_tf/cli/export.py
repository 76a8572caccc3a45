"""`bert-tf export`"""

import json
from pathlib import Path

from absl import flags

from bert_tf import formats
from bert_tf.cli.commands import SETTINGS, typed_flags
from bert_tf.cli.files import DEV, one_source, read_maybe_labelled, task_name
from bert_tf.readers.glue import GLUE
from bert_tf.tasks.loading import load_trainable


def run(values: flags.FlagValues) -> None:
    settings = {"pairs": GLUE[values.task].pairs} if values.task in GLUE else {}
    model = load_trainable(values.model, task_name(values), **settings | typed_flags(values, SETTINGS))
    x, y = read_maybe_labelled(one_source(values.data, DEV, values, model.task), model) if values.data else (None, None)
    folder = model.export(values.out, values.precision, x, y, values.max_loss, values.format)
    is_versioned = values.format == "saved_model"
    stored = (formats.SAVED_MODEL if is_versioned else formats.TFLITE).read(folder)
    result = {"path": str(folder)} | ({"version": int(Path(folder).name)} if is_versioned else {})
    if "measured" in stored:
        result |= {name: stored[name] for name in ("precision", "cpu_features", "measured") if name in stored}
    print(json.dumps(result))
