"""Tables of questions: with a context that holds the answer, as in SQuAD, or with choices, as in SWAG."""

from bert_tf.errors import InputError
from bert_tf.readers import column_names
from bert_tf.readers.cells import (
    Cell,
    MissingLabelError,
    as_text,
    is_blank,
    is_missing,
    label_name,
    parse_list,
    parse_nested,
    parse_number,
    spelt,
)
from bert_tf.readers.reading import Reading, check_none_is_left, is_running_text, read_table
from bert_tf.readers.sources import Row
from bert_tf.readers.table import Table

_FLAGS = {"0", "1", "true", "false", "yes", "no", ""}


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


def _is_citation(nested: Cell) -> bool:
    """An answer such as "[12]" is text."""
    return isinstance(nested, list) and not all(isinstance(value, str | dict) for value in nested)


def holds_choices(table: Table) -> bool:
    """Annotation tools also have columns such as `options`, for the labels that they offered."""
    if len(_numbered_columns(table)) > 1:
        return True
    if not table.has(column_names.CHOICES) or "accept" in table.keys:
        return False
    first = parse_nested(table.values[table.require("text_pair_column", column_names.CHOICES, "choices")][0])
    return first is not None and "choices" not in first


def read_choices(table: Table) -> Reading:
    source = table.source
    contexts = [table.require("text_column", column_names.CHOICE_CONTEXT, "context")]
    if source.text_column is None and table.keys[contexts[0]] != "question" and "question" in table.keys:
        contexts.append(table.keys.index("question"))  # A passage, and a question on it.
    numbered = _numbered_columns(table)
    listed = None if len(numbered) > 1 else table.require("text_pair_column", column_names.CHOICES, "choices")
    label = table.require("label_column", column_names.CHOICE_LABEL, "right choice") if table.labelled else None
    if source.text_column is None:
        _check_no_context_is_left(table, contexts, [*numbered, listed])
    # Under choice1 and choice2, some data sets count from 0 and others from 1. Only the values can tell.
    from_one = False
    if label is not None and listed is None and table.keys[numbered[0]].endswith("1"):
        seen = set(map(label_name, table.distinct(label))) - {"", "-1"}
        from_one = str(len(numbered)) in seen
        if seen and not from_one and "0" not in seen and all(map(str.isdecimal, seen)):
            raise InputError(f"{source.path}: the labels may count from 0 or from 1; write them as letters A, B, C")

    def texts(cells: list[Cell]) -> tuple[str, list[str]]:
        if listed is None:
            choices = [cells[at] for at in numbered]
            choices = choices[: Row(0, choices).width]
        else:
            nested = parse_nested(cells[listed])
            choices = parse_list(nested.get("text") if isinstance(nested, dict) else cells[listed], "choices")
        spelt_out = [as_text(choice.get("text", choice) if isinstance(choice, dict) else choice) for choice in choices]
        return " ".join(as_text(cells[at]) for at in contexts), spelt_out

    def answer(cells: list[Cell]) -> str:
        name = label_name(spelt(cells[label or 0]))
        if is_missing(name) or (name in ("-1", "NA") and name not in texts(cells)[1]):
            raise MissingLabelError(name)
        return str(int(name) - 1) if from_one and name.isdecimal() else name

    columns = dict(zip(("context", "question"), contexts, strict=False))
    choices = {"choices": listed} if listed is not None else {f"choice {n}": at for n, at in enumerate(numbered)}
    return read_table(table, {**columns, **choices, "right choice": label}, texts, answer)


def _check_no_context_is_left(table: Table, contexts: list[int], choices: list[int | None]) -> None:
    """SWAG and HellaSwag repeat the parts of their context in columns of their own."""
    whole = [" ".join(parts).casefold() for parts in zip(*(table.values[at] for at in contexts), strict=True)]
    answers = set[str]().union(*column_names.CHOICE_LABEL)
    others = [
        at
        for at in table.unused(*contexts, *choices)
        if table.keys[at] not in answers
        and "label" not in table.keys[at]
        and is_running_text(table.values[at])
        and sum(part.casefold() in row for part, row in zip(table.values[at], whole, strict=True)) < len(whole) / 2
    ]
    if len(contexts) == 1:
        check_none_is_left(table, contexts, others, may_be_pairs=False)


def _numbered_columns(table: Table) -> list[int]:
    found = [
        (match[2], index)
        for index, key in enumerate(table.keys)
        if (match := column_names.NUMBERED_CHOICE.fullmatch(key))
    ]
    return [index for _, index in sorted(found, key=lambda pair: (len(pair[0]), pair[0]))]


def holds_queries(table: Table) -> bool:
    """A column `positive` of ones and zeros would be a label. With a `label`, the two texts are a pair to classify."""
    names = column_names.RETRIEVAL
    is_free = table.labelled and not (table.source.text_column or table.source.label_column or "label" in table.keys)
    if not (is_free and table.has(names["query"]) and table.has(names["positive"])):
        return False
    return len({value.casefold() for value in table.values[table.require("", names["positive"], "")]} - _FLAGS) > 0


def read_queries(table: Table) -> Reading:
    """An example is a query with a passage that answers it, and perhaps one that does not. It has no label."""
    columns = {
        role: table.require("", group, role) for role, group in column_names.RETRIEVAL.items() if table.has(group)
    }

    def texts(cells: list[Cell]) -> dict[str, str]:
        if listed := [role for role, at in columns.items() if isinstance(cells[at], list)]:
            raise InputError(f"the {listed[0]} is a list; give a row for each, with the query repeated")
        return {role: as_text(cells[at]) for role, at in columns.items()}

    return read_table(table, dict(columns), texts, lambda cells: None)
