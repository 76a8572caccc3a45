"""Opens a TFLite folder, checks that its files belong together, and answers with it. It needs no TensorFlow."""

import itertools
import mmap
import queue
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, SignatureRunner

from bert_tf import storage
from bert_tf.errors import InputError
from bert_tf.hardware import CPUS
from bert_tf.runtime.predictor import Predictor
from bert_tf.schema import formats, stored_task
from bert_tf.schema.formats import ANSWERS_FILE, MODEL_FILE
from bert_tf.schema.inputs import Arrays, Row, as_request, joined, strings, to_numpy
from bert_tf.schema.task import (
    ANSWERED_BY,
    CONFIDENCE,
    DEFAULT_SIGNATURE,
    IDS_SIGNATURE,
    STUDENT,
    TEACHER,
    TOKENIZE_SIGNATURE,
    RowAnswer,
    Tokens,
)
from bert_tf.settings import Settings
from bert_tf.tokenization.python_tokenizer import PythonTokenizer

INPUTS_SIGNATURE = "inputs"  # Of `ANSWERS_FILE`: from a request for `from_ids` to the grids of a numeric flatbuffer.

_HELD_ROWS = 256
# A short row alone spends its time on reading the weights. Past this many tokens, a group only adds padding.
_GROUP_TOKENS = 160

_FLOAT_TYPES = {schema.TensorType.FLOAT32: np.float32, schema.TensorType.FLOAT16: np.float16}
_TOKEN_LOOKUP = re.compile(rb"embeddings/token(_\d+)?/Gather")


class LiteModel(Predictor):
    """A TFLite export, from text to answer. It has the `predict` and `score` of the model that it was exported from.

    Args:
        folder: What `export(..., format="tflite")` wrote.
        threads: Of each interpreter.
        interpreters: This many callers run at once, each with its own copy of the weights.

    For example, `bert_tf.LiteModel("models/lite").predict(["Where is my parcel?"])["label"]`.
    """

    def __init__(self, folder: str | Path, threads: int = min(CPUS, 4), interpreters: int = 1) -> None:
        name, folder = folder, storage.local_folder(folder)
        if not is_lite_folder(folder):
            raise InputError(f"{name} is not the folder of a TFLite export")
        self.settings = formats.TFLITE.read(folder)
        formats.TFLITE.verify(folder)
        super().__init__(stored_task(self.settings), self._run)
        self._flatbuffer = Flatbuffer(folder, threads, interpreters)
        self._tokenizer = consistent_tokenizer(folder, folder / MODEL_FILE, self.settings)
        has_fallback = "passed_on" in self.settings
        self._fallback = LiteModel(folder / formats.FALLBACK_FOLDER, threads, interpreters) if has_fallback else None
        ids = np.ones((1, 1), np.int32)
        requests = {
            self.task.signature(each): as_request(each) for each in map(self.task.columns, self.task.samples([""]))
        }
        requests[TOKENIZE_SIGNATURE] = {"text": strings([""], "text")}
        requests[IDS_SIGNATURE] = dict.fromkeys(("token_ids", "segment_ids")[: 1 + self._flatbuffer.reads_pairs], ids)
        requests[IDS_SIGNATURE]["length"] = ids[0]
        # For each signature, one row that shows its inputs' names, types and axes.
        self.blank_requests = {
            signature: {
                name: np.full_like(values, b"" if values.dtype == object else 1) for name, values in request.items()
            }
            for signature, request in requests.items()
        }

    def _run(self, signature: str, request: Arrays) -> Arrays:
        blank = self.blank_requests[signature]
        for name, values in request.items():
            if values.ndim != blank[name].ndim or len(values) != len(next(iter(request.values()))):
                raise InputError(f'"{name}" must have {blank[name].ndim} axes, and as many rows as the other inputs')
        if not len(values):
            return {name: values[:0] for name, values in self._run(signature, blank).items()}
        rows = (dict(zip(request, values, strict=True)) for values in zip(*request.values(), strict=True))
        pending, answers = (self._answer_row(signature, row) for row in rows), list[Arrays]()
        while some := list(itertools.islice(pending, _HELD_ROWS)):
            answers += self._finish(some)
        if self._fallback and signature != TOKENIZE_SIGNATURE:
            return self._with_fallback(self._fallback, signature, request, answers)
        return joined(answers)

    def _with_fallback(self, teacher: "LiteModel", signature: str, request: Arrays, answers: list[Arrays]) -> Arrays:
        """The twin of the SavedModel's, in `export/cascade.py`. Each of the `answers` is a batch of one row."""
        scores = [] if signature == IDS_SIGNATURE else [each[self.task.confidence][0] for each in answers]
        unsure = np.flatnonzero(np.array(scores, np.float32) < np.float32(self.task.fallback_threshold or 0))
        for each in answers:
            each.pop(CONFIDENCE, None)
            each[ANSWERED_BY] = _as_batch(STUDENT)
        taught = (
            teacher.run(signature, {name: values[unsure] for name, values in request.items()}) if len(unsure) else {}
        )
        for place, row in enumerate(unsure):
            answers[row] = {name: values[place : place + 1] for name, values in taught.items()}
            answers[row][ANSWERED_BY] = _as_batch(TEACHER)
        return joined(answers)

    def _answer_row(self, signature: str, row: Row) -> RowAnswer:
        if signature == TOKENIZE_SIGNATURE:
            yield []
            return self._tokenizer.tokenize(**row)
        if signature == IDS_SIGNATURE:
            [outputs] = yield [self._checked_ids(**row)]
            return {name: values for name, values in outputs.items() if name not in self.task.runner_outputs}
        return (yield from self.task.answer_row(self._tokenizer, signature, row))

    def _checked_ids(self, token_ids: np.ndarray, length: int, segment_ids: np.ndarray | None = None) -> Tokens:
        segment_ids = np.zeros_like(token_ids) if segment_ids is None else segment_ids
        if not 1 <= length <= len(token_ids) == len(segment_ids):
            raise InputError("each row needs a length from 1 to its width, and a segment id for each token id")
        tokens, segments = token_ids[:length].tolist(), segment_ids[:length].tolist()
        known = {0, 1, self._tokenizer.template.last_segment}
        if min(tokens) < 0 or max(tokens) >= self._tokenizer.size or not set(segments) <= known:
            raise InputError(f"token ids must be from 0 to {self._tokenizer.size - 1}, and segment ids 0 or 1")
        return tokens, segments

    def _finish(self, pending: list[RowAnswer]) -> Iterator[Arrays]:
        asked = list(map(next, pending))
        outputs = iter(self._flatbuffer.run([tokens for each in asked for tokens in each]))
        for answer, each in zip(pending, asked, strict=True):
            try:
                answer.send([next(outputs) for _ in each])
            except StopIteration as done:
                yield {name: _as_batch(done.value[name]) for name in sorted(done.value)}


