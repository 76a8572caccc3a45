"""Default fine-tuning on a number of rows, beside a grid of rates and epochs, and a frozen logistic regression."""

import itertools
import statistics
import sys

from absl import flags
from harness import print_table, rounds
from labelled import SETS, Rows, columns, draw, frozen_regression, new_model, train_and_test

_MODEL = flags.DEFINE_string("model", "google/bert_uncased_L-2_H-128_A-2", "The encoder.")
_SETS = flags.DEFINE_list("sets", ["banking77", "ag_news", "sst2", "wnut", "goemotions"], "The data sets.")
_ROWS = flags.DEFINE_list("rows", ["100", "1000", "10000"], "The sizes of the training set.")
_RATES = flags.DEFINE_list("rates", ["2e-4", "1e-3"], "Of the grid.")
_EPOCHS = flags.DEFINE_list("epochs", ["3", "10"], "Of the grid.")


def scores(name: str, draws: list[Rows], **settings: object) -> dict[str, float]:
    """Means over the draws."""
    found = []
    for seed, rows in enumerate(draws):
        model = new_model(name, _MODEL.value, seed)
        model.fit(*columns(rows), verbose=0, **settings)
        found.append(model.score(*columns(train_and_test(name)[1])))
    means = {key: statistics.mean(each[key] for each in found) for key in found[0]}
    print(name, len(draws[0]), settings, f"{means[SETS[name].metric]:.3f}", file=sys.stderr, flush=True)
    return means


def measure(name: str, count: str) -> list[object]:
    draws, (task, *_) = [draw(name, int(count), seed) for seed in range(rounds())], SETS[name]
    metric, default = SETS[name].metric, scores(name, draws)
    # A temperature changes no answer, so the grid saves its time and its rows. Thresholds do change them.
    calibration = {} if task == "multi_label" else {"calibrate": False}
    grid = {
        f"{rate}, {epochs} epochs": scores(name, draws, learning_rate=float(rate), epochs=int(epochs), **calibration)
        for rate, epochs in itertools.product(_RATES.value, _EPOCHS.value)
    }
    best = max(grid, key=lambda settings: grid[settings][metric], default=None)
    return [
        name,
        len(draws[0]),
        f"{default[metric]:.3f}",
        f"{grid[best][metric]:.3f} ({best})" if best else "",
        f"{statistics.mean(map(frozen_regression(name, _MODEL.value), draws)):.3f}" if task == "classify" else "",
        f"{default['calibration_error']:.3f}" if "calibration_error" in default else "",
    ]


def main() -> None:
    header = ["Data", "Rows", "Default", "Best of the grid", "Frozen regression", "Calibration error"]
    print_table(header, itertools.starmap(measure, itertools.product(_SETS.value, _ROWS.value)))
