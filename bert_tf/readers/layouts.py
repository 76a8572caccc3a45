"""The layouts that a file may have, each with its task. A new one is a row of `LAYOUTS`."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from bert_tf.errors import InputError
from bert_tf.readers import delimited, examples, questions, tagged
from bert_tf.readers.file_formats import format_of
from bert_tf.readers.reading import Reading
from bert_tf.readers.sources import SAMPLE_ROWS, Source
from bert_tf.readers.table import NoTextError as NoTextError
from bert_tf.readers.table import Table
from bert_tf.readers.tagged import ConllFile

_LONGEST_CONLL_LINE = 4096


class DataFile:
    """A user's file, opened once for all the layouts that look at it."""

    def __init__(self, source: Source, labelled: bool = True) -> None:
        self.source, self.labelled = source, labelled

    @functools.cached_property
    def table(self) -> Table:
        return Table(self.source, self.labelled)

    @functools.cached_property
    def conll(self) -> ConllFile | None:
        """Any text file may be read as CoNLL's columns."""
        return None if format_of(self.source) else ConllFile(self.source)

    def is_plain_text(self) -> bool:
        """A text on each line, and no columns."""
        return self.source.suffix == ".txt" and not holds_table(self.source) and not _is_conll(self)

    def task(self) -> str:
        """The one that its own shape points to."""
        return next(layout for layout in LAYOUTS if layout.is_telling and layout.fits(self)).tasks[0]

    def read(self, task: str) -> Reading:
        """Where none of the task's layouts fits, its last says what is missing."""
        *others, last = (layout for layout in LAYOUTS if task in layout.tasks)
        return next((layout for layout in others if layout.fits(self)), last).read(self)


class Layout(NamedTuple):
    tasks: tuple[str, ...]  # As `Task.layout` names them. A file that fits points to the first.
    fits: Callable[[DataFile], bool]
    read: Callable[[DataFile], Reading]
    is_telling: bool = True  # Whether it settles the task of a file that it fits.


def _of_table(tasks: tuple[str, ...], fits: Callable[[Table], bool], read: Callable[[Table], Reading]) -> Layout:
    return Layout(tasks, lambda file: fits(file.table), lambda file: read(file.table))


def _is_conll(file: DataFile) -> bool:
    if file.conll is None or not file.conll.is_conll():
        return False
    try:
        return not (file.conll.has_header and tagged.holds_word_rows(file.table))
    except InputError:  # A word may be a comma or a quote, which no table would take.
        return True


def _read_conll(file: DataFile) -> Reading:
    assert file.conll
    return file.conll.reading(file.labelled)


def _may_be_conll(file: DataFile) -> bool:
    return file.labelled and file.conll is not None and not file.table.has(({"text"},))


# The first that fits is taken.
LAYOUTS = (
    Layout(("tag",), _is_conll, _read_conll),
    _of_table(("tag",), tagged.holds_word_lists, tagged.read_word_lists),
    _of_table(("tag",), tagged.holds_word_rows, tagged.read_word_rows),
    _of_table(("embed", "regress"), questions.holds_queries, questions.read_queries),
    _of_table(("choice",), questions.holds_choices, questions.read_choices),
    _of_table(("qa",), questions.holds_questions, questions.read_questions),
    _of_table(("tag",), tagged.holds_spans, tagged.read_spans),
    _of_table(("regress",), examples.holds_scores, examples.read_scores),
    _of_table(("multi_label",), examples.holds_label_lists, examples.read_label_lists),
    _of_table(("classify",), lambda table: True, examples.read_classes),
    Layout(("tag",), _may_be_conll, _read_conll, is_telling=False),
    Layout(("tag", "fill_mask"), lambda file: True, lambda file: tagged.read_spans(file.table), is_telling=False),
)


def read_examples(task: str, source: Source, labelled: bool = True) -> Reading:
    return DataFile(source, labelled).read(task)


def detect_task(source: Source) -> str:
    return DataFile(source).task()


def holds_table(source: Source) -> bool:
    """Whether a corpus's file has columns, by its suffix or its content, and so is not running text as it stands."""
    if source.suffix in delimited.SUFFIXES or source.text_column or format_of(source) or _tagged_words(source):
        return True
    file = delimited.DelimitedFile(source, may_be_prose=True)
    return file.separator is not None and file.regularity(file.separator) > 0.9


def read_texts(source: Source) -> Reading:
    """Each row's running text, from all the columns that have any; or each sentence of a CoNLL file."""
    if format_of(source) or not (words := _tagged_words(source)):
        return examples.read_all_text(Table(source, labelled=False))
    return dataclasses.replace(words, examples=lambda: (row._replace(texts=(" ".join(row.texts),)) for row in words))


def _tagged_words(source: Source) -> Reading | None:
    """Verse may have two words on each line too, so here only entity tags or the suffix tell CoNLL's columns."""
    if any(
        len(line) >= _LONGEST_CONLL_LINE
        for line in itertools.islice(source.text_file().lines(_LONGEST_CONLL_LINE), SAMPLE_ROWS)
    ):
        return None
    file = DataFile(source, labelled=False)
    return _read_conll(file) if _is_conll(file) and file.conll and file.conll.is_conll(plain_tags=False) else None
