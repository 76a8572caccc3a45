"""An export of two models: a student answers, and passes the rows that it is unsure of on to its teacher."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bert_tf.errors import InputError, log
from bert_tf.runtime.lite import LiteModel
from bert_tf.runtime.loading import check_members
from bert_tf.runtime.predictor import Predictor
from bert_tf.schema import formats
from bert_tf.schema.exporting import ExportOptions
from bert_tf.schema.inputs import Inputs, Labels, Row
from bert_tf.schema.task import ANSWERED_BY, CONFIDENCE, IDS_SIGNATURE, STUDENT, TEACHER, TOKENIZE_SIGNATURE
from bert_tf.settings import Settings
from bert_tf.tasks.model import Answers, TaskModel

from .checks import AccuracyCheck
from .saved_model import write_saved_model
from .signatures import Functions
from .tflite import write_tflite

MAX_ROWS = 20_000
_DEVIATIONS = 1.28  # The bound then holds for nine samples in ten.

type Items = list[set[Hashable]]  # For each row, its label or its entities.


class Cascade:
    def __init__(self, student: TaskModel, teacher: TaskModel, x: Inputs, y: Labels | None) -> None:
        """It changes both models."""
        shared = check_members({"the model": student.task, "the fallback": teacher.task}, "a model and its fallback")
        for member in teacher.members():
            member.reorder_head(teacher.labels, student.labels)
        pairs = {"pairs": shared.pairs} if hasattr(shared, "pairs") else {}
        teacher.change_settings({"labels": student.labels, **pairs})
        student.change_settings({"fallback_threshold": 0.0, **pairs})
        self._student, self._teacher = student, teacher
        self._data = AccuracyCheck(teacher.predictor, x, y, MAX_ROWS)

    def write_saved_model(self, folder: Path, options: ExportOptions) -> None:
        chosen = self._choose(self._student.predictor, self._data.answers, options.max_loss)
        self._student.change_settings({"fallback_threshold": chosen.threshold})
        write_saved_model(self._student, folder, options, self._data, self._functions(), self._teacher.members())
        formats.SAVED_MODEL.write(folder, formats.SAVED_MODEL.read(folder) | chosen.settings())

    def write_tflite(self, folder: Path, options: ExportOptions) -> None:
        """The teacher's is a whole TFLite folder inside the student's. The threshold is chosen on both as written."""
        is_exact = options.precision == "float32"
        own = None if is_exact else self._data.of(self._student.predictor)
        write_tflite(self._student, folder, dataclasses.replace(options, max_loss=math.inf), own)
        student, inner = LiteModel(folder), folder / formats.FALLBACK_FOLDER
        inner.mkdir()
        write_tflite(self._teacher, inner, options, None if is_exact else self._data)
        taught = self._data.answers if is_exact else list(LiteModel(inner).predict_rows(self._data.columns))
        settings = student.settings | self._choose(student, taught, options.max_loss).settings()
        formats.TFLITE.write(folder, settings)
        formats.TFLITE.write(folder, settings | {"measured": self._data.measure(LiteModel(folder), options.max_loss)})

    def _choose(self, student: Predictor, taught: list[Row], max_loss: float) -> "Choice":
        task, own = student.task, list(student.predict_rows(self._data.columns))
        reference = list(map(task.items_in, self._data.answers))
        gold = reference if self._data.targets is None else task.gold_items(self._data.columns, self._data.targets)
        kept, passed = (row_losses(gold, reference, list(map(task.items_in, rows))) for rows in (own, taught))
        chosen = choose_threshold(np.array([row[task.confidence] for row in own]), kept, passed, max_loss)
        hint = " Labels would show where the student is right too." if self._data.targets is None else ""
        report = log.warning if chosen.share > 0.5 else log.info
        report("The fallback answers %.1f%% of the %d rows.%s", 100 * chosen.share, len(own), hint)
        return chosen

    def _functions(self) -> Functions:
        own, taught = self._student.signatures(), self._teacher.signatures()

        def answer(name: str, **inputs: tf.Tensor) -> Answers:
            answers = own[name](**inputs)
            confidence = answers.get(self._student.task.confidence)
            answers = {key: values for key, values in answers.items() if key != CONFIDENCE}
            answers[ANSWERED_BY] = tf.fill(tf.shape(next(iter(answers.values())))[:1], STUDENT)
            if name == IDS_SIGNATURE:  # The teacher may have another vocabulary.
                return answers
            is_unsure = confidence < self._student.task.fallback_threshold
            places = tf.dynamic_partition(tf.range(tf.size(is_unsure)), tf.cast(is_unsure, tf.int32), 2)

            def with_teacher() -> Answers:
                theirs = taught[name](**{key: tf.gather(values, places[1]) for key, values in inputs.items()})
                theirs[ANSWERED_BY] = tf.fill(tf.shape(places[1]), TEACHER)
                return {key: _stitched(places, tf.gather(answers[key], places[0]), theirs[key]) for key in answers}

            return tf.cond(tf.reduce_any(is_unsure), with_teacher, lambda: answers)

        return own | {name: functools.partial(answer, name) for name in own if name != TOKENIZE_SIGNATURE}


def _stitched(places: list[tf.Tensor], *parts: tf.Tensor) -> tf.Tensor:
    """Lists are padded to the wider part's width."""
    if parts[0].shape.rank == 2:
        width = tf.reduce_max([tf.shape(part)[1] for part in parts])
        filler = tf.zeros([], parts[0].dtype)
        parts = tuple(tf.pad(part, [[0, 0], [0, width - tf.shape(part)[1]]], constant_values=filler) for part in parts)
    return tf.gather(tf.concat(parts, 0), tf.math.invert_permutation(tf.concat(places, 0)))


