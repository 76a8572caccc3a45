"""`bert-tf finetune` and `bert-tf distill`. Both read and check their files before TensorFlow starts."""

import contextlib
import dataclasses
import hashlib
import json
import sys
import time
from typing import TYPE_CHECKING

from absl import flags

from bert_tf import storage
from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.cli.files import (
    DEV,
    TRAIN,
    LabelledFile,
    added_tokens,
    naming_lines,
    one_source,
    read_labelled,
    read_maybe_labelled,
    read_unlabelled,
    sources,
    task_name,
    with_further_files,
)
from bert_tf.cli.flags import SETTINGS, typed_flags
from bert_tf.cli.outputs import CHECKPOINTS, check_folders, claimed, save_run
from bert_tf.cli.plots import draw_search
from bert_tf.cli.trials import Trials, best_of_seeds, smallest_student
from bert_tf.errors import InputError, counted, listing, log
from bert_tf.readers.layouts import DataFile
from bert_tf.runtime.loading import find_trainable
from bert_tf.schema import GLUE, check_teacher, check_unlabelled, task_row
from bert_tf.schema.inputs import Columns, row_count
from bert_tf.schema.labels import LabelledData
from bert_tf.schema.metrics import Scores
from bert_tf.schema.retrieval import QUERY
from bert_tf.schema.task import LabelTask, Task, TextTask
from bert_tf.settings import Settings
from bert_tf.training.recipe import Recipe, check_metric

if TYPE_CHECKING:
    from bert_tf.tasks.model import TaskModel
    from bert_tf.training.resume import EpochScores

_TIMED_ROWS, _MOST_SEEDS = 256, 100
_SEARCH_PLOT = "search.png"


def finetune(values: flags.FlagValues) -> None:
    name = values.config or (values.task if values.task in GLUE else None)
    recipe = _recipe(values, name)
    if values.adapter_out and not recipe.lora_rank:
        raise InputError("--adapter_out needs --lora_rank")
    _check_seeds(values)
    check_folders(values, values.adapter_out)
    file = DataFile(one_source(values.train, TRAIN, values))
    layout = None if values.task else file.task()
    checkpoint = Checkpoint(values.model, added_tokens=added_tokens(values))
    row = task_row(task_name(values) or _settled_task(str(layout), checkpoint))
    check_metric(recipe.keep_best, row.schema.metrics, bool(values.dev))
    train = read_labelled(file, row.schema)
    task, keeps_head = row.schema.for_checkpoint(checkpoint, _settings(row.schema, checkpoint, train, values))
    train_data = train.checked_by(task)
    pairs = isinstance(task, TextTask) and _has_pairs(train_data)
    dev = [
        read_labelled(dataclasses.replace(source, pairs=pairs or None), row.schema)
        for source in sources(values.dev or [], DEV, values, task)
    ]
    dev_data = [file.checked_by(task) for file in dev]
    if any(_has_pairs(data) != _has_pairs(train_data) for data in dev_data):
        raise InputError("one of --train and --dev has pairs of texts, and the other has single texts")
    metrics = task.metrics_for((dev_data or [train_data])[0].columns)
    check_metric(recipe.keep_best, metrics, bool(dev))
    if values.unlabelled:
        check_unlabelled(task)
    unlabelled = _unlabelled(values, task.for_data(train_data.columns))

    def train_with(seed: int, checkpoints: str) -> "tuple[TaskModel, Settings]":
        _set_seed(seeded := dataclasses.replace(recipe, seed=seed))
        with strategy.scope():
            model = row.model_type().assemble(checkpoint, task, keeps_head)
        scores = _epoch_scores(model, recipe, dev_data[0] if dev else None)
        with contextlib.redirect_stdout(sys.stderr):
            arguments = _fit_arguments(seeded, checkpoints, scores)
            if not name:  # `fit` chooses what no flag states.
                arguments |= _recipe_flags(values) | {"recipe": None, "seed": seed, "keep_best": None}
            history = model.fit(train.texts, train.labels, unlabelled=unlabelled, **arguments)
        further = [model.predictor.report_on(data).metrics for data in dev_data[1:]]
        summary = {"train_loss": history.history["loss"][-1], **_steps(model)}
        summary |= {"best_epoch": scores.epoch} if recipe.keep_best else {}
        return model, {**(with_further_files(dev, [scores.scores, *further]) if dev else {}), **summary}

    with claimed(values, values.adapter_out) as strategy:
        first, checkpoints = recipe.seed or 0, storage.join(values.out, CHECKPOINTS)
        if (values.seeds or 1) == 1:
            model, summary = train_with(first, checkpoints)
        else:
            stated = {key: value for key, value in recipe.deciding().items() if name or key in _recipe_flags(values)}
            run = task.settings() | dict.fromkeys(recipe.deciding()) | stated
            run |= {
                "model": values.model,
                "vocab_size": checkpoint.config.vocab_size,
                "the data's checksum": _checksum([*(file.examples for file in (train, *dev)), *(unlabelled or [])]),
            }
            seeds = range(first, first + values.seeds)
            best, summary = best_of_seeds(
                train_with, seeds, recipe.keep_best or metrics[0], Trials(checkpoints, run, strategy)
            )
            with strategy.scope():
                model = find_trainable(best, None, {})[1]()
        save_run(model, values.out, values.adapter_out)
    print(json.dumps(summary))


