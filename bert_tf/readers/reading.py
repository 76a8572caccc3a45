"""From a table to examples: which columns hold the texts and the label, and an account of what was taken."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence

from bert_tf.errors import InputError, listing, log, quoted
from bert_tf.readers import column_names
from bert_tf.readers.cells import (
    Cell,
    MissingLabelError,
    is_blank,
    is_missing,
    is_numeric,
    label_name,
    parse_nested,
    spelt,
)
from bert_tf.readers.column_names import Names, key
from bert_tf.readers.json_records import FURTHER, STATUS
from bert_tf.readers.sources import Example, Row, Source
from bert_tf.readers.table import Lines, NoLabelsError, NoTextError, Table, repeats

_VERDICTS = {"accept", "reject", "ignore"}  # Prodigy's.
_LEFT_OUT = {"reject": "rejected", "ignore": "ignored", "cancelled": "cancelled"}
_TOTAL = re.compile(r"\s*((grand )?total|sum|count)?\W*", re.IGNORECASE)

Parse = Callable[[list[Cell]], object]  # From a row's cells.

_CHARACTERS_PER_WORD = 2.5  # In a script that is written without spaces.
_FIRST_UNSPACED = "\u0e00"  # Thai, before Tibetan, Khmer, Japanese and Chinese.


@dataclasses.dataclass(frozen=True)
class Reading:
    """Streams the examples in the file's order, as often as it is iterated."""

    source: Source
    examples: Callable[[], Iterator[Example]]
    columns: dict[str, str]  # Their names, by what each is taken for.
    ignored: Sequence[str] = ()
    notes: Sequence[str] = ()
    labels: Sequence[str] = ()  # In order, where the file gives them one.
    titles: Sequence[str] = ()  # Of all of a table's columns.

    def __iter__(self) -> Iterator[Example]:
        return self.examples()

    @property
    def has_ids(self) -> bool:
        return "id" in self.columns

    def summary(self) -> str:
        used = ", ".join(f"{role}: {name}" for role, name in self.columns.items())
        ignored = f"Ignored: {listing(self.ignored)}." if self.ignored else "No column is ignored."
        return " ".join([f"{used[:1].upper()}{used[1:]}.", ignored, *dict.fromkeys(self.notes)])


def read_table(
    table: Table,
    columns: dict[str, int | None],
    texts: Parse,
    label: Parse,
    last_is_text: bool = False,
    kept: Collection[str] = ("accept",),
) -> Reading:
    """Adds the file and line to what `texts` and `label` refuse. `label` is called only if the table is labelled.

    Where an annotation tool gives a verdict on each row, those with one in `kept` are trained on.
    """
    used = {role: index for role, index in columns.items() if index is not None}
    verdict = verdict_column(table) if table.labelled or key(STATUS) in table.keys else None
    verdict = None if verdict in used.values() and "reject" not in kept else verdict
    if table.id_column is not None and table.id_column not in used.values():
        used["id"] = table.id_column
    taken = {*used.values(), verdict}
    ignored = [
        table.name(at) for at in range(table.width) if at not in taken and (table.titles[at] or any(table.values[at]))
    ]

    def examples() -> Iterator[Example]:
        verdicts = None if verdict is None else _Verdicts(verdict, kept, table.labelled)
        return _examples(table, texts, label if table.labelled else None, used, verdicts, last_is_text)

    return Reading(
        table.source,
        examples,
        {role: table.name(index) for role, index in used.items()},
        ignored,
        table.notes,
        titles=table.titles,
    )


def verdict_column(table: Table) -> int | None:
    """Where an annotation tool says whether it stands by each row."""
    if key(STATUS) in table.keys:
        return table.keys.index(key(STATUS))
    at = table.keys.index("answer") if "answer" in table.keys else None
    return at if at is not None and set() < set(table.values[at]) - {""} <= _VERDICTS else None


class _Verdicts:
    """What an annotation tool says of each row, in one pass over them."""

    def __init__(self, column: int, kept: Collection[str], labelled: bool) -> None:
        self._column, self._kept, self._labelled = column, kept, labelled
        self.left_out, self.further = collections.defaultdict[str, Lines](Lines), Lines()

    def standing(self, rows: Iterator[Row], unlabelled: Lines) -> Iterator[Row]:
        """The rows to train on. Or, where labels are not read, each text once."""
        for row in rows:
            said = spelt(row.cells[self._column])
            if not self._labelled:
                yield from [row] * (said != FURTHER)
            elif said in self._kept:
                yield row
            elif said == FURTHER:
                self.further.add(row.line)
                yield row
            else:
                (self.left_out[said] if said in _LEFT_OUT else unlabelled).add(row.line)


def _refuse_total(table: Table, last: Example, column: int) -> None:
    """A spreadsheet's last row, with a number that is no other row's label."""
    if not _TOTAL.fullmatch("".join(last.texts)) or not is_numeric(number := label_name(last.label)):
        return
    if sum(label_name(value) == number for value in table.values[column]) < 2:
        raise InputError(f"{table.source.place(last.line)}: the last row looks like a total, not a text; delete it")


