"""The worst requests within the server's limits and just past them, for each task.

It prints the server's peak memory during each, and the slowest of the status calls that were made meanwhile.
"""

import dataclasses
import http.client
import itertools
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import numpy as np
import orjson
from absl import flags
from bert_tf.serving.limits import MAX_REQUEST_BYTES, MAX_ROWS, MAX_TEXT_BYTES, REQUEST_VALUES
from servers import PATH, Server
from tensorflow_serving.apis import predict_pb2

from bert_tf.schema.limits import CHOICES, MAX_READ_BYTES, REPLY_VALUES, TOKENS

MODEL, SIZE, MAX_LENGTH = "google/bert_uncased_L-2_H-128_A-2", 128, 512
MOST_MEGABYTES, MOST_STATUS_SECONDS, KILLED_AT_MEGABYTES = 2500, 1, 6000
LABELS = [f"label {number}" for number in range(1000)]
SETTINGS = {
    "classify": {"labels": LABELS, "pairs": True},
    "multi_label": {"labels": LABELS, "threshold": 0.01},
    "regress": {},
    "tag": {"labels": ["B-X", "B-Y"]},  # Every word is an entity.
    "qa": {},
    "choice": {},
    "embed": {},
    "features": {},
    "fill_mask": {},
}

_TASKS = flags.DEFINE_list("tasks", list(SETTINGS), "Which tasks to serve.")
_FORMATS = flags.DEFINE_list("formats", ["saved_model", "tflite"], "Which exports to serve.")
_PROTOCOLS = flags.DEFINE_list("protocols", ["rest", "grpc"], "How to send each request.")
_ONLY = flags.DEFINE_string("only", "", "Send only the requests whose description has these words.")
_EXPORTS = flags.DEFINE_string("exports", None, "Keep the exports in this folder, as FORMAT/TASK/1, and reuse them.")
_SERVER_FLAGS = flags.DEFINE_list("server_flags", [], "Further flags of the server, such as --enable_batching=false.")
_SECONDS = flags.DEFINE_float("seconds", 600, "Give a request up after this long.")


class Case(NamedTuple):
    description: str
    is_within: bool
    inputs: Callable[[], dict[str, Any]]
    signature: str = "serving_default"


