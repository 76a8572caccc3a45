"""Predicts with a SavedModel export, in this process."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from bert_tf.checkpoints.graph_model import GraphModel, list_versions
from bert_tf.tasks.answering import Answerer, Arrays, to_numpy
from bert_tf.tasks.task import Task


def find_export(path: Path) -> Path | None:
    """Return `path` if it is a SavedModel, or its newest version if it is a base path."""
    if not path.is_dir() or (path / "config.json").is_file():
        return None
    candidates = [path, *reversed(list_versions(path).values())][:2]
    return next((folder for folder in candidates if (folder / "saved_model.pb").is_file()), None)


class ExportedModel(Answerer):
    """Has the `labels`, `predict` and `score` of the model that it was exported from."""

    def __init__(self, folder: Path, task: Task) -> None:
        self.task = task
        self._graph = GraphModel(folder)

    def run(self, signature: str, request: Mapping[str, np.ndarray]) -> Arrays:
        return to_numpy(self._graph.run(signature, request))
