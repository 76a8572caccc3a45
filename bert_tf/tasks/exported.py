"""Predicts with a SavedModel export, in this process."""

from pathlib import Path
from typing import Any

import numpy as np

from bert_tf.checkpoints.graph_model import DEFAULT_SIGNATURE, EXTRA_ASSETS, GraphModel, list_versions
from bert_tf.checkpoints.versions import read_stamp
from bert_tf.data.texts import PREDICT_BATCH_SIZE, check_pairs, text_columns
from bert_tf.errors import InputError
from bert_tf.tasks.answers import to_numpy


def find_export(path: Path) -> Path | None:
    """Return `path` if it is a SavedModel, or its newest version if it is a base path."""
    if not path.is_dir() or (path / "config.json").is_file():
        return None
    candidates = [path, *reversed(list_versions(path).values())][:2]
    return next((folder for folder in candidates if (folder / "saved_model.pb").is_file()), None)


class ExportedModel:
    """Has the `labels` and the `predict` of the model that it was exported from."""

    def __init__(self, folder: Path) -> None:
        self.settings = read_stamp(folder / EXTRA_ASSETS)
        if not self.settings:
            raise InputError(f"{folder} is a SavedModel, but not one that bert-tf exported")
        self.labels: list[str] = self.settings["labels"]
        self._graph = GraphModel(folder)

    def predict(self, x: Any, batch_size: int | None = None, verbose: Any = 0) -> dict[str, np.ndarray]:
        """Takes texts in memory. `verbose` is accepted for likeness to Keras; there is no progress bar."""
        columns = {name: column.numpy() for name, column in text_columns(x).items()}
        check_pairs(self.settings["pairs"], columns)
        size = batch_size or PREDICT_BATCH_SIZE
        parts = [
            self._graph.run(DEFAULT_SIGNATURE, {name: column[start : start + size] for name, column in columns.items()})
            for start in range(0, max(len(columns["text"]), 1), size)
        ]
        return to_numpy({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
