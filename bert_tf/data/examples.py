"""A user's table of texts and labels."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from absl import logging

from bert_tf.data.columns import ColumnChoice, Columns, find_columns
from bert_tf.data.delimited import SAMPLE_ROWS, SEPARATORS, DelimitedFile
from bert_tf.data.labels import is_missing
from bert_tf.errors import InputError, listing


class Example(NamedTuple):
    line: int
    texts: tuple[str, ...]  # One text, or a pair.
    label: str  # Empty unless labels were asked for.


def read_examples(
    path: str | Path, labelled: bool = True, choice: ColumnChoice | None = None, encoding: str | None = None
) -> Iterator[Example]:
    """Stream every row of a CSV or TSV file, in order. What is skipped or mended on the way is logged."""
    # In a .txt file of texts alone, commas and semicolons are prose.
    is_prose = not labelled and Path(path).suffix.lower() == ".txt"
    file = DelimitedFile(Path(path).expanduser(), encoding, "\t" if is_prose else SEPARATORS)
    sample = list(itertools.islice(file, SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{path} is empty")
    columns = find_columns(sample, choice or ColumnChoice(), labelled, source=path)
    if sample[0].line < columns.first_line:
        logging.warning("%s: the table starts at line %d; what is above it is skipped.", path, columns.first_line)
    if columns.header:
        logging.info("%s: line %d is read as the header.", path, columns.header.line)
    return _examples(file, columns)


def _examples(file: DelimitedFile, columns: Columns) -> Iterator[Example]:
    path, header = file.path, columns.header
    rejoined: list[int] = []
    blank: list[int] = []
    count = 0
    for line, cells in file:
        if line < columns.first_line:
            continue
        if header and (line == header.line or (columns.width > 1 and cells == header.cells)):
            if line != header.line:
                logging.warning("%s line %d repeats the header and is skipped.", path, line)
            continue
        if len(cells) > columns.width:
            if columns.texts != (columns.width - 1,):
                raise InputError(
                    f"{path} line {line}: {len(cells)} cells, where the table has {columns.width} columns;"
                    f" put quotes around text that contains {file.separator!r}"
                )
            cells[columns.width - 1 :] = [file.separator.join(cells[columns.width - 1 :])]
            rejoined.append(line)
        cells += [""] * (columns.width - len(cells))
        label = "" if columns.label is None else cells[columns.label].strip()
        if columns.label is not None and is_missing(label):
            raise InputError(f"{path} line {line}: the label is missing" + (f' ("{label}")' if label else ""))
        texts = tuple(cells[index].strip() for index in columns.texts)
        if not all(texts):
            blank.append(line)
        count += 1
        yield Example(line, texts, label)

    if count == 0:
        raise InputError(f"{path} has a header but no rows")
    if len(blank) == count:
        raise InputError(f"{path}: the text is empty in every row; check --text_column")
    if blank:
        logging.warning("%s: %d rows have an empty text, and are kept: line %s.", path, len(blank), listing(blank, 5))
    if rejoined:
        logging.warning(
            "%s: in %d rows, from line %d, the text ran past the last column and was joined up again.",
            path,
            len(rejoined),
            rejoined[0],
        )
