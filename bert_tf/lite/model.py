"""Opens a TFLite export in LiteRT."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from bert_tf.checkpoints.versions import read_stamp
from bert_tf.data.answers import Arrays, joined, to_numpy
from bert_tf.data.texts import (
    Columns,
    as_request,
    check_pairs,
    choice_columns,
    question_columns,
    text_columns,
    word_columns,
)
from bert_tf.errors import InputError
from bert_tf.hardware import CPUS
from bert_tf.lite.answers import RowAnswers
from bert_tf.lite.tokens import LiteTokenizer

MODEL_FILE = "model.tflite"
SIGNATURE = "from_ids"
_WORD_SIGNATURES = {"tag": "tag_words", "features": "word_features"}


class LiteModel:
    """`predict` takes and returns what it does on the model that the folder was exported from."""

    def __init__(self, folder: str | Path, threads: int = min(CPUS, 4)) -> None:
        folder = Path(folder).expanduser()
        self.settings = read_stamp(folder)
        if not (self.settings and (folder / MODEL_FILE).is_file()):
            raise InputError(f"{folder} is not the folder of a TFLite export")
        try:
            self._runner = Interpreter(str(folder / MODEL_FILE), num_threads=threads).get_signature_runner(SIGNATURE)
        except ValueError as error:
            raise InputError(f"{folder / MODEL_FILE} is damaged: {error}") from error
        self._inputs, self._lock = list(self._runner.get_input_details()), threading.Lock()
        self._signatures = RowAnswers(self._graph, LiteTokenizer(folder), self.settings).signatures()

    def predict(self, x: Any) -> Arrays:
        columns = self._columns(x)
        signature = _WORD_SIGNATURES[self.settings["task"]] if "words" in columns else "serving_default"
        return self.run(signature, as_request(columns))

    def run(self, signature: str, request: Mapping[str, np.ndarray]) -> Arrays:
        """Call a signature that the SavedModel has. Rows go one at a time, so that none is padded."""
        if not len(next(iter(request.values()))):
            blank = {
                name: np.full((1,) * v.ndim, b"" if v.dtype == object else 1, v.dtype) for name, v in request.items()
            }
            return {name: values[:0] for name, values in self.run(signature, blank).items()}
        rows = (dict(zip(request, values, strict=True)) for values in zip(*request.values(), strict=True))
        answers = (self._signatures[signature](**row) for row in rows)
        return joined([{name: _as_batch(answer[name]) for name in sorted(answer)} for answer in answers])

    def _graph(self, token_ids: list[int], segment_ids: list[int]) -> Arrays:
        given = {"token_ids": [token_ids], "segment_ids": [segment_ids], "length": [len(token_ids)]}
        with self._lock:
            outputs = self._runner(**{name: np.array(given[name], np.int32) for name in self._inputs})
        outputs = {
            name: values.astype(object) if values.dtype.kind == "S" else values for name, values in outputs.items()
        }
        return {name: values[0, ...] for name, values in to_numpy(outputs).items()}

    def _columns(self, x: Any) -> Columns:
        task = self.settings["task"]
        if task in _WORD_SIGNATURES or task == "choice":
            return choice_columns(x) if task == "choice" else word_columns(x)
        if task == "qa":
            return question_columns(x)
        columns = text_columns(x)
        if len(columns["text"]):
            check_pairs(self.settings.get("pairs", False), columns)
        return columns


def _as_batch(value: Any) -> np.ndarray:
    return np.asarray(value, object if isinstance(value, str) else None)[None]