def is_lite_folder(folder: Path) -> bool:
    return (folder / MODEL_FILE).is_file() and (folder / formats.TFLITE.stamp).is_file()


def _as_batch(value: object) -> np.ndarray:
    return np.asarray(value, object if isinstance(value, str) else None)[None]


def _runners(file: Path, threads: int, *signatures: str) -> list[SignatureRunner]:
    try:
        # Given a path, LiteRT maps the file, and would mix in the weights of whatever is later copied over it.
        interpreter = Interpreter(model_content=file.read_bytes(), num_threads=threads)
        return list(map(interpreter.get_signature_runner, signatures))
    except ValueError as error:
        raise InputError(f"{file} is damaged: {error}") from error


class _NumericRunner:
    """Gives `from_ids` to a flatbuffer that takes one row and returns only numbers."""

    def __init__(self, folder: Path, threads: int) -> None:
        [self._model] = _runners(folder / MODEL_FILE, threads, DEFAULT_SIGNATURE)
        self._inputs, self._answers = _runners(folder / ANSWERS_FILE, 1, INPUTS_SIGNATURE, IDS_SIGNATURE)
        self.get_input_details = self._inputs.get_input_details

    def __call__(self, **ids: np.ndarray) -> Arrays:
        grids = self._inputs(**ids)
        rows = [dict(zip(grids, row, strict=True)) for row in zip(*grids.values(), strict=True)]
        outputs = [self._model(**{name: values[None] for name, values in row.items()}) for row in rows]
        return self._answers(**ids, **joined(outputs))


class Flatbuffer:
    """Runs rows of tokens in LiteRT."""

    def __init__(self, folder: Path, threads: int, interpreters: int) -> None:
        self._idle = queue.SimpleQueue[SignatureRunner | _NumericRunner]()
        runner: SignatureRunner | _NumericRunner
        for _ in range(interpreters):
            if (folder / ANSWERS_FILE).is_file():
                runner = _NumericRunner(folder, threads)
            else:
                [runner] = _runners(folder / MODEL_FILE, threads, IDS_SIGNATURE)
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


def consistent_tokenizer(folder: Path, flatbuffer: Path, settings: Settings) -> PythonTokenizer:
    """The folder's tokenizer, if it fits the flatbuffer and the settings, and the weights are finite."""
    for name in formats.vocabulary_files(storage.names_in(folder)):
        if not (folder / name).is_file():
            raise InputError(f"{folder} is incomplete: it lacks {name}")
    with flatbuffer.open("rb") as file:
        model = schema.Model.GetRootAs(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    _check_weights(model, flatbuffer)
    tokenizer = PythonTokenizer(folder, _token_rows(model))
    if settings.get("mask_id", tokenizer.mask_id) != tokenizer.mask_id:
        raise InputError(f"{folder}: the vocabulary does not have {tokenizer.mask_token} where the model expects it")
    return tokenizer


def _token_rows(model: schema.Model) -> int | None:
    """The rows of the token table. Only the result of its lookup keeps the layer's name in every precision."""
    graph = model.Subgraphs(0)
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        is_lookup = model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode() == schema.BuiltinOperator.GATHER
        if is_lookup and _TOKEN_LOOKUP.search(graph.Tensors(operator.Outputs(0)).Name()):
            return graph.Tensors(operator.Inputs(0)).Shape(0)
    return None


def _check_weights(model: schema.Model, file: Path) -> None:
    graph = model.Subgraphs(0)
    for tensor in map(graph.Tensors, range(graph.TensorsLength())):
        buffer = model.Buffers(tensor.Buffer())
        if tensor.Type() in _FLOAT_TYPES and buffer.DataLength():
            values = buffer.DataAsNumpy().view(_FLOAT_TYPES[tensor.Type()])
            # A lone number is a threshold or a filler, which may well be infinite.
            if len(values) > 1 and not np.isfinite(values).all():
                raise InputError(f"{file} is damaged: {tensor.Name().decode()} holds NaN or infinity")
