"""`bert-tf export`"""

import json
from pathlib import Path
from typing import Any

from absl import flags, logging

from bert_tf.checkpoints.graph_model import EXTRA_ASSETS
from bert_tf.checkpoints.versions import read_stamp
from bert_tf.cli.commands import SETTINGS, typed_flags
from bert_tf.cli.files import one_source, read_labelled, task_name
from bert_tf.data.glue import GLUE
from bert_tf.errors import InputError
from bert_tf.tasks.loading import load_trainable
from bert_tf.tasks.task_model import TaskModel


def run(values: flags.FlagValues) -> None:
    settings = {"pairs": GLUE[values.task].pairs} if values.task in GLUE else {}
    model = load_trainable(values.model, task_name(values), **settings | typed_flags(values, SETTINGS))
    x, y = _read(model, values) if values.data else (None, None)
    folder = model.export(Path(values.out), values.precision, x, y, values.max_loss)
    stored = read_stamp(folder / EXTRA_ASSETS)
    measured = {name: stored[name] for name in ("precision", "cpu_features", "measured") if "measured" in stored}
    print(json.dumps({"path": str(folder), "version": int(folder.name), **measured}))


def _read(model: TaskModel, values: flags.FlagValues) -> tuple[Any, Any]:
    source = one_source(values.data, "dev*", values, model.task)
    try:
        file = read_labelled(source, type(model.task))
    except InputError as error:
        if values.label_column:
            raise
        texts = [example.texts for example in model.task.read(source, False)]
        logging.warning("Only the agreement with float32 is measured, as no labels could be read: %s", error)
        return texts, None
    if model.task.metrics:
        file.checked_by(model)  # Names the line of a bad label.
    return file.texts, file.labels if model.task.metrics else None