def distill(values: flags.FlagValues) -> None:
    recipe = _recipe(values, "distill")
    _check_search(values)
    check_folders(values)
    task, load_teacher = find_trainable(values.teacher, task_name(values), typed_flags(values, SETTINGS))
    check_teacher(task)
    check_metric(recipe.keep_best, task.metrics, bool(values.dev))
    x, y = read_maybe_labelled(one_source(values.train, TRAIN, values, task), task)
    dev = read_labelled(one_source(values.dev, DEV, values, task), type(task)).checked_by(task) if values.dev else None
    unlabelled, columns = _unlabelled(values, task), dev.columns if dev else task.columns(x)

    def train(size: tuple[int | None, int | None], checkpoints: str) -> "tuple[TaskModel, Settings]":
        _set_seed(recipe)
        with strategy.scope():
            student = distillation.student_for(teacher, values.student, *size, x)
        scores = _epoch_scores(student, recipe, dev)
        log.info("Training on %s.", counted(len(x) + len(unlabelled or []), "example"))
        with contextlib.redirect_stdout(sys.stderr):
            arguments = _fit_arguments(recipe, checkpoints, scores)
            distillation.distill(teacher, student, x, y, unlabelled, **weights, **arguments)
        return student, {**scores.scores, **_steps(student), "student": scores.scores | _cost(student, columns)}

    with claimed(values) as strategy:
        from bert_tf import distillation
        from bert_tf.training.strategies import is_chief

        weights = typed_flags(values, [field.name for field in dataclasses.fields(distillation.LossWeights)])
        with strategy.scope():
            teacher = load_teacher()
        taught = (teacher.predictor.report_on(dev).metrics if dev else {}) | _cost(teacher, columns)
        checkpoints = storage.join(values.out, CHECKPOINTS)
        if values.max_loss is None:
            student, summary = train((values.blocks, values.units), checkpoints)
        else:
            run = task.settings() | recipe.deciding() | weights | {"teacher": values.teacher, "student": values.student}
            run["the data's checksum"] = _checksum([x, y, unlabelled, [list(each) for each in columns.values()]])
            trials, metric = Trials(checkpoints, run, strategy), task.export_metric or task.metrics[0]
            least, whole = taught[metric] - values.max_loss, distillation.student_for(teacher, values.student)
            best, tried = smallest_student(train, whole.encoder.config, metric, least, values.max_minutes, trials)
            with strategy.scope():
                student = find_trainable(trials.model_folder(best.name), None, {})[1]()
            sizes = [size._asdict() | each["student"] for size, each in tried.items()]
            summary = tried[best] | best._asdict() | {"tried": sizes}
        save_run(student, values.out)

    _print_comparison({"teacher": taught, "student": summary["student"]})
    print(json.dumps(summary | {"teacher": taught}))
    if values.max_loss is not None and is_chief(strategy):
        draw_search(summary["tried"], taught, metric, least, storage.join(values.out, _SEARCH_PLOT))
        if summary[metric] < least:
            raise InputError(
                f"no student reached {metric} {least:.4f}; the best, with {summary[metric]:.4f}, is in {values.out}."
                " Give a larger student, more data or more time, or export this one with --fallback"
            )


def _check_search(values: flags.FlagValues) -> None:
    if values.max_loss is None:
        if values["max_minutes"].present:
            raise InputError("--max_minutes is for the search that --max_loss starts")
        return
    if not values.dev:
        raise InputError("--max_loss needs --dev, on which the students are compared")
    if values.blocks is not None or values.units is not None:
        raise InputError("--max_loss chooses --blocks and --units itself")
    if not (values.max_loss >= 0 and values.max_minutes > 0):
        raise InputError("--max_loss must be 0 or more, and --max_minutes more than 0")


def _print_comparison(both: dict[str, Scores]) -> None:
    print(f"{'':22}" + "".join(f"{name:>12}" for name in both), file=sys.stderr)
    for key in both["student"]:
        print(f"{key:22}" + "".join(f"{round(figures[key], 4):12,}" for figures in both.values()), file=sys.stderr)


