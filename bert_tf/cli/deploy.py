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
from bert_tf.runtime.loading import check_members, find_members
from bert_tf.schema import GLUE, formats
from bert_tf.schema.exporting import ExportOptions
from bert_tf.serving.settings import ServerSettings
from bert_tf.settings import Settings

_PRINTED = ("precision", "fused", "cpu_features", "measured", "fallback_threshold", "passed_on")


def export(values: flags.FlagValues) -> None:
    settings: Settings = {"pairs": GLUE[values.task].pairs} if values.task in GLUE else {}
    settings |= typed_flags(values, SETTINGS)
    task, load = find_members(values.model, task_name(values), settings)
    options: Settings = {field.name: values[field.name].value for field in dataclasses.fields(ExportOptions)}
    ExportOptions(**options).check(task, bool(values.data), bool(values.fallback))
    if values.fallback:
        teacher_task, load_teacher = find_members([values.fallback], task_name(values), settings)
        check_members({values.model[0]: task, values.fallback: teacher_task}, "a model and its fallback")
    x, y = read_maybe_labelled(one_source(values.data, DEV, values, task), task) if values.data else (None, None)

    start_tensorflow()
    folder = load().export(values.out, x=x, y=y, fallback=load_teacher() if values.fallback else None, **options)
    is_versioned = values.format == "saved_model"
    stored = (formats.SAVED_MODEL if is_versioned else formats.TFLITE).read(folder) if storage.is_folder(folder) else {}
    result = {"path": str(folder)} | ({"version": int(Path(folder).name)} if is_versioned else {})
    if "measured" in stored or values.fused:
        result |= {name: stored[name] for name in _PRINTED if name in stored}
    print(json.dumps(result))


def serve(values: flags.FlagValues) -> None:
    settings = ServerSettings(**values.flag_values_dict())
    if not (settings.model_base_path or settings.model_config_file):
        raise InputError("give --model_base_path or --model_config_file")

    start_tensorflow()
    from bert_tf.serving import server

    server.serve(settings)
