"""Questions on a context, from SQuAD's JSON or any table, and their answers in each form that users hold them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from bert_tf.errors import InputError
from bert_tf.readers import column_names
from bert_tf.readers.cells import Cell, as_text, is_blank, parse_nested, parse_number, spelt
from bert_tf.readers.reading import Reading, read_table
from bert_tf.readers.table import Table

# A stated start may be this far off, as when a file's line ends were converted. Further off, it means another text.
_MAX_DRIFT = 50


class Gold(NamedTuple):
    texts: list[str]  # Every accepted answer; none if the context holds none.
    start: int  # Of the first, in code points; -1 if there is none.
    end: int


def holds_questions(table: Table) -> bool:
    """Where the answers are yes and no, or another column has labels, it is a table of pairs."""
    has_texts = table.has(column_names.QUESTION[:1]) and table.has(({"context", "passage", "paragraph"},))
    if not has_texts or not table.has(column_names.ANSWER) or table.has(({"label"},)):
        return False
    answers = table.values[table.require("label_column", column_names.ANSWER, "answer")]
    return not {answer.lower() for answer in answers} <= {"true", "false", "yes", "no", "maybe", "0", "1"}


def read_questions(table: Table) -> Reading:
    question = table.require("text_column", column_names.QUESTION, "question")
    context = table.require("text_pair_column", column_names.CONTEXT, "context")
    answer = table.require("label_column", column_names.ANSWER, "answer") if table.labelled else None
    start = table.find("answer_start", column_names.ANSWER_START) if table.labelled else None
    if answer is not None and not any(table.values[answer]):
        raise table.unclear("no row has an answer", "label_column", is_absent=True)

    def texts(cells: list[Cell]) -> tuple[str, str]:
        return as_text(cells[question]), as_text(cells[context])

    def label(cells: list[Cell]) -> Cell:
        assert answer is not None
        if (nested := parse_nested(cells[answer])) is not None and not _is_citation(nested):
            return nested
        if (text := spelt(cells[answer])) and start is not None and not is_blank(cells[start]):
            return {"text": text, "answer_start": parse_number(cells[start])}
        return text

    columns = {"question": question, "context": context, "answer": answer, "its start": start}
    return read_table(table, columns, texts, label)


def find_gold(context: str, answers: Any) -> Gold:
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
        return Gold([], -1, -1)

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
    return Gold([answer["text"] for answer in given], places[0], places[0] + len(text))


def _occurrences(context: str, text: str) -> Iterator[int]:
    at = context.find(text)
    while at >= 0:
        yield at
        at = context.find(text, at + 1)


def _is_citation(nested: Any) -> bool:
    """An answer such as "[12]" is text."""
    return isinstance(nested, list) and not all(isinstance(value, str | dict) for value in nested)
