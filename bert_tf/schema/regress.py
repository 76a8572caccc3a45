"""A number for a text or a pair of texts: a rating, a similarity, or a reranker's relevance."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

import numpy as np

from bert_tf.errors import InputError, listing
from bert_tf.readers.cells import parse_numbers
from bert_tf.schema import retrieval
from bert_tf.schema.inputs import COLUMNS, Columns, Labels, Row
from bert_tf.schema.metrics import Report, correlations, numeric_mistakes
from bert_tf.schema.task import TextTask
from bert_tf.settings import Settings, setting

if TYPE_CHECKING:
    from bert_tf.checkpoints.folder import Checkpoint
    from bert_tf.runtime.predictor import Predictor


# The lowest and the highest score that each activation gives.
SCORE_RANGES = {"identity": (-math.inf, math.inf), "sigmoid": (0, 1), "tanh": (-1, 1)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regression(TextTask):
    name = serving_method = "regress"
    metrics = ("pearson", "spearman", "mean_squared_error", *retrieval.METRICS)
    device_output = "score"
    layout = "regress"
    takes_over = ("classify", "embed")
    retrieves = True
    distribution = "value"

    activation: str = setting("identity", "From the head's output to the score: identity, sigmoid or tanh.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activation not in SCORE_RANGES:
            raise InputError(f'activation "{self.activation}" is not one of: {listing(SCORE_RANGES)}')

    @classmethod
    def has_head(cls, checkpoint: "Checkpoint") -> bool:
        return super().has_head(checkpoint) and len(checkpoint.labels) == 1

    @classmethod
    def published_settings(cls, checkpoint: "Checkpoint") -> Settings:
        return {"pairs": True, "activation": checkpoint.activation} | super().published_settings(checkpoint)

    def for_data(self, columns: Mapping[str, object]) -> Self:
        return super().for_data(dict.fromkeys(COLUMNS) if retrieval.QUERY in columns else columns)

    def read_columns(self, labelled: Columns) -> Columns:
        if retrieval.QUERY not in labelled:
            return labelled
        return {"text": labelled[retrieval.QUERY], "text_pair": labelled[retrieval.POSITIVE]}

    def targets(self, columns: Columns, y: Labels) -> np.ndarray:
        return parse_numbers(y)

    def report(self, model: "Predictor", columns: Columns, targets: np.ndarray) -> Report:
        if retrieval.QUERY in columns:
            return retrieval.Collection(columns).reranked(
                lambda *pairs: model.all_answers_to(self.columns(dict(zip(COLUMNS, pairs, strict=True))))["score"]
            )
        predicted = model.all_answers_to(columns)["score"]
        errors = np.abs(predicted.astype(float) - targets)
        metrics = {"mean_squared_error": float(np.mean(errors**2)), "examples": len(targets)}
        return Report(correlations(targets, predicted) | metrics, numeric_mistakes(targets, predicted, errors))

    def label_of(self, answer: Row) -> float:
        return answer["score"]

    def agreement(self, expected: list[Row], found: list[Row]) -> float:
        """1, less the mean change of the scores over their range."""
        first, second = (np.array([row["score"] for row in rows]) for rows in (expected, found))
        return 1 - float(np.abs(first - second).mean()) / (float(np.ptp(first)) or math.inf)
