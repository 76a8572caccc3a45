"""Predicts with an export, wherever its signatures run."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

import numpy as np

from bert_tf.checkpoints.graph_model import GraphModel, list_versions
from bert_tf.data.answers import Arrays, to_numpy
from bert_tf.lite.model import MODEL_FILE
from bert_tf.tasks.answering import Answerer
from bert_tf.tasks.task import Task

_FILES = ("saved_model.pb", MODEL_FILE)


def find_export(path: Path) -> Path | None:
    """Return `path` if it is an export, or its newest version if it is a base path."""
    if not path.is_dir() or (path / "config.json").is_file():
        return None
    candidates = [path, *reversed(list_versions(path).values())][:2]
    return next((folder for folder in candidates if any((folder / name).is_file() for name in _FILES)), None)


class ExportedModel(Answerer):
    """Has the `labels`, `predict` and `score` of the model that it was exported from."""

    def __init__(self, task: Task, call: Callable[[str, Mapping[str, np.ndarray]], Arrays]) -> None:
        self.task, self._call = task, call

    @classmethod
    def in_process(cls, task: Task, folder: Path) -> Self:
        graph = GraphModel(folder)
        return cls(task, lambda signature, request: to_numpy(graph.run(signature, request)))

    def run(self, signature: str, request: Mapping[str, np.ndarray]) -> Arrays:
        return self._call(signature, request)
