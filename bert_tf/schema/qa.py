"""Extractive question answering, as in SQuAD 1.1 and 2.0."""

import collections
import dataclasses
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bert_tf.errors import InputError, RowError
from bert_tf.readers.cells import parse_number
from bert_tf.schema.inputs import Arrays, Columns, Inputs, Labels, Row, objects, text_columns
from bert_tf.schema.limits import EXCLUDED, MAX_READ_BYTES
from bert_tf.schema.metrics import Mistake, Report
from bert_tf.schema.task import RowAnswer, Task
from bert_tf.settings import Settings, setting

if TYPE_CHECKING:
    from bert_tf.checkpoints.folder import Checkpoint
    from bert_tf.runtime.predictor import Predictor
    from bert_tf.tokenization.python_tokenizer import PythonTokenizer


_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
# A stated start may be this far off, as when a file's line ends were converted. Further off, it means another text.
_MAX_DRIFT = 50


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuestionAnswering(Task):
    name = "qa"
    metrics = ("exact_match", "f1")
    device_output = "logits"
    inputs = ("question", "context")
    streams = False
    reads_pairs = True
    transformers_head = "ForQuestionAnswering"
    layout = "qa"
    whole_inputs = ("context",)
    runner_outputs = ("span",)
    export_metric = "f1"
    distribution = "classes"

    max_length: int = 384
    max_answer_length: int = setting(30, "The longest answer, in tokens.")
    no_answer_threshold: float | None = setting(None, "Give no answer where no_answer_margin is above this.")

    def __post_init__(self) -> None:
        if not 1 <= self.max_answer_length <= 512:
            raise InputError(f"max_answer_length must be from 1 to 512 tokens, not {self.max_answer_length}")

    @classmethod
    def published_settings(cls, checkpoint: "Checkpoint") -> Settings:
        threshold = 0.0 if checkpoint.names_squad_2 else None
        return {"max_length": min(cls.max_length, checkpoint.max_length), "no_answer_threshold": threshold}

    def columns(self, x: Inputs) -> Columns:
        is_one_row = isinstance(x, tuple) and len(x) == 2 and all(isinstance(text, str | bytes) for text in x)
        columns = text_columns([x] if is_one_row else x, self.inputs)
        if "context" not in columns and len(columns["question"]):
            raise InputError('expected rows of (question, context), or the columns "question" and "context"')
        return {"context": columns["question"]} | columns

    def targets(self, columns: Columns, y: Labels) -> np.ndarray:
        golds = []
        for row, (context, answers) in enumerate(zip(columns["context"], y, strict=True)):
            try:
                golds.append(find_gold(context.decode(errors="replace"), answers))
            except InputError as error:
                raise RowError(row, str(error)) from None
        return objects(golds)

    def report(self, model: "Predictor", columns: Columns, targets: np.ndarray) -> Report:
        answers = model.all_answers_to(columns)
        return answer_report(answers["answer"], answers["score"], targets)

    def samples(self, texts: list[str | bytes]) -> list[Inputs]:
        return [(texts[::-1], texts)]

    def label_of(self, answer: Row) -> Row | None:
        return {"text": answer["answer"], "answer_start": answer["start"]} if answer["answer"] else None

    def claims(self, answer: Row) -> list[str]:
        return [answer["answer"]]

    def answer_row(self, tokenizer: "PythonTokenizer", signature: str, row: Row) -> RowAnswer:
        asked, pieces = tokenizer.read_start(row["question"]), tokenizer.with_words(row["context"])
        kept, rows, shifts = tokenizer.question_rows(asked, pieces.ids, self.max_length)
        spans = np.array([each["span"] for each in (yield rows)])  # The fields of the model's `Spans`, for each window.
        first, last, score, null_score, normalizer = spans[best := spans[:, 2].argmax()]
        margin, threshold = spans[:, 3].min() - score, self.no_answer_threshold
        is_answered = score > EXCLUDED / 2 and (threshold is None or margin <= np.float32(threshold))
        start = end = 0
        if is_answered:
            start, end = pieces.start[shifts[best] + int(first)], pieces.end[shifts[best] + int(last)]
        start, end = (start, end) if start < end else (0, 0)  # The span may be all whitespace.
        found = tokenizer.cut_spans(row["context"], np.array([start]), np.array([end]))
        return {
            **{name: values[0] for name, values in zip(("answer", "start", "end"), found, strict=True)},
            "score": np.exp((score if is_answered else null_score) - normalizer),
            "no_answer_margin": min(margin, np.float32(-EXCLUDED / 4)),
            "truncated": kept < len(asked) or len(row["question"]) > MAX_READ_BYTES,
        }


