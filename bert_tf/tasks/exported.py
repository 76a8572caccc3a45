"""Predicts with an export, wherever its signatures run."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

import numpy as np

from bert_tf import formats, storage
from bert_tf.checkpoints.graph_model import GraphModel
from bert_tf.data.answers import Arrays, to_numpy
from bert_tf.lite.model import MODEL_FILE
from bert_tf.tasks.answering import Answerer
from bert_tf.tasks.task import Task

_FILES = ("saved_model.pb", MODEL_FILE)


def find_export(path: str | Path) -> Path | None:
    """The export at `path`, or its newest version if it is a base path. One at a URL is copied here."""
    if storage.exists(storage.join(path, "config.json")):
        return None
    for folder in [str(path), *reversed(formats.versions(path).values())][:2]:
        if any(storage.exists(storage.join(folder, name)) for name in _FILES):
            return storage.local_folder(folder)
    return None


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