def _examples(
    table: Table,
    texts: Parse,
    label: Parse | None,
    used: dict[str, int],
    verdicts: _Verdicts | None,
    last_is_text: bool,
) -> Iterator[Example]:
    source, count, id = table.source, 0, used.get("id")
    empty, without_any, unlabelled, marks = Lines(), Lines(), Lines(), set[str]()
    # An empty cell in place of a list may mean none, or that nobody has looked. A verdict settles that.
    listed = used.get("labels", used.get("spans")) if verdicts is None else None
    rows = table.rows(last_is_text)
    for line, cells in verdicts.standing(rows, unlabelled) if verdicts else rows:
        try:
            found = texts(cells)
            whole = cells if source.keeps_cells else None
            example = Example(line, found, label and label(cells), None if id is None else cells[id], whole)
            if listed is not None and example.label == [] and parse_nested(cells[listed]) is None:
                if source.skip_unlabelled:
                    raise MissingLabelError
                without_any.add(line)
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

    if count and (numbered := used.get("label", used.get("score"))) is not None:
        _refuse_total(table, example, numbered)
    left_out = verdicts.left_out if verdicts else {}
    if unlabelled and not count:
        raise NoLabelsError(f"{source.path}: no row has a label; check --label_column")
    if unlabelled and not source.skip_unlabelled:
        raise _unlabelled_error(source, unlabelled, marks)
    if not count:
        raise InputError(f"{source.path}: every row was {' or '.join(map(_LEFT_OUT.__getitem__, left_out))}")
    if empty.count == count:
        raise NoTextError(f"{source.path}: the text is empty in every row; check --text_column")
    notices = {f"left out as {_LEFT_OUT[said]} by the annotator": lines for said, lines in left_out.items()}
    notices |= {
        "left out for having no label": unlabelled,
        "kept with an empty text": empty,
        "kept as a further annotation of the same text": verdicts.further if verdicts else Lines(),
        "with an empty cell taken to have no labels, which --skip_unlabelled would leave out": without_any,
    }
    for notice, lines in notices.items():
        if lines:
            log.warning("%s: %s %s: %s.", source.path, lines.rows, notice, lines.of(source))


def _unlabelled_error(source: Source, lines: Lines, marks: set[str]) -> InputError:
    shown = listing(map(quoted, sorted(marks - {""})), 3)
    others = f", in {lines.rows}: {lines.of(source)}" if lines.count > 1 else ""
    advice = "" if all(map(is_missing, marks)) else " If that is a class, list all classes in --labels."
    if "[]" in marks:
        advice = " If a text may have any number of labels, train with --task multi_label."
    return InputError(
        f"{source.place(lines.first[0])}: the label is missing{f' ({shown})' if shown else ''}{others}."
        f" Give --skip_unlabelled to leave such rows out.{advice}"
    )


def find_columns(table: Table, label_names: Names, taken: Sequence[int] = ()) -> tuple[tuple[int, ...], int | None]:
    """The text's columns, and the label's. Without a telling name, one is taken only when no other could be meant."""
    source, wants_label = table.source, table.labelled and bool(label_names)
    label = table.find("label_column", label_names) if wants_label else None
    text, pair = table.find("text_column", ()), table.find("text_pair_column", ())
    if _is_cola(table):
        text, label = 3 if text is None else text, 1 if label is None and wants_label else label
    free = table.unused(label, *taken)
    if text is None and (named := _named_pair(table, free, is_sure=label is not None or bool(source.pairs))):
        text, pair = named[0], named[1] if pair is None else pair
    if text is None:
        text = _single_text(table, [at for at in free if at != pair], label_names, label is not None or bool(taken))
    others = [at for at in free if at not in (text, pair) and is_running_text(table.values[at])]
    others = [at for at in others if not table.keys[at].startswith("label")]
    if pair is None and source.pairs and len(others) == 1:
        text, pair = (text, others.pop()) if source.text_column else sorted((text, others.pop()))
    texts = (text,) if pair is None else (text, pair)
    if wants_label and label is None:
        if table.width == 1:
            raise NoLabelsError(
                f"{source.path} has only one column, and so no labels. A comma, tab, semicolon or | separates columns"
            )
        candidates = [at for at in free if at not in texts]
        if len(candidates) > 1:
            candidates = [at for at in candidates if at not in others] or candidates
        if len(candidates) != 1 or (candidates[0] in others and not repeats(table.values[candidates[0]])):
            flags = [at for at in candidates if set(table.values[at]) <= {"0", "1"}]
            advice = ". If each column of 0 and 1 is a label, give --task multi_label" * (len(flags) > 1)
            if (
                all(is_running_text(table.values[at]) for at in (*texts, *candidates))
                and len({*texts, *candidates}) == 2
            ):
                advice = '. To train a search model on the two texts, name their columns "query" and "positive"'
            raise table.unclear(f"it is not clear which column holds the label{advice}", "label_column", is_absent=True)
        label = candidates[0]
    if len({*texts, label}) <= len(texts):
        raise table.unclear("one column cannot serve twice", "text_column")
    if source.text_column is None:
        refuse_numbers(table, text)
        check_none_is_left(table, texts, [at for at in others if at != label])
    return texts, label


