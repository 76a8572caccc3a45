"""Opens a trained model without being told its task."""

from pathlib import Path
from typing import Any

from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.errors import InputError, listing
from bert_tf.tasks.classify import TextClassifier
from bert_tf.tasks.exported import ExportedModel, find_export

TASKS = {model.task: model for model in (TextClassifier,)}


def load(name_or_folder: str | Path, **kwargs: Any) -> TextClassifier | ExportedModel:
    """Return the model that a Hub name, a model folder or an export holds. `kwargs` go to its `from_pretrained`."""
    if export := find_export(Path(name_or_folder).expanduser()):
        if kwargs:
            raise InputError(f"{name_or_folder} is an export, so its {listing(kwargs)} cannot be changed")
        return ExportedModel(export)
    return load_trainable(name_or_folder, **kwargs)


def load_trainable(name_or_folder: str | Path, **kwargs: Any) -> TextClassifier:
    checkpoint = Checkpoint(name_or_folder)
    task = checkpoint.settings.get("task", TextClassifier.task)
    if task not in TASKS:
        raise InputError(f'{name_or_folder} is a model for the task "{task}"; this release has: {listing(TASKS)}')
    return TASKS[task].from_checkpoint(checkpoint, **kwargs)
