"""The pictures of the manual."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure


def plot_ratios(ratios: dict[tuple[str, str], list[float]], path: Path) -> None:
    """The keys are the work and the precision, and the values have a ratio for each data set."""
    works, precisions = (list(dict.fromkeys(names)) for names in zip(*ratios, strict=True))
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(precisions)
    for number, precision in enumerate(precisions):
        places = [index + (number + 0.5) * width - 0.4 for index in range(len(works))]
        values = [ratios[work, precision] for work in works]
        axes.bar(places, list(map(statistics.geometric_mean, values)), width, label=precision)
        axes.plot(places, values, "k.", markersize=3)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(works)), works)
    axes.set_ylabel("Our speed over the fastest peer's")
    axes.legend()
    figure.savefig(path, dpi=110)