def check_none_is_left(table: Table, texts: Sequence[int], others: Sequence[int], may_be_pairs: bool = True) -> None:
    """`others` hold running text too. Those such as MNLI's `sentence1_parse` only restate a column that is read."""
    stems = tuple(table.keys[at] for at in texts if len(texts) > 1 and table.keys[at])
    if not (others := [at for at in others if not table.keys[at].startswith(stems)]):
        return
    found, first = listing(map(table.name, others)), _flag_value(table, texts[0])
    if table.source.pairs is False and len(texts) == 1:
        log.warning("%s: the model reads single texts, so the text in %s is ignored.", table.source.path, found)
        return
    second = _flag_value(table, texts[1] if len(texts) > 1 else others[0])
    advice = (
        f"to read two, add --text_pair_column {second}" if may_be_pairs else "to read both, join them in one column"
    )
    raise InputError(
        f"{table.source.path}: besides {listing(map(table.name, texts))}, there is running text in {found}. To read one"
        f" text, give --text_column {first}; {advice}"
    )


def refuse_numbers(table: Table, column: int) -> None:
    filled = list(filter(None, table.values[column]))
    if filled and all(map(is_numeric, filled)):
        raise table.unclear(f"{table.name(column)} holds numbers, not texts", "text_column")


def is_running_text(values: Sequence[str]) -> bool:
    """Phrases of three words or more, unlike names, dates, addresses on the web and the titles of a few classes."""
    if not (texts := [value[:500] for value in values if value and parse_nested(value) is None][:200]):
        return False
    whole = "".join(texts)
    unspaced = sum(character >= _FIRST_UNSPACED and character.isalpha() for character in whole)
    words = max(sum(len(text.split()) for text in texts), unspaced / _CHARACTERS_PER_WORD) / len(texts)
    is_class = words < 5 and len(set(texts)) * 5 <= len(texts)
    return words >= 3 and not is_class and sum(map(str.isalpha, whole)) > sum(map(str.isdigit, whole))


def _named_pair(table: Table, free: list[int], is_sure: bool) -> tuple[int, int] | None:
    """With `is_sure`, the second column is known not to be the label, so an answer may be as short as a word."""
    keys = {table.keys[at]: at for at in free if table.keys.count(table.keys[at]) == 1}
    for first, second in column_names.PAIRS:
        if first in table.keys and second in table.keys:
            return table.require("", ({first},), "text"), table.require("", ({second},), "second text")
    if table.source.pairs is False:
        return None
    running = {name for name, at in keys.items() if is_running_text(table.values[at])}
    pairs = []
    for first, second in itertools.permutations(keys, 2):
        are_twins = any(
            first.endswith(one) and first.removesuffix(one) + two == second for one, two in column_names.TWIN_ENDINGS
        )
        if not are_twins and not (first in column_names.FIRST_TEXTS and second in column_names.SECOND_TEXTS):
            continue
        is_asked = is_sure and (are_twins or first in ("question", "query") or bool(table.source.pairs))
        has_words = all(any(map(str.isalpha, "".join(table.values[keys[name]][:50]))) for name in (first, second))
        if {first, second} <= running or (is_asked and has_words and (running <= {first, second})):
            pairs.append((keys[first], keys[second]))
    return pairs[0] if len(pairs) == 1 else None


def _single_text(table: Table, free: list[int], label_names: Names, has_label: bool) -> int:
    if (named := table.find("text_column", column_names.TEXT)) is not None:
        return named
    running = [at for at in free if is_running_text(table.values[at])]
    if len(running) == 1 or (len(running) == 2 and table.source.pairs):
        return running[0]
    others = sorted(free, key=lambda index: sum(map(len, table.values[index])))
    # Of two columns, the shorter may be a label: one that every row has, and that comes again or is a number.
    if len(others) == 2 and not has_label and len(running) < 2:
        values = table.values[others[0]]
        is_label = repeats(values) or (label_names is column_names.SCORE and all(map(is_numeric, values)))
        if is_label and (table.labelled or all(values)):
            del others[0]
    if len(others) != 1:
        advice = "; for pairs, name the second with --text_pair_column" * (len(running) > 1)
        advice += "; if each line is one text, name the file .txt" * (not table.has_header and not table.labelled)
        raise table.unclear(f"it is not clear which column holds the text{advice}", "text_column")
    return others[0]


def _flag_value(table: Table, column: int) -> str:
    return table.titles[column] if table.titles[column].isidentifier() else str(column + 1)


def _is_cola(table: Table) -> bool:
    """GLUE's one file without a header: source, label, the author's mark (such as "*"), sentence."""
    if table.has_header or table.width != 4:
        return False
    return set(table.values[1]) <= {"0", "1"} and not any(map(str.isalnum, "".join(table.values[2])))