class Choice(NamedTuple):
    threshold: float
    share: float  # Of the rows, which are below it.

    def settings(self) -> Settings:
        return {"fallback_threshold": self.threshold, "passed_on": self.share}


def row_losses(gold: Items, reference: Items, found: Items) -> np.ndarray:
    """What each row takes from the reference's F1, to first order. With one label in a row, that is its accuracy."""

    def counts(rows: Items) -> np.ndarray:
        return np.array([(2 * len(true & own), len(true) + len(own)) for true, own in zip(gold, rows, strict=True)]).T

    (hits, sizes), (own_hits, own_sizes) = counts(reference), counts(found)
    total = max(sizes.sum(), 1)
    return (hits - own_hits - hits.sum() / total * (sizes - own_sizes)) / total


def choose_threshold(confidence: np.ndarray, kept: np.ndarray, passed: np.ndarray, max_loss: float) -> Choice:
    """The student gets the rows from its surest down, until the loss with its margin first exceeds `max_loss`.

    `kept` and `passed` are each row's loss if the student answers it, and if the teacher does.
    """
    levels, level = np.unique(-confidence, return_inverse=True)

    def totals(power: int) -> np.ndarray:
        return (passed**power).sum() + np.cumsum([0, *np.bincount(level, kept**power - passed**power)])

    # One row more counts as lost, as a sample without a mistake does not show that there are none.
    unseen = max(np.abs(kept).max(), 1 / len(kept))
    holds = totals(1) + _DEVIATIONS * np.sqrt(np.maximum(totals(2), 0) + unseen**2) <= max_loss
    if not holds[1:].any():
        raise InputError(
            f"these {len(kept):,} rows cannot show a loss of at most {max_loss}, even if the fallback answers nearly"
            " all; give more rows, or raise max_loss"
        )
    first = int(holds[1:].argmax()) + 1
    count = first + int(np.append(holds[first:], False).argmin()) - 1
    # Halfway between two rows, so that a rounding error moves neither. The teacher gets what is less sure than all.
    edges = -np.append(levels, levels[-1] * (1 - 1e-3))
    return Choice(float(edges[count - 1 : count + 1].mean()), float(np.mean(level >= count)))