class GoldAnswer(NamedTuple):
    texts: list[str]  # Every accepted answer; none if the context holds none.
    start: int  # Of the first, in code points; -1 if there is none.
    end: int


def find_gold(context: str, answers: Any) -> GoldAnswer:
    """Accept None or "" for no answer, a text, SQuAD's `{"text", "answer_start"}`, or several of them."""
    if isinstance(answers, Mapping) and isinstance(answers.get("text"), list | tuple | np.ndarray):
        starts = [*answers.get("answer_start", ()), *[None] * len(answers["text"])]
        answers = [{"text": text, "answer_start": at} for text, at in zip(answers["text"], starts, strict=False)]
    elif not isinstance(answers, list | tuple | np.ndarray):
        answers = [] if answers is None or answers != answers else [answers]  # NaN is pandas' empty cell.
    given = [answer if isinstance(answer, Mapping) else {"text": answer} for answer in answers]
    if not all(isinstance(answer.get("text"), str) for answer in given):
        raise InputError(f'an answer is a string, or has "text" and "answer_start"; this is not: {answers!r:.60}')
    if not (given := [answer for answer in given if answer["text"].strip()]):
        return GoldAnswer([], -1, -1)

    text, stated = given[0]["text"].strip(), given[0].get("answer_start", given[0].get("start"))
    stated = parse_number(stated) if isinstance(stated, str) else stated
    places = list(_occurrences(context, text))
    if stated is None:
        # "art" is meant as a word, where the context has it as one, and not as part of "start".
        padded = f" {context} "
        places.sort(key=lambda at: padded[at].isalnum() or padded[at + len(text) + 1].isalnum())
    elif not isinstance(stated, int | float | np.number):
        raise InputError(f"answer_start must be a number, not {stated!r:.40}")
    elif len(places) > 1:
        places.sort(key=lambda at: abs(at - stated))
        if abs(places[0] - stated) > _MAX_DRIFT:
            raise InputError(f'the answer "{text:.40}" is in the context {len(places)} times, but not at {stated}')
    if not places:
        raise InputError(f'the answer "{text:.40}" is not in the context')
    return GoldAnswer([answer["text"] for answer in given], places[0], places[0] + len(text))


def _occurrences(context: str, text: str) -> Iterator[int]:
    at = context.find(text)
    while at >= 0:
        yield at
        at = context.find(text, at + 1)


def answer_report(answers: np.ndarray, confidences: np.ndarray, golds: Sequence[GoldAnswer] | np.ndarray) -> Report:
    scores = np.array([answer_scores(answer, gold.texts) for answer, gold in zip(answers, golds, strict=True)])
    metrics = {"exact_match": float(scores[:, 0].mean()), "f1": float(scores[:, 1].mean()), "examples": len(scores)}
    if 0 < (answerable := np.array([bool(gold.texts) for gold in golds])).sum() < len(golds):
        metrics |= {"answerable_f1": float(scores[answerable, 1].mean())}
        metrics |= {"unanswerable_f1": float(scores[~answerable, 1].mean())}
    mistakes = [
        Mistake(
            row, list(dict.fromkeys(golds[row].texts)), answers[row], float((1 - scores[row, 1]) * confidences[row])
        )
        for row in np.flatnonzero(scores[:, 0] == 0).tolist()
    ]
    return Report(metrics, mistakes)


def best_threshold(answers: Arrays, golds: Sequence[GoldAnswer] | np.ndarray) -> float:
    """The `no_answer_threshold` with the best F1, from the outputs of a model that always answered."""
    gains = [
        answer_scores(answer, gold.texts)[1] - answer_scores("", gold.texts)[1]
        for answer, gold in zip(answers["answer"], golds, strict=True)
    ]
    # Raising the threshold answers the questions in the order of their margins. It is put halfway between two.
    distinct, groups = np.unique(answers["no_answer_margin"], return_inverse=True)
    answered = np.argmax(np.cumsum([0, *np.bincount(groups, gains)]))
    return float(np.mean([distinct[0] - 1, *distinct, distinct[-1] + 1][answered : answered + 2]))


def answer_scores(answer: str, accepted: Sequence[str]) -> tuple[float, float]:
    """SQuAD's exact match and F1, each against the accepted answer that suits best. With none, only "" is right."""
    words = _answer_words(answer)
    golds = [gold for gold in map(_answer_words, accepted) if gold] or [[]]

    def f1(gold: list[str]) -> float:
        shared = (collections.Counter(words) & collections.Counter(gold)).total()
        return 2 * shared / (len(words) + len(gold)) if words and gold else float(words == gold)

    return float(words in golds), max(map(f1, golds))


def _answer_words(text: str) -> list[str]:
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()
