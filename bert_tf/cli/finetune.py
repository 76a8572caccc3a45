"""`bert-tf finetune`"""

import contextlib
import dataclasses
import json
import sys
from typing import Any

import keras
import tensorflow as tf
from absl import flags, logging

from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.checkpoints.heads import stored_labels, stored_task
from bert_tf.cli.commands import SETTINGS, typed_flags
from bert_tf.cli.files import (
    DEV,
    TRAIN,
    LabelledFile,
    one_source,
    read_labelled,
    sources,
    task_name,
    with_further_files,
)
from bert_tf.cli.head_labels import head_labels
from bert_tf.cli.outputs import claimed, save_run
from bert_tf.cli.recipes import fit_options, typed_recipe
from bert_tf.errors import InputError, listing
from bert_tf.readers.glue import GLUE
from bert_tf.readers.layouts import DataFile
from bert_tf.tasks.label_model import LabelModel
from bert_tf.tasks.loading import TASKS
from bert_tf.tasks.pooled import TextModel
from bert_tf.tasks.task_model import TaskModel
from bert_tf.training.epochs import EpochScores, check_metric
from bert_tf.training.recipe import Recipe
from bert_tf.training.strategies import create_strategy


def run(values: flags.FlagValues) -> None:
    recipe = typed_recipe(values, values.task if values.task in GLUE else None)
    strategy = create_strategy(values.strategy, values.tpu)
    if values.adapter_out and not recipe.lora_rank:
        raise InputError("--adapter_out needs --lora_rank")
    with claimed(values.out, strategy, values.adapter_out):
        _finetune(values, recipe, strategy)


def _finetune(values: flags.FlagValues, recipe: Recipe, strategy: tf.distribute.Strategy) -> None:
    file = DataFile(one_source(values.train, TRAIN, values))
    checkpoint = Checkpoint(values.model)
    model_type = TASKS[task_name(values) or _settled_task(file, checkpoint)]
    check_metric(recipe.keep_best, model_type.task_type.metrics, bool(values.dev))
    train = read_labelled(file, model_type.task_type)

    keras.utils.set_random_seed(recipe.seed)
    with strategy.scope():
        model = _new_model(model_type, checkpoint, train, values)
    pairs = isinstance(model, TextModel) and len(train.examples[0].texts) > 1
    dev = [
        read_labelled(dataclasses.replace(source, pairs=pairs or None), model_type.task_type)
        for source in sources(values.dev or [], DEV, values, model.task)
    ]
    train_data, *dev_data = (file.checked_by(model) for file in (train, *dev))
    if any(data.columns.keys() != train_data.columns.keys() for data in dev_data):
        raise InputError("one of --train and --dev has pairs of texts, and the other has single texts")

    scores = EpochScores(lambda: model.validate(dev_data[0]), recipe.keep_best, dev_data[0] if dev else None)
    with contextlib.redirect_stdout(sys.stderr):
        history = model.fit(train.texts, train.labels, **fit_options(recipe, values.out, scores if dev else None))
    save_run(model, values.out, strategy, values.adapter_out)

    further = [model.task.report(model, data.columns, data.truths).metrics for data in dev_data[1:]]
    summary = {"train_loss": history.history["loss"][-1], "steps": int(model.optimizer.iterations.numpy())}
    summary["resumed_from_step"] = model.resumed_from_step
    summary |= {"best_epoch": scores.epoch} if recipe.keep_best else {}
    print(json.dumps((with_further_files(dev, [scores.scores, *further]) if dev else {}) | summary))


def _settled_task(file: DataFile, checkpoint: Checkpoint) -> str:
    """The file decides. Where it is a plain table, a model that was fine-tuned for another kind of label does."""
    task, own = file.task(), checkpoint.settings.get("task")
    if task == "classify" and own in ("regress", "multi_label"):
        task = own
    elif task == "regress" and stored_task(checkpoint) == "embed" and (checkpoint.folder / "modules.json").is_file():
        task = "embed"
    logging.info('The task is taken to be "%s"; --task names another.', task)
    return task


def _new_model(
    model_type: type[TaskModel], checkpoint: Checkpoint, train: LabelledFile, values: flags.FlagValues
) -> TaskModel:
    settings: dict[str, Any] = typed_flags(values, SETTINGS)
    if issubclass(model_type, TextModel):
        settings["pairs"] = None  # The file settles it.
    if model_type.task_type.name == "tag":
        settings["document_context"] = train.source.document_context
    if issubclass(model_type, LabelModel):
        stored = stored_labels(checkpoint) if model_type.has_head(checkpoint) else []
        settings["labels"] = head_labels(model_type.task_type.name, train, stored)
    elif values.labels:
        raise InputError(f'the task "{model_type.task_type.name}" has no --labels')
    labels = f" with {len(settings['labels'])} labels: {listing(settings['labels'])}" if "labels" in settings else "."
    logging.info("Training on %d examples%s", len(train.examples), labels)
    return model_type.from_checkpoint(checkpoint, **settings)
