"""Runs rows of tokens through a flatbuffer in LiteRT."""

import queue
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from bert_tf.data.answers import Arrays, to_numpy
from bert_tf.errors import InputError
from bert_tf.lite.tokens import Tokens

SIGNATURE = "from_ids"
# A short row alone spends its time on reading the weights. Past this many tokens, a group only adds padding.
_GROUP_TOKENS = 160


class Flatbuffer:
    def __init__(self, file: Path, threads: int, interpreters: int) -> None:
        # Given a path, LiteRT maps the file, and would mix in the weights of whatever is later copied over it.
        self._idle, content = queue.SimpleQueue[Any](), file.read_bytes()
        for _ in range(interpreters):
            try:
                runner = Interpreter(model_content=content, num_threads=threads).get_signature_runner(SIGNATURE)
            except ValueError as error:
                raise InputError(f"{file} is damaged: {error}") from error
            self._idle.put(runner)
        self.reads_pairs = "segment_ids" in runner.get_input_details()

    def run(self, rows: list[Tokens]) -> list[Arrays]:
        """Each row's outputs, padded as wide as those of the rows of similar length that it ran with."""
        order, found = sorted(range(len(rows)), key=lambda number: len(rows[number][0])), dict[int, Arrays]()
        while order:
            count = max(_GROUP_TOKENS // len(rows[order[-1]][0]), 1)
            group = order[-count:]
            del order[-count:]
            outputs = self._run_group([rows[number] for number in group])
            for place, number in enumerate(group):
                found[number] = {name: values[place, ...] for name, values in outputs.items()}
        return [found[number] for number in range(len(rows))]

    def _run_group(self, rows: list[Tokens]) -> Arrays:
        lengths = np.array([len(token_ids) for token_ids, _ in rows], np.int32)
        grids = np.zeros((2, len(rows), lengths.max()), np.int32)
        for place, row in enumerate(rows):
            grids[:, place, : lengths[place]] = row
        inputs = {"token_ids": grids[0], "length": lengths} | ({"segment_ids": grids[1]} if self.reads_pairs else {})
        runner = self._idle.get()
        try:
            outputs = runner(**inputs)
        finally:
            self._idle.put(runner)
        return to_numpy({name: v.astype(object) if v.dtype.kind == "S" else v for name, v in outputs.items()})
