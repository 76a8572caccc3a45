"""`bert-tf export` and `bert-tf serve`."""

import dataclasses
import json
from pathlib import Path

from absl import flags

from bert_tf import storage
from bert_tf.cli.files import DEV, one_source, read_maybe_labelled, task_name
from bert_tf.cli.flags import SETTINGS, typed_flags
from bert_tf.cli.main import start_tensorflow
from bert_tf.errors import InputError
from bert_tf.runtime.loading import find_members
from bert_tf.schema import GLUE, formats
from bert_tf.schema.exporting import ExportOptions
from bert_tf.serving.settings import ServerSettings
from bert_tf.settings import Settings


def export(values: flags.FlagValues) -> None:
    settings = {"pairs": GLUE[values.task].pairs} if values.task in GLUE else {}
    task, load = find_members(values.model, task_name(values), settings | typed_flags(values, SETTINGS))
    options: Settings = {field.name: values[field.name].value for field in dataclasses.fields(ExportOptions)}
    ExportOptions(**options).check(task, bool(values.data))
    x, y = read_maybe_labelled(one_source(values.data, DEV, values, task), task) if values.data else (None, None)

    start_tensorflow()
    folder = load().export(values.out, x=x, y=y, **options)
    is_versioned = values.format == "saved_model"
    stored = (formats.SAVED_MODEL if is_versioned else formats.TFLITE).read(folder) if storage.is_folder(folder) else {}
    result = {"path": str(folder)} | ({"version": int(Path(folder).name)} if is_versioned else {})
    if "measured" in stored or values.fused:
        result |= {name: stored[name] for name in ("precision", "fused", "cpu_features", "measured") if name in stored}
    print(json.dumps(result))


def serve(values: flags.FlagValues) -> None:
    settings = ServerSettings(**values.flag_values_dict())
    if not (settings.model_base_path or settings.model_config_file):
        raise InputError("give --model_base_path or --model_config_file")

    start_tensorflow()
    from bert_tf.serving import server

    server.serve(settings)
