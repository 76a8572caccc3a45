"""What the commands do with a user's files: find them, read them, say what was read, and name the line of a bad row."""

import contextlib
import dataclasses
import fnmatch
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from absl import flags

from bert_tf import storage
from bert_tf.cli.flags import typed_flags
from bert_tf.errors import InputError, RowError, counted, listing, log, printable, quoted
from bert_tf.readers.corpus import read_running_text
from bert_tf.readers.layouts import DataFile
from bert_tf.readers.questions import holds_queries
from bert_tf.readers.reading import Reading
from bert_tf.readers.sources import Example, Source
from bert_tf.readers.table import NoLabelsError
from bert_tf.schema import GLUE
from bert_tf.schema.labels import LabelledData, discover_labels
from bert_tf.schema.metrics import Scores
from bert_tf.schema.task import LabelTask, Task

TRAIN, DEV, TEST = ("train*",), ("dev*", "val*"), ("test*",)


class LabelledFile(NamedTuple):
    source: Source
    examples: list[Example]
    named_labels: Sequence[str] = ()  # In order, where the file gives them one.

    @property
    def texts(self) -> list[object]:
        return [example.texts for example in self.examples]

    @property
    def labels(self) -> list[object] | None:
        labels = [example.label for example in self.examples]
        return None if labels[0] is None else labels

    def checked_by(self, task: Task) -> LabelledData:
        with naming_lines(self.source, self.examples):
            return task.labelled(self.texts, self.labels)


def task_name(values: flags.FlagValues) -> str | None:
    return GLUE[values.task].task if values.task in GLUE else values.task


def sources(
    paths: Sequence[str], patterns: Sequence[str], values: flags.FlagValues, task: Task | None = None
) -> list[Source]:
    """What the model's task settles, such as whether it reads pairs, need not be given as a flag."""
    fields = [field.name for field in dataclasses.fields(Source)]
    options = {name: getattr(task, name) for name in fields if hasattr(task, name)} | typed_flags(values, fields)
    found = [Source(file, **options) for path in paths for file in _files_for(path, patterns)]
    for source in found:
        source.check_exists()
    return found


def one_source(path: str, patterns: Sequence[str], values: flags.FlagValues, task: Task | None = None) -> Source:
    first, *others = sources([path], patterns, values, task)
    if others:
        raise InputError(f"{path} has several files to choose from, such as {Path(first.path).name}; give one")
    return first


def _files_for(path: str, patterns: Sequence[str]) -> list[str]:
    """A folder stands for its files of the usual name, as GLUE's does for `dev_matched.tsv` and `dev_mismatched.tsv`.

    One that has a folder of texts for each class, or nothing but `.txt` files, stands for itself.
    """
    if not storage.is_folder(path):
        return [path]
    names = [name for name in storage.names_in(path) if not name.startswith(".")]
    folders = [name for name in names if storage.is_folder(storage.join(path, name))]
    # A class may be called "training" or "devices".
    is_split = [name in ("train", "dev", "val", "valid", "validation", "test") for name in folders]
    choices = [name for name in names if name not in folders] + list(itertools.compress(folders, is_split))
    for pattern in patterns:
        if found := fnmatch.filter(choices, pattern):
            return [storage.join(path, name) for name in found]
    if (folders and not all(is_split)) or (names and not folders and all(name.endswith(".txt") for name in names)):
        return [path]
    raise InputError(f"{path} is a folder with no file named {patterns[0]}, and no folder of texts for each class")


def read_labelled(file: Source | DataFile, task_type: type[Task]) -> LabelledFile:
    file = file if isinstance(file, DataFile) else DataFile(file)
    if not task_type.needs_labels:
        reading = Reading(file.source, lambda: iter(read_running_text(file.source)), {"text": "all running text"})
    else:
        reading = file.read(task_type.layout)
    return LabelledFile(file.source, _read_whole(reading, task_type, reading), reading.labels)


