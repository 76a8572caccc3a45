"""What the commands do with a user's files: find them, read them, and name the line of a bad row."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags, logging

from bert_tf.cli.commands import SETTINGS, typed_flags
from bert_tf.cli.served import served_model
from bert_tf.data.labelled import Labelled
from bert_tf.errors import InputError, RowError
from bert_tf.readers.glue import GLUE
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Example, Source
from bert_tf.serving.addresses import is_address
from bert_tf.tasks.answering import Answerer
from bert_tf.tasks.loading import load
from bert_tf.tasks.task import Task


class LabelledFile(NamedTuple):
    source: Source
    examples: list[Example]

    @property
    def texts(self) -> list[Any]:
        return [example.texts for example in self.examples]

    @property
    def labels(self) -> list[Any] | None:
        labels = [example.label for example in self.examples]
        return None if labels[0] is None else labels

    def checked_by(self, model: Answerer) -> Labelled:
        with naming_lines(self.source, self.examples):
            return model.labelled(self.texts, self.labels).held()


def task_name(values: flags.FlagValues) -> str | None:
    return GLUE[values.task].task if values.task in GLUE else values.task


def load_model(values: flags.FlagValues) -> Any:
    task, settings = task_name(values), typed_flags(values, SETTINGS)
    if is_address(values.model):
        return served_model(values.model, task, settings)
    return load(values.model, task, **settings)


def sources(paths: Sequence[str], pattern: str, values: flags.FlagValues, task: Task | None = None) -> list[Source]:
    """A folder stands for its files that match `pattern`, as GLUE's `dev_matched.tsv` and `dev_mismatched.tsv` do."""
    options = typed_flags(values, [field.name for field in dataclasses.fields(Source)])
    options.setdefault("document_context", getattr(task, "document_context", False))
    files: list[Any] = []
    for path in paths:
        folder = Path(path).expanduser()
        if not (found := sorted(folder.glob(pattern)) if folder.is_dir() else [path]):
            raise InputError(f"{path} is a folder with no file named {pattern}")
        files += found
    return [Source(file, **options) for file in files]


def one_source(path: str, pattern: str, values: flags.FlagValues, task: Task | None = None) -> Source:
    first, *others = sources([path], pattern, values, task)
    if others:
        raise InputError(f"{path} has several files named {pattern}, such as {Path(first.path).name}; give one")
    return first


def read_labelled(source: Source, task_type: type[Task]) -> LabelledFile:
    return _whole(source, list(read_examples(task_type.name, source, True)))


def read_maybe_labelled(source: Source, model: Answerer) -> tuple[list[Any], list[Any] | None]:
    """The texts, and their checked labels if the file has a column of them."""
    task, problem = model.task, None
    if task.metrics and (source.suffix != ".txt" or task.name == "tag" or source.label_column):
        try:  # The first row decides, so that a fault further down is reported as one.
            first = list(itertools.islice(examples := iter(read_examples(task.name, source, True)), 1))
            task.labelled_columns([example.texts for example in first])
        except InputError as error:
            if source.label_column:
                raise
            problem = error
        else:
            file = _whole(source, [*first, *examples])
            file.checked_by(model)
            return file.texts, file.labels
    texts = [example.texts for example in read_examples(task.name, source, False)]
    if problem:
        logging.warning("The file is taken to have no labels: %s", problem)
    return texts, None


def _whole(source: Source, examples: list[Example]) -> LabelledFile:
    if not examples:
        raise InputError(f"{source.path} is empty")
    return LabelledFile(source, examples)


def with_further_files(files: Sequence[LabelledFile], metrics: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The first file's metrics, with those of each further file under its name."""
    stems = [Path(file.source.path).stem for file in files]
    names = stems if len(set(stems)) == len(stems) else [str(file.source.path) for file in files]
    return metrics[0] | dict(zip(names[1:], metrics[1:], strict=True))


@contextlib.contextmanager
def naming_lines(source: Source, examples: Sequence[Example]) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise InputError(f"{source.place(examples[error.row].line)}: {error.problem}") from None
    except InputError as error:
        raise InputError(f"{source.path}: {error}") from None
