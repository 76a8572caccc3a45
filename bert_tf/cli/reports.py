"""Shows a report: a table of the classes, a picture of the confusions, a file of the mistakes."""

import contextlib
import csv
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bert_tf import storage
from bert_tf.cli.files import LabelledFile
from bert_tf.errors import InputError, printable
from bert_tf.tasks.reports import ClassScore, Confusion, Mistake

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
MAX_MISTAKES = 1000
_MAX_DRAWN_LABELS = 100
_MAX_CELL_CHARACTERS = 32_000  # What a spreadsheet holds.


@contextlib.contextmanager
def local_file(path: str) -> Iterator[Path]:
    """Yield a file to write, which then replaces `path`. That may be a URL."""
    folder, name = os.path.split(path)
    with storage.published(folder or ".", last=name) as local:
        yield local / name


def class_table(classes: dict[str, ClassScore]) -> str:
    names = list(map(printable, classes))
    width = max(map(len, names))
    lines = [f"{'':{width}}  precision  recall     f1  support"]
    for name, score in zip(names, classes.values(), strict=True):
        lines.append(f"{name:{width}}  {score.precision:9.3f}  {score.recall:6.3f}  {score.f1:5.3f}  {score.support:7}")
    return "\n".join(lines)


def check_picture(path: str) -> None:
    if Path(path).suffix.lower() not in PICTURE_SUFFIXES:
        raise InputError(f"--confusion_matrix must end in one of: {', '.join(PICTURE_SUFFIXES)}")


def draw_confusion(confusion: Confusion, path: str) -> None:
    """Shades are shares of the true label's rows. Of very many labels, the most confused are drawn."""
    from matplotlib.figure import Figure  # Late, as it takes a second to load.

    errors = confusion.counts.sum(0) + confusion.counts.sum(1) - 2 * confusion.counts.diagonal()
    drawn = np.sort(np.argsort(-errors, kind="stable")[:_MAX_DRAWN_LABELS])
    counts, labels = (
        confusion.counts[np.ix_(drawn, drawn)],
        [printable(confusion.labels[index][:40]) for index in drawn],
    )
    shares = counts / np.maximum(confusion.counts.sum(1)[drawn, None], 1)
    side = 2.5 + len(labels) * (0.6 if len(labels) <= 12 else 0.25)
    axes = Figure((side, side)).add_subplot(xlabel="predicted", ylabel="true")
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(labels)), labels, rotation=90, parse_math=False)
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    if len(labels) < len(confusion.labels):
        axes.set_title(f"The {len(labels)} most confused of {len(confusion.labels)} labels")
    for row, column in zip(*np.nonzero(counts), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        size = 10 if len(labels) <= 12 else 6
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=size)
    # A script that the font lacks is drawn as boxes, with a warning for each character. An SVG keeps it as text.
    with local_file(path) as staged, warnings.catch_warnings(action="ignore"):
        axes.figure.savefig(staged, bbox_inches="tight")  # type: ignore[union-attr]


def write_mistakes(mistakes: list[Mistake], file: LabelledFile, path: str) -> None:
    # With a BOM, Excel reads the file as UTF-8.
    with local_file(path) as staged, staged.open("w", encoding="utf-8-sig", errors="replace", newline="") as output:
        writer = csv.writer(output)
        writer.writerow(["line", "expected", "predicted", "severity", "text", "second_text"])
        for row, expected, predicted, severity in mistakes[:MAX_MISTAKES]:
            line, texts, *_ = file.examples[row]
            texts = [" ".join(texts)] if isinstance(texts, list) else [texts] if isinstance(texts, str) else texts
            writer.writerow([line, *map(_cell, (expected, predicted, round(severity, 4), *texts, "")[:5])])


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    value = " | ".join(value) if isinstance(value, list) else value
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + value[:_MAX_CELL_CHARACTERS]
