"""Multiple-choice tables: SWAG's columns `ending0` to `ending3`, or a list of choices in one cell."""

from collections.abc import Iterator

from bert_tf.errors import InputError
from bert_tf.readers import column_names
from bert_tf.readers.cells import label_name, parse_label, parse_list
from bert_tf.readers.examples import parsed
from bert_tf.readers.sources import Example, Row, Source
from bert_tf.readers.table import Table


def is_choice_table(table: Table) -> bool:
    return table.has(column_names.CHOICES) or len(_numbered_columns(table)) > 1


def read_choices(source: Source, labelled: bool = True) -> Iterator[Example]:
    table = Table(source, labelled)
    contexts = [table.require("text_column", column_names.CHOICE_CONTEXT, "context")]
    if source.text_column is None and table.keys[contexts[0]] != "question" and "question" in table.keys:
        contexts.append(table.keys.index("question"))  # A passage, and a question on it.
    numbered = _numbered_columns(table)
    listed = None if len(numbered) > 1 else table.require("text_pair_column", column_names.CHOICES, "choices")
    label = table.require("label_column", column_names.CHOICE_LABEL, "right choice") if labelled else None
    # Under choice1 and choice2, some data sets count from 0 and others from 1. Only the values can tell.
    from_one = False
    if label is not None and listed is None and table.keys[numbered[0]].endswith("1"):
        seen = set(map(label_name, table.values[label]))
        from_one = str(len(numbered)) in seen
        if not from_one and "0" not in seen and all(map(str.isdecimal, seen)):
            raise InputError(f"{source.path}: the labels may count from 0 or from 1; write them as letters A, B, C")

    def parse(row: Row) -> Example:
        if listed is None:
            choices = Row(row.line, list(map(row.cell, numbered))).trimmed().cells
        else:
            choices = list(map(str, parse_list(row.cell(listed), "choices")))
        answer = None if label is None else label_name(parse_label(row.cell(label)))
        if from_one and answer and answer.isdecimal():
            answer = str(int(answer) - 1)
        return Example(row.line, (" ".join(map(row.cell, contexts)), choices), answer)

    return parsed(table, parse)


def _numbered_columns(table: Table) -> list[int]:
    found = [
        (match[2], index)
        for index, key in enumerate(table.keys)
        if (match := column_names.NUMBERED_CHOICE.fullmatch(key))
    ]
    return [index for _, index in sorted(found, key=lambda pair: (len(pair[0]), pair[0]))]
