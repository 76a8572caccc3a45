"""`bert-tf distill`"""

import contextlib
import dataclasses
import json
import sys
import time
from typing import Any

import keras
from absl import flags, logging

from bert_tf.cli.commands import SETTINGS, typed_flags
from bert_tf.cli.files import one_source, read_labelled, read_maybe_labelled, task_name
from bert_tf.cli.outputs import check_out, clear_checkpoints
from bert_tf.cli.recipes import fit_options, typed_recipe
from bert_tf.data.texts import Columns, row_count
from bert_tf.distillation.lesson import Weights
from bert_tf.distillation.students import student_for
from bert_tf.distillation.teaching import check_teacher, distill
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source
from bert_tf.tasks.loading import load_trainable
from bert_tf.tasks.task_model import TaskModel
from bert_tf.training.epochs import EpochScores, check_metric
from bert_tf.training.strategies import chief_first, create_strategy, is_chief

_TIMED_ROWS = 256


def run(values: flags.FlagValues) -> None:
    recipe, strategy = typed_recipe(values, "distill"), create_strategy(values.strategy, values.tpu)
    check_out(values.out)
    keras.utils.set_random_seed(recipe.seed)
    with strategy.scope():
        teacher = load_trainable(values.teacher, task_name(values), **typed_flags(values, SETTINGS))
        check_teacher(teacher)
        student = student_for(teacher, values.student)
    check_metric(recipe.keep_best, teacher.task.metrics, bool(values.dev))
    x, y = read_maybe_labelled(one_source(values.train, "train*", values, teacher.task), teacher)
    dev = unlabelled = None
    if values.dev:
        dev_file = read_labelled(one_source(values.dev, "dev*", values, teacher.task), type(teacher.task))
        dev = dev_file.checked_by(teacher)
    if values.unlabelled:
        source = one_source(values.unlabelled, "*", values, teacher.task)
        if source.suffix == ".txt":  # The column flags are for the other files.
            source = Source(source.path, source.encoding, document_context=source.document_context)
        unlabelled = [example.texts for example in read_examples(teacher.task.name, source, False)]

    scores = EpochScores(lambda: student.validate(dev) if dev else {}, recipe.keep_best)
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
    with chief_first(strategy):
        if is_chief(strategy):
            student.save_pretrained(values.out)
            clear_checkpoints(values.out)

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
