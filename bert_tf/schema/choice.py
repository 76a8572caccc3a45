"""Multiple choice, as for SWAG: each choice is scored as a pair with the context, and the scores compete."""

import dataclasses
import string
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from bert_tf.errors import InputError, RowError
from bert_tf.readers.cells import label_name
from bert_tf.schema.inputs import (
    Columns,
    Inputs,
    Labels,
    Row,
    equally_long,
    note_ignored,
    string_lists,
    strings,
    with_count,
)
from bert_tf.schema.metrics import Mistake, Report
from bert_tf.schema.task import LONG_LENGTH, RowAnswer, Task

if TYPE_CHECKING:
    from bert_tf.runtime.predictor import Predictor
    from bert_tf.tokenization.python_tokenizer import PythonTokenizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choosing(Task):
    name = "choice"
    metrics = ("accuracy",)
    device_output = "score"
    inputs = ("context", "choices")
    listed = ("probabilities",)
    streams = False
    reads_pairs = True
    transformers_head = "ForMultipleChoice"
    layout = "choice"
    splits_batches = True

    max_length: int = LONG_LENGTH

    def columns(self, x: Any) -> Columns:
        """Rows of `(context, choices)`, a tuple of the two columns, or a dict or a DataFrame with those names."""
        try:
            if isinstance(x, Mapping) or hasattr(x, "columns"):
                note_ignored(x, ("context", "choices"))
                x = (x["context"], x["choices"])
            elif not isinstance(x, tuple) or (x and isinstance(x[0], tuple)):
                rows = [(row["context"], row["choices"]) if isinstance(row, Mapping) else row for row in x]
                x = ([context for context, _ in rows], [choices for _, choices in rows])
            contexts, choices = x
        except (KeyError, TypeError, ValueError) as error:
            raise InputError('expected rows of (context, choices), or the columns "context" and "choices"') from error
        if isinstance(contexts, str | bytes):
            contexts, choices = [contexts], [choices]
        columns = equally_long({"context": strings(contexts, "context"), "choices": string_lists(choices, "choices")})
        for row in np.flatnonzero([len(choices) == 0 for choices in columns["choices"]]).tolist():
            raise RowError(row, "there are no choices")
        return columns

    def targets(self, columns: Columns, y: Labels) -> np.ndarray:
        """The right choice's index from 0, its text, or its letter."""
        targets = []
        for row, (choices, label) in enumerate(zip(columns["choices"], map(label_name, y), strict=True)):
            letters = {
                name: at
                for at, letter in enumerate(string.ascii_uppercase[: len(choices)])
                for name in (letter, letter.lower())
            }
            texts = {choice.decode(errors="replace").strip(): at for at, choice in enumerate(choices)}
            if (index := (letters | texts | {str(at): at for at in range(len(choices))}).get(label)) is None:
                raise RowError(
                    row, f'label "{label:.40}" is not the index (0 to {len(choices) - 1}), letter or text of a choice'
                )
            targets.append(index)
        return np.array(targets, np.int32)

    def report(self, model: "Predictor", columns: Columns, targets: np.ndarray) -> Report:
        answers = model.all_answers_to(columns)
        mistakes = [
            Mistake(row, int(targets[row]), int(answers["choice"][row]), float(answers["probabilities"][row].max()))
            for row in np.flatnonzero(answers["choice"] != targets).tolist()
        ]
        return Report({"accuracy": 1 - len(mistakes) / len(targets), "examples": len(targets)}, mistakes)

    def samples(self, texts: list[str | bytes]) -> list[Inputs]:
        return [[(text, texts[: row + 1]) for row, text in enumerate(texts)]]

    def label_of(self, answer: Row) -> int:
        return answer["choice"]

    def answer_row(self, tokenizer: "PythonTokenizer", signature: str, row: Row) -> RowAnswer:
        context = tokenizer.read_start(row["context"])
        pairs = [
            tokenizer.fit([row["context"], choice], self.max_length, [context, tokenizer.read_start(choice)])
            for choice in row["choices"][: max(row["choice_count"], 0)]
        ]
        scores = np.array([each["score"] for each in (yield [tokens for tokens, _ in pairs])], np.float32)
        weights = np.exp(scores - scores.max(initial=-np.inf))
        return with_count({"probabilities": weights / weights.sum()}) | {
            "choice": np.int32(scores.argmax() if pairs else -1),
            "truncated": any(is_cut for _, is_cut in pairs),
        }
