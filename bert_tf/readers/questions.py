"""Questions on a context, from SQuAD's JSON or any table, and their answers in each form that users hold them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from bert_tf.errors import InputError
from bert_tf.readers import column_names
from bert_tf.readers.cells import parse_nested, parse_number
from bert_tf.readers.examples import parsed
from bert_tf.readers.sources import Example, Row, Source
from bert_tf.readers.table import Table

# A stated start may be this far off, as when a file's line ends were converted. Further off, it means another text.
_MAX_DRIFT = 50


class Gold(NamedTuple):
    texts: list[str]  # Every accepted answer; none if the context holds none.
    start: int  # Of the first, in code points; -1 if there is none.
    end: int


def is_question_table(table: Table) -> bool:
    return table.has(column_names.QUESTION[:1]) and table.has([{"context", "passage", "paragraph"}])


def read_questions(source: Source, labelled: bool = True) -> Iterator[Example]:
    table = Table(source, labelled)
    question = table.require("text_column", column_names.QUESTION, "question")
    context = table.require("text_pair_column", column_names.CONTEXT, "context")
    answer = table.require("label_column", column_names.ANSWER, "answer") if labelled else None
    start, identifier = table.find("answer_start", column_names.ANSWER_START), table.find("id", [{"id"}])
    if answer is not None and not any(table.values[answer]):
        raise table.unclear("no row has an answer", "label_column")

    def parse(row: Row) -> Example:
        label: Any = None if answer is None else row.cell(answer)
        if label and isinstance(nested := parse_nested(label), list | dict) and not _is_citation(nested):
            label = nested
        elif label and start is not None and row.cell(start):
            label = {"text": label, "answer_start": parse_number(row.cell(start))}
        # The context keeps its outer spaces, since offsets count them.
        texts = (row.cell(question), "".join(row.cells[context : context + 1]))
        return Example(row.line, texts, label, "" if identifier is None else row.cell(identifier))

    return parsed(table, parse)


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

    text, stated = given[0]["text"].strip(), given[0].get("answer_start")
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