def dots(tokens: int, size: int = 0) -> str:
    """A token for each byte, and then Hangul without spaces, which triples as it is normalized but is one word."""
    return "." * tokens + "각" * (max(size - tokens, 0) // 3)


def listed(name: str, length: str, rows: list[list[Any]]) -> dict[str, Any]:
    width, filler = max(map(len, rows)), type(rows[0][0])()
    return {name: [row + [filler] * (width - len(row)) for row in rows], length: list(map(len, rows))}


def whole_text_cases(name: str, signature: str = "serving_default", **others: Any) -> Iterator[Case]:
    for is_within, tokens in ((True, TOKENS.most - 1000), (False, TOKENS.most + 1000)):
        text = dots(tokens, MAX_TEXT_BYTES)
        yield Case(f"8 MiB of {tokens} tokens", is_within, lambda text=text: {name: [text], **others}, signature)


def cases(task: str) -> Iterator[Case]:
    """Those of `tokenize` and `settings`, which every task has, go with the classifier."""
    count, words = MAX_REQUEST_BYTES // MAX_READ_BYTES - 1, REQUEST_VALUES.most - 100
    if task in ("classify", "multi_label", "regress", "embed", "fill_mask"):
        names = ["text", "text_pair"][: 1 + (task == "classify")]
        long, many = [dots(MAX_READ_BYTES)] * (count // len(names)), [dots(row % 64) for row in range(MAX_ROWS)]
        yield Case("32 MiB of long texts", True, lambda: dict.fromkeys(names, long))
        most = many[: MAX_ROWS // 2] if task == "multi_label" else many  # A row of its reply names all 1,000 labels.
        yield Case(f"{len(most):,} rows", True, lambda: dict.fromkeys(names, most))
    if task == "classify":
        yield from whole_text_cases("text", "tokenize")
        width = REPLY_VALUES.most // (3 * MAX_ROWS) - 3
        yield Case("the largest reply", True, lambda: {"text": [dots(width), *["a"] * (MAX_ROWS - 1)]}, "tokenize")
        yield Case("8 MiB and 31 short texts", False, lambda: {"text": ["ab  " * 2**21, *["a"] * 31]}, "tokenize")
        yield Case("10,000 rows", True, lambda: {"text": [""] * MAX_ROWS}, "settings")
        yield Case("the most lists", False, lambda: {"text": [[]] * (words // 2)}, "tokenize")
        yield Case("32 MiB of strings", False, lambda: {"text": [[""] * (MAX_REQUEST_BYTES // 4)]}, "tokenize")
    if task == "regress":
        rows = [[1000] * (words // MAX_ROWS - 3)] * MAX_ROWS
        yield Case("the most ids", True, lambda: listed("token_ids", "length", rows), "from_ids")
    if task == "fill_mask":
        yield Case("64 rows of masks", True, lambda: {"text": ["[MASK]" * MAX_LENGTH] * 64})
        masks = [[103] * MAX_LENGTH] * 64
        yield Case("64 rows of masks", True, lambda: listed("token_ids", "length", masks), "from_ids")
        yield Case("the largest reply", True, lambda: {"text": ["[MASK]" * 220, *["a"] * (MAX_ROWS - 1)]})
        yield Case("too large a reply", False, lambda: {"text": ["[MASK]" * 230, *["a"] * (MAX_ROWS - 1)]})
    if task == "tag":
        yield from whole_text_cases("text")
        yield Case("the largest reply", True, lambda: {"text": [dots(660), *["a"] * (MAX_ROWS - 1)]})
        yield Case("too large a reply", False, lambda: {"text": [dots(680), *["a"] * (MAX_ROWS - 1)]})
        most = [["ab"] * (TOKENS.most - 100)]
        yield Case("the most words", True, lambda: listed("words", "length", most), "tag_words")
    if task == "qa":
        yield from whole_text_cases("context", question=[dots(MAX_READ_BYTES)])
    if task == "choice":

        def choices(rows: int, count: int) -> dict[str, Any]:
            return {"context": ["word " * 10_000] * rows, **listed("choices", "choice_count", [["a"] * count] * rows)}

        rows = TOKENS.most // (MAX_LENGTH * CHOICES.most)
        yield Case("the most pairs", True, lambda: choices(rows, CHOICES.most))
        yield Case("too many pairs", False, lambda: choices(rows + 1, CHOICES.most))
        yield Case("50 kB and 3,000 choices", False, lambda: choices(1, 3000))
    if task == "features":
        tokens = REPLY_VALUES.most // (SIZE + 4)
        longest = tokens * 9 // 10  # The reply also spells the words out.
        yield Case("the longest text", True, lambda: {"text": [dots(longest, MAX_TEXT_BYTES)]})
        yield Case("the largest reply", True, lambda: {"text": [dots(tokens // 1000)] * 1000})
        yield Case("8 MiB", False, lambda: {"text": ["a " * (MAX_TEXT_BYTES // 2)]})
        yield Case("3,000 words and 3,999 of one", False, lambda: {"text": ["a " * 3000, *["a"] * 3999]})
        ids = [[1000] * MAX_LENGTH] * (tokens // MAX_LENGTH)
        yield Case("the largest reply", True, lambda: listed("token_ids", "length", ids), "from_ids")


@dataclasses.dataclass
class Sender:
    """Runs in a process of its own, so that its work does not delay the status calls. Returns the status code."""

    port: int
    rest_port: int
    seconds: float

    def rest(self, task: str, number: int) -> str:
        case = list(cases(task))[number]
        connection = http.client.HTTPConnection("127.0.0.1", self.rest_port, timeout=self.seconds)
        body = orjson.dumps({"signature_name": case.signature, "inputs": case.inputs()})
        try:
            connection.request("POST", f"{PATH}:predict", body)
            response = connection.getresponse()
            while response.read(2**20):
                pass
        except TimeoutError:
            return "given up"
        except (OSError, http.client.HTTPException):
            return "cut off"
        return str(response.status)

    def grpc(self, task: str, number: int) -> str:
        case = list(cases(task))[number]
        request = predict_pb2.PredictRequest(model_spec={"name": "default", "signature_name": case.signature})
        for name, given in case.inputs().items():
            values, tensor = np.array(given, object), request.inputs[name]
            tensor.tensor_shape.MergeFrom(type(tensor.tensor_shape)(dim=[{"size": size} for size in values.shape]))
            is_text = not values.size or isinstance(values.flat[0], str)
            tensor.dtype = "DT_STRING" if is_text else "DT_INT32"
            field = tensor.string_val if is_text else tensor.int_val
            field.extend(map(str.encode, values.flat) if is_text else values.flat)
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(f"127.0.0.1:{self.port}", options) as channel:
            predict = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
            try:
                predict(request.SerializeToString(), timeout=self.seconds)
            except grpc.RpcError as error:
                known = {grpc.StatusCode.INVALID_ARGUMENT: "400", grpc.StatusCode.DEADLINE_EXCEEDED: "given up"}
                return known.get(error.code(), error.code().name)
        return "200"


def watch(server: Server, is_done: Callable[[], bool]) -> tuple[int, float]:
    """The peak memory and the slowest status call, until the request is done."""
    connection, slowest = http.client.HTTPConnection("127.0.0.1", server.rest_port, timeout=60), 0.0
    server.forget_peak()
    while not is_done():
        start = time.perf_counter()
        connection.request("GET", PATH)
        connection.getresponse().read()
        slowest = max(slowest, time.perf_counter() - start)
        time.sleep(0.05)
    return server.megabytes("VmHWM"), slowest


def exported(folder: Path, form: str, task: str) -> Path:
    from bert_tf.schema import TASKS

    if not (base_path := folder / form / task).exists():
        model = TASKS[task].model_type().from_pretrained(MODEL, max_length=MAX_LENGTH, **SETTINGS[task])
        model.export(base_path / "1" if form == "tflite" else base_path, format=form)
    return base_path


def measure(base_path: Path, task: str, pool: ProcessPoolExecutor) -> Iterator[bool]:
    """Whether each request got the status that it should, within the targets."""
    chosen = [(number, case) for number, case in enumerate(cases(task)) if _ONLY.value in case.description]
    server_flags = ["--rest_api_timeout_in_ms=0", *_SERVER_FLAGS.value]
    with Server(base_path, *server_flags, killed_at_megabytes=KILLED_AT_MEGABYTES) as server:
        print(f"\n{base_path.parent.name}, {task}: {server.megabytes()} MB at rest", flush=True)
        sender = Sender(server.port, server.rest_port, _SECONDS.value)
        for (number, case), protocol in itertools.product(chosen, _PROTOCOLS.value):
            start, sending = time.perf_counter(), pool.submit(getattr(sender, protocol), task, number)
            megabytes, slowest = watch(server, sending.done)
            is_right = (status := sending.result()) in (("200", "given up") if case.is_within else ("400",))
            yield (is_good := is_right and megabytes <= MOST_MEGABYTES and slowest <= MOST_STATUS_SECONDS)
            print(
                f"  {case.signature:16}{case.description:32}{protocol:5}{status:>9}"
                f" in {time.perf_counter() - start:5.1f} s, {megabytes:5} MB,"
                f" status in {slowest:.2f} s{'' if is_good else '  FAULT'}",
                flush=True,
            )


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as temporary,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        pool.submit(dots, 0).result()
        folder, outcomes = Path(_EXPORTS.value or temporary), []
        for form, task in itertools.product(_FORMATS.value, _TASKS.value):
            if any(_ONLY.value in case.description for case in cases(task)):
                outcomes += measure(exported(folder, form, task), task, pool)
    sys.exit(not all(outcomes))