def read_unlabelled(source: Source, task_type: type[Task]) -> list[object]:
    """Texts to learn from or to measure on, so empty lines are left out."""
    if not task_type.needs_labels:
        return read_labelled(source, task_type).texts
    reading = DataFile(source, labelled=False).read(task_type.layout)
    filled = (example for example in reading if any(map(str.strip, map(str, example.texts))))
    return [example.texts for example in _read_whole(reading, task_type, filled)]


def read_maybe_labelled(source: Source, task: Task) -> tuple[list[object], list[object] | None]:
    """The texts, and their checked labels if the file has a column of them. Then every row needs its label."""
    file = DataFile(source)
    if task.metrics and task.needs_labels and (source.label_column or not file.is_plain_text()):
        try:
            if not (task.retrieves and holds_queries(file.table)):
                _check_scorable(source, task)
            labelled = read_labelled(file, type(task))
        except NoLabelsError as error:
            if source.label_column:
                raise
            log.warning("The file is taken to have no labels: %s", error)
        else:
            labelled.checked_by(task)
            return labelled.texts, labelled.labels
    return read_unlabelled(source, type(task)), None


def _check_scorable(source: Source, task: Task) -> None:
    """An embedder is scored on pairs, so to it the labels of single texts are none."""
    first = next(iter(DataFile(source, labelled=False).read(task.layout)))
    try:
        task.labelled_columns([first.texts])
    except InputError as error:
        raise NoLabelsError(str(error)) from None


def _read_whole(reading: Reading, task_type: type[Task], rows: Iterable[Example]) -> list[Example]:
    if not (examples := list(rows)):
        raise InputError(f"{reading.source.path} is empty")
    found = counted(len(examples), "example")
    if examples[0].label is not None and issubclass(task_type, LabelTask):
        names = discover_labels(name for example in examples for name in task_type.names_in(example.label))
        found += f" with {counted(len(names), 'label')}: {listing(names)}"
    describe(reading, task_type.name, examples[0], f" {found}.")
    return examples


def describe(reading: Reading, task: str, first: Example, counts: str = "") -> None:
    def shown(value: object) -> str:
        value = tuple(value.values()) if isinstance(value, dict) else value
        if isinstance(value, list | tuple):
            parts = listing(map(shown, value), 8)
            return f"[{parts}]" if isinstance(value, list) else f"({parts})" if len(value) > 1 else parts
        return quoted(value, 80) if isinstance(value, str) else f"{printable(value):.160}"

    example = shown(first.texts) + ("" if first.label is None else f" -> {shown(first.label)}")
    place = f"{reading.source.unit.title()} {first.line}"
    log.info(
        '%s, for the task "%s":%s\n  %s\n  %s: %s', reading.source.path, task, counts, reading.summary(), place, example
    )


def with_further_files(files: Sequence[LabelledFile], metrics: Sequence[Scores]) -> Mapping[str, object]:
    """The first file's metrics, with those of each further file under its name."""
    stems = [Path(file.source.path).stem for file in files]
    names = stems if len(set(stems)) == len(stems) else [str(file.source.path) for file in files]
    return metrics[0] | dict(zip(names[1:], metrics[1:], strict=True))


def check_not_input(output: str, source: Source) -> None:
    if Path(storage.join(output)).resolve() == Path(storage.join(source.path)).resolve():
        raise InputError(f"{output} is the file to read, and would be overwritten")


@contextlib.contextmanager
def naming_lines(source: Source, examples: Sequence[Example]) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise InputError(f"{source.place(examples[error.row].line)}: {error.problem}") from None
    except InputError as error:
        raise InputError(f"{source.path}: {error}") from None


def added_tokens(values: flags.FlagValues) -> list[str]:
    if not (file := values.added_tokens):
        return []
    source = Source(file)
    tokens = [line.strip() for line in source.text_file() if line.strip()]
    if not tokens:
        raise InputError(f"{file} is empty")
    is_json = len(tokens) == 1 and tokens[0].startswith(('["', '{"'))
    if (
        source.suffix in (".json", ".jsonl")
        or is_json
        or any("\t" in token for token in tokens)
        or (source.suffix == ".csv" and any(set(token) & set(',;"') for token in tokens))
    ):
        raise InputError(f"{file} is a table or JSON, but --added_tokens takes a text file with a token on each line")
    return tokens
