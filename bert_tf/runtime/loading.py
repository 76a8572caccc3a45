"""Opens a trained model without being told its task. Its settings are read first, which needs no TensorFlow."""

import dataclasses
import importlib
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from bert_tf import storage
from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.errors import InputError, listing
from bert_tf.hardware import check_cpu
from bert_tf.runtime.predictor import Predictor
from bert_tf.schema import formats, stored_task, task_row
from bert_tf.schema.formats import MODEL_FILE
from bert_tf.schema.task import Task
from bert_tf.settings import Setting, Settings

if TYPE_CHECKING:
    from bert_tf.tasks.model import TaskModel


class FoundModel(NamedTuple):
    """A model whose small files have been checked, and whose weights are yet to be read."""

    task: Task
    load: "Callable[[], TaskModel | Predictor]"
    needs_tensorflow: bool = True


def load(name_or_folder: str | Path, task: str | None = None, **settings: Setting) -> "TaskModel | Predictor":
    """Return the model that a Hub name, a model folder or an export holds.

    Args:
        name_or_folder: A Hub name or a model folder, which give a Keras model. Or one version of an export, the folder
            of its versions, or a TFLite folder, which give a `Predictor`.
        task: By default, the one that the model was trained for. Any encoder can do "embed" and "features".
        settings: Arguments of that task's `from_pretrained`, such as `max_length`. An export's are fixed.

    >>> bert_tf.load("google/bert_uncased_L-2_H-128_A-2", task="embed").predict(["Hello"])["embedding"].shape
    (1, 128)
    """
    return find_model(name_or_folder, task, settings).load()


def find_model(name_or_folder: str | Path, task: str | None, settings: Settings) -> FoundModel:
    parent, name = os.path.split(name_or_folder)
    if not (export := _find_export((parent or ".") if name == MODEL_FILE else name_or_folder)):
        return FoundModel(*find_trainable(name_or_folder, task, settings))
    is_lite = (export / MODEL_FILE).is_file()
    if not (stored := (formats.TFLITE if is_lite else formats.SAVED_MODEL).read(export)):
        raise InputError(
            f"{export} is a {'TFLite model' if is_lite else 'SavedModel'}, but not one that bert-tf exported"
        )
    check_cpu(export, stored)
    found = exported_task(name_or_folder, stored, task, settings)

    def open_export() -> Predictor:
        if is_lite:
            from bert_tf.runtime.lite import LiteModel

            return LiteModel(export)
        from bert_tf.runtime.saved_model import open_saved_model

        return open_saved_model(found, export)

    return FoundModel(found, open_export, needs_tensorflow=not is_lite)


def find_trainable(
    name_or_folder: str | Path, task: str | None, settings: Settings
) -> "tuple[Task, Callable[[], TaskModel]]":
    """The task of a Hub model or a model folder, and the function that loads it."""
    checkpoint = Checkpoint(name_or_folder)
    row = task_row(task or checkpoint.task)
    if not row.schema.has_head(checkpoint):
        raise InputError(f'{name_or_folder} has no head for the task "{row.schema.name}"; fine-tune it first')
    found, keeps_head = row.schema.for_checkpoint(checkpoint, settings)
    return found, lambda: row.model_type().assemble(checkpoint, found, keeps_head)


def find_members(
    names: Sequence[str | Path], task: str | None, settings: Settings
) -> "tuple[Task, Callable[[], TaskModel]]":
    """Like `find_trainable`, for one model or for an ensemble of several."""
    if len(names) == 1:
        return find_trainable(names[0], task, settings)
    tasks, loaders = zip(*(find_trainable(name, task, settings) for name in names), strict=True)

    def load_all() -> "TaskModel":
        return importlib.import_module("bert_tf.tasks.ensemble").joined([load() for load in loaders])

    return check_members(dict(zip(map(str, names), tasks, strict=True))), load_all


def check_members(tasks: Mapping[str, Task], members: str = "the models of an ensemble") -> Task:
    """From the members' tasks, by their names, to their ensemble's: the first's, with the least length."""
    (first_name, first), *_ = tasks.items()
    if not first.has_logits:
        raise InputError(f'the task "{first.name}" has no ensembles, as each model\'s vectors mean something else')
    shared: dict[str, Callable[[Task], object]] = {
        "task": lambda task: task.name,
        "labels": lambda task: listing(sorted(getattr(task, "labels", ())), 10**6),
        "activation": lambda task: getattr(task, "activation", None),
    }
    stated = {name: task.pairs for name, task in tasks.items() if getattr(task, "pairs", None) is not None}  # type: ignore[attr-defined]
    for (what, of), (name, task) in itertools.product(shared.items(), tasks.items()):
        if of(task) != of(first):
            raise InputError(
                f"{members} need the same {what}, but {first_name} has {of(first)!s:.200}, and {name}"
                f" has {of(task)!s:.200}"
            )
    if len(set(stated.values())) > 1:
        raise InputError(f"{max(stated, key=stated.__getitem__)} reads pairs of texts, but another model single texts")
    changes: Settings = {"pairs": next(iter(stated.values()))} if stated else {}
    return dataclasses.replace(first, max_length=min(task.max_length for task in tasks.values()), **changes)


def exported_task(source: str | Path, stored: Settings, task: str | None, settings: Settings) -> Task:
    """The task that an export's stored settings describe, if the caller asks for nothing else."""
    if settings or task not in (None, stored["task"]):
        fixed = listing(settings) or "task"
        raise InputError(f'{source} is an export for "{stored["task"]}", so its {fixed} cannot be changed')
    return stored_task(stored)


def _find_export(path: str | Path) -> Path | None:
    """The export at `path`, or its newest version if it is a base path. One at a URL is copied here."""
    if storage.exists(storage.join(path, "config.json")):
        return None
    for folder in [str(path), *reversed(formats.versions(path).values())][:2]:
        if any(storage.exists(storage.join(folder, name)) for name in ("saved_model.pb", MODEL_FILE)):
            return storage.local_folder(folder)
    return None