def _checksum(rows: object) -> str:
    return hashlib.sha256(repr(rows).encode()).hexdigest()[:16]


def _unlabelled(values: flags.FlagValues, task: Task) -> list[object] | None:
    if not values.unlabelled:
        return None
    source = one_source(values.unlabelled, ("*",), values, task)
    if source.suffix == ".txt":  # The column flags are for the other files.
        source = dataclasses.replace(source, text_column=None, text_pair_column=None, header=None)
    return read_unlabelled(dataclasses.replace(source, label_column=None), type(task))


def _has_pairs(data: LabelledData) -> bool:
    return "text_pair" in data.columns or QUERY in data.columns


def _check_seeds(values: flags.FlagValues) -> None:
    if values.seeds is not None and not 1 <= values.seeds <= _MOST_SEEDS:
        raise InputError(f"--seeds must be from 1 to {_MOST_SEEDS}, not {values.seeds}")
    if (values.seeds or 1) > 1 and not values.dev:
        raise InputError("--seeds needs --dev, on which the runs are compared")
    if (values.seeds or 1) > 1 and values.adapter_out:
        raise InputError("--seeds writes no adapter; run again with the --seed that it prints, and --adapter_out")


def _recipe(values: flags.FlagValues, default: str | None) -> Recipe:
    recipe = Recipe.from_file(name) if (name := values.config or default) else Recipe()
    changes = {"seed": recipe.seed or 0, **_recipe_flags(values)}
    if values.epochs is not None:
        changes.setdefault("max_steps", None)
    return dataclasses.replace(recipe, **changes)


def _recipe_flags(values: flags.FlagValues) -> Settings:
    return typed_flags(values, [field.name for field in dataclasses.fields(Recipe)])


def _settled_task(layout: str, checkpoint: Checkpoint) -> str:
    """The file decides, unless the model was made for another task that such a file suits too."""
    is_made = checkpoint.is_made_for_task or not task_row(layout).schema.has_logits  # A head is worth more than none.
    keeps_task = is_made and layout in task_row(checkpoint.task).schema.takes_over
    task = checkpoint.task if keeps_task else layout
    log.info('The task is taken to be "%s"; --task names another.', task)
    return task


def _settings(schema: type[Task], checkpoint: Checkpoint, train: LabelledFile, values: flags.FlagValues) -> Settings:
    # Whatever the stored head read, the file settles these two.
    settings = schema.own_settings({"pairs": None, "document_context": train.source.document_context})
    if issubclass(schema, LabelTask):
        stored = checkpoint.labels if schema.has_head(checkpoint) else []
        with naming_lines(train.source, train.examples):
            settings["labels"] = schema.labels_for(train.examples, train.source.labels, train.named_labels, stored)
    elif values.labels:
        raise InputError(f'the task "{schema.name}" has no --labels')
    labels = f" with {len(settings['labels'])} labels: {listing(settings['labels'])}" if "labels" in settings else "."
    log.info("Training on %s%s", counted(len(train.examples), "example"), labels)
    return settings | typed_flags(values, SETTINGS)


def _set_seed(recipe: Recipe) -> None:
    import keras

    keras.utils.set_random_seed(recipe.seed)


def _epoch_scores(model: "TaskModel", recipe: Recipe, dev: LabelledData | None) -> "EpochScores":
    """It takes the place of Keras's validation, which would read the dev file once more for an unused loss."""
    from bert_tf.training.resume import EpochScores

    return EpochScores(lambda: model.validate(dev) if dev else {}, recipe.keep_best, dev)


def _fit_arguments(recipe: Recipe, checkpoints: str, scores: "EpochScores") -> Settings:
    return {
        "recipe": dataclasses.replace(recipe, keep_best=None),
        "checkpoint_folder": checkpoints,
        "callbacks": [scores] if scores.data else [],
        "verbose": 1 if sys.stderr.isatty() else 2,
    }


def _steps(model: "TaskModel") -> dict[str, int]:
    return {"steps": int(model.optimizer.iterations.numpy()), "resumed_from_step": model.resumed_from_step}


def _cost(model: "TaskModel", columns: Columns) -> Scores:
    timed = {name: values[:_TIMED_ROWS] for name, values in columns.items()}
    for _ in range(2):  # The first time holds tracing.
        start = time.perf_counter()
        model.predict(timed, verbose=0)
    speed = {"examples_per_second": round(row_count(timed) / (time.perf_counter() - start), 1)}
    size = {"parameters": model.count_params(), "megabytes": round(model.count_params() * 4 / 1e6, 1)}
    return size | speed
