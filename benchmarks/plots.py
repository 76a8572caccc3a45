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


def plot_students(points: dict[str, dict[tuple[str, str], tuple[float, float]]], path: Path) -> None:
    """For each data set, the speed and the accuracy of each model and runtime."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, (title, measured) in zip(figure.subplots(1, len(points), squeeze=False)[0], points.items(), strict=True):
        for model in dict.fromkeys(model for model, _ in measured):
            speeds, scores = zip(*(point for key, point in measured.items() if key[0] == model), strict=True)
            axes.plot(speeds, scores, "o", label=model)
        for (model, runtime), point in measured.items():
            if "peer" not in model:  # The peers lie too close together to name.
                axes.annotate(runtime, point, (0, 6), textcoords="offset points", fontsize=8, ha="center")
        axes.margins(0.12)
        axes.set(title=title, xlabel="Texts a second", xlim=(0, axes.get_xlim()[1]))
    figure.axes[0].set_ylabel("Accuracy")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)
