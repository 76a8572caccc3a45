"""The pictures that commands draw. Matplotlib is imported late, as it takes a second to load."""

import warnings
from pathlib import Path

import numpy as np

from bert_tf import storage
from bert_tf.checkpoints.provenance import Curves
from bert_tf.errors import InputError, printable
from bert_tf.schema.metrics import Confusion
from bert_tf.settings import Settings

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_DRAWN_LABELS, _MAX_CURVES = 100, 4


def check_picture(path: str) -> None:
    if Path(path).suffix.lower() not in PICTURE_SUFFIXES:
        raise InputError(f"--confusion_matrix must end in one of: {', '.join(PICTURE_SUFFIXES)}")


def draw_confusion(confusion: Confusion, path: str) -> None:
    """Shades are shares of the true label's rows. Of very many labels, the most confused are drawn."""
    from matplotlib.figure import Figure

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
    with storage.local_file(path) as staged, warnings.catch_warnings(action="ignore"):
        axes.figure.savefig(staged, bbox_inches="tight")  # type: ignore[union-attr]


def draw_curves(curves: Curves, path: str) -> None:
    """The training loss, and beside it the first few scores on held-out data."""
    from matplotlib.figure import Figure

    names = list(curves)[:_MAX_CURVES]
    figure = Figure((4 * len(names), 3), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        axes.plot(*np.reshape(curves[name], (-1, 2)).T, marker="o" if len(curves[name]) < 30 else "", markersize=3)
        title = "training loss" if name == "loss" else name.replace("val_", "held-out ", 1)
        axes.set(title=title, xlabel="step", yscale="log" if name.endswith("perplexity") else "linear")
        axes.grid(alpha=0.3)
    with storage.local_file(path) as staged:
        figure.savefig(staged)


def draw_search(students: list[Settings], teacher: Settings, metric: str, least: float, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="examples a second, in float32", ylabel=metric)
    axes.axhline(least, color="grey", linestyle="--", label="the least allowed")
    names = ["teacher", *(f"blocks={each['blocks']}, units={each['units']}" for each in students)]
    for name, figures in zip(names, (teacher, *students), strict=True):
        axes.plot(figures["examples_per_second"], figures[metric], "s" if figures is teacher else "o", label=name)
    axes.legend()
    with storage.local_file(path) as staged:
        figure.savefig(staged, dpi=120)
