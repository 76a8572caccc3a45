"""Opens a TFLite export, and answers requests with it."""

import inspect
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bert_tf import formats, storage
from bert_tf.data.answers import Arrays, joined
from bert_tf.data.texts import (
    COLUMNS,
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
from bert_tf.lite.answers import Asking, RowAnswers
from bert_tf.lite.consistency import consistent_tokenizer
from bert_tf.lite.flatbuffer import Flatbuffer

MODEL_FILE = "model.tflite"
PAIRS_SIGNATURE = "pairs"  # Of a model that takes either; its `serving_default` takes single texts.
_HELD_ROWS = 256
_WORD_SIGNATURES = {"tag": "tag_words", "features": "word_features"}
# One row of each input that is not a text.
_BLANKS = {
    **dict.fromkeys(("words", "choices"), np.array([[b""]], object)),
    **dict.fromkeys(("token_ids", "segment_ids"), np.zeros((1, 1), np.int32)),
    **dict.fromkeys(("length", "choice_count"), np.ones(1, np.int32)),
}


class LiteModel:
    """`predict` takes and returns what it does on the model that the folder was exported from."""

    def __init__(self, folder: str | Path, threads: int = min(CPUS, 4), interpreters: int = 1) -> None:
        """With several `interpreters`, that many callers run at once, each with its own copy of the weights."""
        given, folder = folder, storage.local_folder(folder)
        if not is_lite_folder(folder):
            raise InputError(f"{given} is not the folder of a TFLite export")
        self.settings = formats.TFLITE.read(folder)
        formats.TFLITE.verify(folder)
        self._flatbuffer = Flatbuffer(folder / MODEL_FILE, threads, interpreters)
        tokenizer = consistent_tokenizer(folder, folder / MODEL_FILE, self.settings)
        # The flatbuffer puts an embedder's prompt in front, which leaves less room for the text.
        room = self.settings["max_length"] - len(tokenizer.pieces(self.settings.get("prompt", "").encode()))
        self._signatures = RowAnswers(tokenizer, self.settings | {"max_length": room}).signatures()
        unused = {"text_pair": not self.settings.get("pairs"), "segment_ids": not self._flatbuffer.reads_pairs}
        self.blank_requests = {
            signature: {
                name: _BLANKS.get(name, np.array([b""], object))
                for name in inspect.signature(function).parameters
                if not unused.get(name)
            }
            for signature, function in self._signatures.items()
        }
        if self.settings.get("pairs", False) is None:
            self._signatures[PAIRS_SIGNATURE] = self._signatures["serving_default"]
            self.blank_requests[PAIRS_SIGNATURE] = dict.fromkeys(COLUMNS, np.array([b""], object))

    def predict(self, x: Any) -> Arrays:
        columns = self._columns(x)
        signature = _WORD_SIGNATURES[self.settings["task"]] if "words" in columns else "serving_default"
        if "text_pair" in columns and PAIRS_SIGNATURE in self._signatures:
            signature = PAIRS_SIGNATURE
        return self.run(signature, as_request(columns))

    def run(self, signature: str, request: Mapping[str, np.ndarray]) -> Arrays:
        """Call a signature that the SavedModel has."""
        blank = self.blank_requests[signature]
        for name, values in request.items():
            if values.ndim != blank[name].ndim or len(values) != len(next(iter(request.values()))):
                raise InputError(f'"{name}" must have {blank[name].ndim} axes, and as many rows as the other inputs')
        if not len(values):
            return {name: values[:0] for name, values in self.run(signature, blank).items()}
        rows = (dict(zip(request, values, strict=True)) for values in zip(*request.values(), strict=True))
        askers, answers = (self._signatures[signature](**row) for row in rows), list[Arrays]()
        while some := list(itertools.islice(askers, _HELD_ROWS)):
            answers += self._answers(some)
        return joined(answers)

    def _answers(self, askers: list[Asking]) -> Iterator[Arrays]:
        asked = list(map(next, askers))
        outputs = iter(self._flatbuffer.run([tokens for each in asked for tokens in each]))
        for asker, each in zip(askers, asked, strict=True):
            try:
                asker.send([next(outputs) for _ in each])
            except StopIteration as done:
                yield {name: _as_batch(done.value[name]) for name in sorted(done.value)}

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


def is_lite_folder(folder: Path) -> bool:
    return (folder / MODEL_FILE).is_file() and (folder / formats.TFLITE.stamp).is_file()


def _as_batch(value: Any) -> np.ndarray:
    return np.asarray(value, object if isinstance(value, str) else None)[None]
