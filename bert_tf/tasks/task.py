"""The half of a task that needs no weights: its settings, inputs, labels and scores. An export has it too."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import tensorflow as tf

from bert_tf.checkpoints.graph_model import DEFAULT_SIGNATURE
from bert_tf.data.texts import COLUMNS, Columns, check_pairs, text_columns
from bert_tf.lite.model import PAIRS_SIGNATURE
from bert_tf.tasks.reports import Report

if TYPE_CHECKING:
    from bert_tf.tasks.answering import Answerer

Answers = dict[str, tf.Tensor]  # A task's outputs by name, each with a row per example.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """The fields are what a model folder and an export record in `bert_tf.json`."""

    name: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]
    inputs: ClassVar[tuple[str, ...]] = ("text",)
    listed: ClassVar[tuple[str, ...]] = ()  # Outputs whose rows are padded beyond their `count`.
    has_classes: ClassVar[bool] = False
    needs_labels: ClassVar[bool] = True
    streams: ClassVar[bool] = True  # Labels can be checked without their texts, and so may come from `tf.data`.

    max_length: int = 128

    def columns(self, x: Any) -> Columns:
        """Check what a caller passed to `predict`."""
        return text_columns(x, self.inputs)

    def labelled_columns(self, x: Any) -> Columns:
        """The same for `fit`, `evaluate` and `score`."""
        return self.columns(x)

    def signature(self, columns: Columns) -> str:
        return DEFAULT_SIGNATURE

    def truths(self, columns: Columns, y: Sequence[Any]) -> np.ndarray:
        """Check the caller's labels, and bring them to one form."""
        raise NotImplementedError

    def report(self, model: "Answerer", columns: Columns, truths: np.ndarray) -> Report:
        raise NotImplementedError

    def repeated_input(self, texts: Any) -> dict[str, Any]:
        """What the command `predict` prints of a row, beside its answer."""
        return {}

    def samples(self, texts: list[Any]) -> list[Any]:
        """Inputs for `predict`, made of these texts, that between them reach each signature."""
        return [texts]

    @property
    def reads_pairs(self) -> bool:
        """Whether a row of tokens has two segments."""
        return False

    def settings(self) -> dict[str, Any]:
        return {"task": self.name, **dataclasses.asdict(self)}

    @classmethod
    def own_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return {field.name: settings[field.name] for field in dataclasses.fields(cls) if field.name in settings}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextTask(Task):
    """One answer for a text, or for a pair of texts."""

    inputs = COLUMNS

    pairs: bool | None = None  # While it is None either is accepted, and `fit` settles it.

    def columns(self, x: Any) -> Columns:
        columns = super().columns(x)
        if len(columns["text"]) == 0 and self.pairs:
            return dict.fromkeys(COLUMNS, columns["text"])
        check_pairs(self.pairs, columns)
        return columns

    def signature(self, columns: Columns) -> str:
        return PAIRS_SIGNATURE if self.pairs is None and "text_pair" in columns else DEFAULT_SIGNATURE

    def samples(self, texts: list[Any]) -> list[Any]:
        pairs = (texts, texts[::-1])
        return [texts, pairs] if self.pairs is None else [pairs if self.pairs else texts]

    @property
    def reads_pairs(self) -> bool:
        return bool(self.pairs)
