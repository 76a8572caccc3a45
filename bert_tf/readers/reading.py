"""What reading a file gives: its examples, and an account of what was taken from it and what was not."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from absl import logging

from bert_tf.errors import InputError, listing, quoted
from bert_tf.readers.cells import Cell, MissingLabelError, is_blank, is_missing, spelt
from bert_tf.readers.column_names import key
from bert_tf.readers.json_records import STATUS
from bert_tf.readers.sources import Example, Source
from bert_tf.readers.table import Lines, NoLabelsError, NoTextError, Table

_VERDICTS = {"accept", "reject", "ignore"}  # Prodigy's.
_LEFT_OUT = {"reject": "rejected", "ignore": "ignored", "cancelled": "cancelled"}

Parse = Callable[[list[Cell]], object]  # From a row's cells.


@dataclasses.dataclass(frozen=True)
class Reading:
    """Streams the examples in the file's order, as often as it is iterated."""

    source: Source
    examples: Callable[[], Iterator[Example]]
    columns: dict[str, str]  # Their names, by what each is taken for.
    ignored: Sequence[str] = ()
    notes: Sequence[str] = ()
    labels: Sequence[str] = ()  # In order, where the file gives them one.

    def __iter__(self) -> Iterator[Example]:
        return self.examples()

    @property
    def has_ids(self) -> bool:
        return "id" in self.columns

    def summary(self) -> str:
        used = ", ".join(f"{role}: {name}" for role, name in self.columns.items())
        ignored = f"Ignored: {listing(self.ignored)}." if self.ignored else "No column is ignored."
        return " ".join([f"{used[:1].upper()}{used[1:]}.", ignored, *self.notes])


def read_table(
    table: Table,
    columns: dict[str, int | None],
    texts: Parse,
    label: Parse,
    last_is_text: bool = False,
    verdicts: bool = True,
) -> Reading:
    """Adds the file and line to what `texts` and `label` refuse. `label` is called only if the table is labelled."""
    used = {role: index for role, index in columns.items() if index is not None}
    verdict = verdict_column(table) if table.labelled and verdicts else None
    verdict = None if verdict in used.values() else verdict
    if table.id_column is not None and table.id_column not in used.values():
        used["id"] = table.id_column
    taken = {*used.values(), verdict}
    ignored = [
        table.name(at) for at in range(table.width) if at not in taken and (table.titles[at] or any(table.values[at]))
    ]
    return Reading(
        table.source,
        lambda: _examples(table, texts, label if table.labelled else None, used.get("id"), verdict, last_is_text),
        {role: table.name(index) for role, index in used.items()},
        ignored,
        table.notes,
    )


def verdict_column(table: Table) -> int | None:
    """Where an annotation tool says whether it stands by each row."""
    if key(STATUS) in table.keys:
        return table.keys.index(key(STATUS))
    at = table.keys.index("answer") if "answer" in table.keys else None
    return at if at is not None and set() < set(table.values[at]) - {""} <= _VERDICTS else None


def _examples(
    table: Table, texts: Parse, label: Parse | None, id: int | None, verdict: int | None, last_is_text: bool
) -> Iterator[Example]:
    source, count, empty = table.source, 0, Lines()
    unlabelled, marks, left_out = Lines(), set[str](), collections.defaultdict[str, Lines](Lines)
    for line, cells in table.rows(last_is_text):
        try:
            if verdict is not None and (said := spelt(cells[verdict])) != "accept":
                if said not in _LEFT_OUT:
                    raise MissingLabelError
                left_out[said].add(line)
                continue
            found = texts(cells)
            example = Example(line, found, label and label(cells), None if id is None else cells[id])
        except MissingLabelError as error:
            unlabelled.add(line)
            marks.add(error.mark)
            continue
        except InputError as error:
            raise InputError(f"{source.place(line)}: {error}") from None
        if type(found) is tuple and (not found[0] or not found[-1] or found[0].isspace()):
            if isinstance(example.label, float) and all(map(is_blank, found)):
                raise InputError(f"{source.place(line)}: there is a number but no text; if it is a total, delete it")
            empty.add(line)
        count += 1
        yield example

    if unlabelled and not count:
        raise NoLabelsError(f"{source.path}: no row has a label; check --label_column")
    if unlabelled and not source.skip_unlabelled:
        raise _unlabelled_error(source, unlabelled, marks)
    if not count:
        raise InputError(f"{source.path}: every row was {' or '.join(map(_LEFT_OUT.__getitem__, left_out))}")
    if empty.count == count:
        raise NoTextError(f"{source.path}: the text is empty in every row; check --text_column")
    notices = {f"left out as {_LEFT_OUT[said]} by the annotator": lines for said, lines in left_out.items()}
    for notice, lines in (
        notices | {"left out for having no label": unlabelled, "kept with an empty text": empty}
    ).items():
        if lines:
            logging.warning("%s: %s %s: %s.", source.path, lines.rows, notice, lines.of(source))


def _unlabelled_error(source: Source, lines: Lines, marks: set[str]) -> InputError:
    shown = listing(map(quoted, sorted(marks - {""})), 3)
    others = f", in {lines.rows}: {lines.of(source)}" if lines.count > 1 else ""
    advice = "" if all(map(is_missing, marks)) else " If that is a class, list all classes in --labels."
    return InputError(
        f"{source.place(lines.first[0])}: the label is missing{f' ({shown})' if shown else ''}{others}."
        f" Give --skip_unlabelled to leave such rows out.{advice}"
    )
