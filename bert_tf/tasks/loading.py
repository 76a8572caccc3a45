"""Opens a trained model without being told its task."""

import os
from pathlib import Path
from typing import Any

from bert_tf import formats
from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.checkpoints.heads import stored_task
from bert_tf.errors import InputError, listing
from bert_tf.hardware import check_cpu
from bert_tf.lite.model import MODEL_FILE, LiteModel
from bert_tf.tasks.choice import MultipleChoice
from bert_tf.tasks.classify import TextClassifier
from bert_tf.tasks.embed import TextEmbedder
from bert_tf.tasks.exported import ExportedModel, find_export
from bert_tf.tasks.features import FeatureExtractor
from bert_tf.tasks.fill_mask import MaskFiller
from bert_tf.tasks.multi_label import MultiLabelClassifier
from bert_tf.tasks.qa import QuestionAnswerer
from bert_tf.tasks.regress import TextRegressor
from bert_tf.tasks.tag import TokenTagger
from bert_tf.tasks.task import Task
from bert_tf.tasks.task_model import TaskModel

_MODELS: tuple[type[TaskModel], ...] = (
    TextClassifier,
    MultiLabelClassifier,
    TextRegressor,
    TokenTagger,
    QuestionAnswerer,
    MultipleChoice,
    TextEmbedder,
    FeatureExtractor,
    MaskFiller,
)
TASKS = {model.task_type.name: model for model in _MODELS}


def load(name_or_folder: str | Path, task: str | None = None, **settings: Any) -> Any:
    """Return the model that a Hub name, a model folder or an export holds. `settings` go to its `from_pretrained`.

    Any model can be loaded with `task="embed"` or `task="features"`.
    """
    parent, name = os.path.split(name_or_folder)
    if not (export := find_export((parent or ".") if name == MODEL_FILE else name_or_folder)):
        return load_trainable(name_or_folder, task, **settings)
    if (export / MODEL_FILE).is_file():
        lite = LiteModel(export)
        return ExportedModel(exported_task(name_or_folder, lite.settings, task, settings), lite.run)
    if not (stored := formats.SAVED_MODEL.read(export)):
        raise InputError(f"{export} is a SavedModel, but not one that bert-tf exported")
    check_cpu(export, stored)
    return ExportedModel.in_process(exported_task(name_or_folder, stored, task, settings), export)


def exported_task(source: str | Path, stored: dict[str, Any], task: str | None, settings: dict[str, Any]) -> Task:
    """The task that an export's stored settings describe, if the caller asks for nothing else."""
    if settings or task not in (None, stored["task"]):
        fixed = listing(settings) or "task"
        raise InputError(f'{source} is an export for "{stored["task"]}", so its {fixed} cannot be changed')
    task_type = _model_type(stored["task"]).task_type
    return task_type(**task_type.own_settings(stored))


def load_trainable(name_or_folder: str | Path, task: str | None = None, **settings: Any) -> TaskModel:
    checkpoint = Checkpoint(name_or_folder)
    model_type = _model_type(task or stored_task(checkpoint))
    if not model_type.has_head(checkpoint):
        raise InputError(f'{name_or_folder} has no head for the task "{model_type.task_type.name}"; fine-tune it first')
    return model_type.from_checkpoint(checkpoint, **settings)


def _model_type(task: str) -> type[TaskModel]:
    if task not in TASKS:
        raise InputError(f'"{task}" is not one of the tasks of this release: {listing(TASKS)}')
    return TASKS[task]
