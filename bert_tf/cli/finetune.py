"""`bert-tf finetune`"""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import keras
from absl import flags, logging

from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.checkpoints.heads import stored_labels, stored_task
from bert_tf.cli.commands import SETTINGS, typed_flags
from bert_tf.cli.files import LabelledFile, one_source, read_labelled, sources, task_name, with_further_files
from bert_tf.cli.head_labels import head_labels
from bert_tf.cli.outputs import check_out, clear_checkpoints
from bert_tf.cli.recipes import fit_options, typed_recipe
from bert_tf.errors import InputError, listing
from bert_tf.readers.glue import GLUE
from bert_tf.readers.layouts import detect_task
from bert_tf.readers.sources import Source
from bert_tf.tasks.label_model import LabelModel
from bert_tf.tasks.loading import TASKS
from bert_tf.tasks.pooled import TextModel
from bert_tf.tasks.task_model import TaskModel
from bert_tf.training.epochs import EpochScores, check_metric
from bert_tf.training.strategies import chief_first, create_strategy, is_chief


def run(values: flags.FlagValues) -> None:
    recipe = typed_recipe(values, values.task if values.task in GLUE else None)
    strategy = create_strategy(values.strategy, values.tpu)
    check_out(values.out)
    if values.adapter_out:
        if (
            not recipe.lora_rank
            or Path(values.out).expanduser().resolve() == Path(values.adapter_out).expanduser().resolve()
        ):
            raise InputError("--adapter_out needs --lora_rank, and another folder than --out")
        check_out(values.adapter_out, is_resumable=False)
    source = one_source(values.train, "train*", values)
    source.file()
    checkpoint = Checkpoint(values.model)
    model_type = TASKS[task_name(values) or _settled_task(source, checkpoint)]
    check_metric(recipe.keep_best, model_type.task_type.metrics, bool(values.dev))
    train, *dev = (
        read_labelled(file, model_type.task_type) for file in (source, *sources(values.dev or [], "dev*", values))
    )

    keras.utils.set_random_seed(recipe.seed)
    with strategy.scope():
        model = _new_model(model_type, checkpoint, train, values)
    train_data, *dev_data = (file.checked_by(model) for file in (train, *dev))
    if any(data.columns.keys() != train_data.columns.keys() for data in dev_data):
        raise InputError("one of --train and --dev has pairs of texts, and the other has single texts")

    scores = EpochScores(lambda: model.validate(dev_data[0]), recipe.keep_best)
    with contextlib.redirect_stdout(sys.stderr):
        history = model.fit(train.texts, train.labels, **fit_options(recipe, values.out, scores if dev else None))
    with chief_first(strategy):
        if is_chief(strategy):
            model.save_pretrained(values.out)
            if values.adapter_out:
                model.save_adapter(values.adapter_out)
            clear_checkpoints(values.out)

    further = [model.task.report(model, data.columns, data.truths).metrics for data in dev_data[1:]]
    summary = {"train_loss": history.history["loss"][-1], "steps": int(model.optimizer.iterations.numpy())}
    summary["resumed_from_step"] = model.resumed_from_step
    summary |= {"best_epoch": scores.epoch} if recipe.keep_best else {}
    print(json.dumps((with_further_files(dev, [scores.scores, *further]) if dev else {}) | summary))


def _settled_task(source: Source, checkpoint: Checkpoint) -> str:
    """The file decides. Where it is a plain table, a model that was fine-tuned for another kind of label does."""
    task, own = detect_task(source), checkpoint.settings.get("task")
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
    if values.labels:
        settings["labels"] = values.labels
    elif issubclass(model_type, LabelModel):
        stored = stored_labels(checkpoint) if model_type.has_head(checkpoint) else []
        settings["labels"] = head_labels(model_type.task_type.name, train, stored)
    labels = f" with {len(settings['labels'])} labels: {listing(settings['labels'])}" if "labels" in settings else "."
    logging.info("Training on %d examples%s", len(train.examples), labels)
    return model_type.from_checkpoint(checkpoint, **settings)
