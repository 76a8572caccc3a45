"""The task that a labelled file's own shape points to."""

from collections.abc import Iterable

from bert_tf.readers import column_names
from bert_tf.readers.cells import label_name, parse_nested
from bert_tf.readers.choices import is_choice_table, read_choices
from bert_tf.readers.conll import is_conll, is_word_list_table, read_tagged
from bert_tf.readers.corpus import read_running_text
from bert_tf.readers.examples import read_classes, read_label_lists, read_scores
from bert_tf.readers.questions import is_question_table, read_questions
from bert_tf.readers.sources import Example, Source
from bert_tf.readers.table import Table, is_numeric

# Up to this many distinct fractions, such as half stars, are taken for classes.
_MAX_FRACTIONAL_CLASSES = 20


_READERS = {
    "classify": read_classes,
    "multi_label": read_label_lists,
    "regress": read_scores,
    "embed": read_scores,
    "tag": read_tagged,
    "features": read_tagged,
    "qa": read_questions,
    "choice": read_choices,
}


def read_examples(task: str, source: Source, labelled: bool = True) -> Iterable[Example]:
    return read_running_text(source) if task == "fill_mask" else _READERS[task](source, labelled)


def detect_task(source: Source) -> str:
    if is_conll(source):
        return "tag"
    table = Table(source)
    if is_choice_table(table):
        return "choice"
    if is_question_table(table) and table.has(column_names.ANSWER):
        return "qa"
    if is_word_list_table(table):
        return "tag"
    label = table.find("label_column", (*column_names.LABEL, *column_names.SCORE[:1], *column_names.LABEL_LIST))
    values = table.values[table.width - 1 if label is None else label]
    if all(isinstance(parse_nested(value), list) for value in values):
        return "multi_label"
    fractions = {value for value in map(label_name, values) if is_numeric(value) and not value.isdecimal()}
    is_score = label is not None and table.keys[label] in column_names.SCORE[0] and bool(fractions)
    return "regress" if is_score or len(fractions) > _MAX_FRACTIONAL_CLASSES else "classify"
