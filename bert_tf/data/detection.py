"""The task that a labelled file's own shape points to."""

from bert_tf.data import column_names
from bert_tf.data.cells import parse_nested
from bert_tf.data.choices import is_choice_table
from bert_tf.data.conll import is_conll, is_word_list_table
from bert_tf.data.labels import label_name
from bert_tf.data.questions import is_question_table
from bert_tf.data.sources import Source
from bert_tf.data.table import Table, is_numeric

# Up to this many distinct fractions, such as half stars, are taken for classes.
_MAX_FRACTIONAL_CLASSES = 20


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
