"""`bert-tf distill`"""

import contextlib
import dataclasses
import json
import sys
import time
from typing import Any

import keras
import tensorflow as tf
from absl import flags, logging

from bert_tf.cli.commands import SETTINGS, typed_flags
from bert_tf.cli.files import DEV, TRAIN, one_source, read_labelled, read_maybe_labelled, read_unlabelled, task_name
from bert_tf.cli.outputs import claimed, save_run
from bert_tf.cli.recipes import fit_options, typed_recipe
from bert_tf.data.texts import Columns, row_count
from bert_tf.distillation.lesson import Weights
from bert_tf.distillation.students import student_for
from bert_tf.distillation.teaching import check_teacher, distill
from bert_tf.tasks.loading import load_trainable
from bert_tf.tasks.task_model import TaskModel
from bert_tf.training.epochs import EpochScores, check_metric
from bert_tf.training.recipe import Recipe
from bert_tf.training.strategies import create_strategy

_TIMED_ROWS = 256


def run(values: flags.FlagValues) -> None:
    recipe, strategy = typed_recipe(values, "distill"), create_strategy(values.strategy, values.tpu)
    with claimed(values.out, strategy):
        _distill(values, recipe, strategy)


def _distill(values: flags.FlagValues, recipe: Recipe, strategy: tf.distribute.Strategy) -> None:
    keras.utils.set_random_seed(recipe.seed)
    with strategy.scope():
        teacher = load_trainable(values.teacher, task_name(values), **typed_flags(values, SETTINGS))
        check_teacher(teacher)
        student = student_for(teacher, values.student)
    check_metric(recipe.keep_best, teacher.task.metrics, bool(values.dev))
    x, y = read_maybe_labelled(one_source(values.train, TRAIN, values, teacher.task), teacher)
    dev = unlabelled = None
    if values.dev:
        dev_file = read_labelled(one_source(values.dev, DEV, values, teacher.task), type(teacher.task))
        dev = dev_file.checked_by(teacher)
    if values.unlabelled:
        source = one_source(values.unlabelled, ("*",), values, teacher.task)
        if source.suffix == ".txt":  # The column flags are for the other files.
            source = dataclasses.replace(source, text_column=None, text_pair_column=None, header=None)
        unlabelled = read_unlabelled(dataclasses.replace(source, label_column=None), type(teacher.task))

    scores = EpochScores(lambda: student.validate(dev) if dev else {}, recipe.keep_best, dev)
    logging.info("Training on %d examples.", len(x) + len(unlabelled or []))
    with contextlib.redirect_stdout(sys.stderr):
        distill(
            teacher,
            student,
            x,
            y,
            unlabelled,
            **fit_options(recipe, values.out, scores if dev else None),
            **typed_flags(values, [field.name for field in dataclasses.fields(Weights)]),
        )
    save_run(student, values.out, strategy)

    columns = dev.columns if dev else teacher.task.columns(x)
    teachers = teacher.task.report(teacher, dev.columns, dev.truths).metrics if dev else {}
    both = {"teacher": teachers | _cost(teacher, columns), "student": scores.scores | _cost(student, columns)}
    print(f"{'':22}{'teacher':>12}{'student':>12}", file=sys.stderr)
    for key in both["student"]:
        print(f"{key:22}" + "".join(f"{round(figures[key], 4):12,}" for figures in both.values()), file=sys.stderr)
    summary = {"steps": int(student.optimizer.iterations.numpy()), "resumed_from_step": student.resumed_from_step}
    print(json.dumps(scores.scores | summary | both))


def _cost(model: TaskModel, columns: Columns) -> dict[str, Any]:
    timed = {name: values[:_TIMED_ROWS] for name, values in columns.items()}
    for _ in range(2):  # The first time holds tracing.
        start = time.perf_counter()
        model.predict(timed, verbose=0)
    speed = {"examples_per_second": round(row_count(timed) / (time.perf_counter() - start), 1)}
    size = {"parameters": model.count_params(), "megabytes": round(model.count_params() * 4 / 1e6, 1)}
    return size | speed
