"""The bounds on a request's reply and work. The served models are the small exports of release 0.5.0."""

import asyncio
import functools
import json
import math
import tarfile
import threading
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from bert_tf.export.signatures import signatures
from bert_tf.serving import RequestError, core, limits, tensors
from bert_tf.serving.calls import Call
from bert_tf.serving.limits import MAX_HELD_BYTES, Budget
from bert_tf.serving.servable import Servable
from bert_tf.serving.settings import ServerSettings
from hypothesis import given, settings
from hypothesis import strategies as st

import bert_tf
from bert_tf.hardware import usable_cpus
from bert_tf.runtime.saved_model import GraphModel
from bert_tf.schema.choice import Choosing
from bert_tf.schema.inputs import as_request, strings, word_columns
from bert_tf.tokenization.python_tokenizer import PythonTokenizer
from tests.resources import ROOT, assert_same
from tests.stored.write import MODELS

KINDS = ["saved_models", "tflite"]
DEFAULT = "serving_default"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    with tarfile.open(next((ROOT / "tests" / "stored").glob("*0.5.0*.tar.xz"))) as archive:
        archive.extractall(root := tmp_path_factory.mktemp("stored"), filter="data")
    return root


@pytest.fixture(scope="module")
def servable(stored):
    @functools.cache
    def load(kind, name, batching=None):
        folder = stored / kind / name / ("1" if kind == "saved_models" else "")
        return Servable("m", 1, folder, ServerSettings(enable_batching=batching))

    return load


async def asked(server, servable, signature, inputs, held_bytes=0):
    with server.request("REST", "predict", "m") as ticket:
        server.hold(ticket, held_bytes)
        return await server.answer(ticket, servable, Call(signature, inputs, lambda outputs: outputs))


def new_core():
    return core.Core(mock.Mock(names=["m"]), ServerSettings())


def answer(*request):
    return asyncio.run(asked(new_core(), *request))


def texts(*rows, name="text"):
    return {name: strings(rows, name)}


def choices(context, count, rows=1):
    return as_request(Choosing().columns([(context, ["a"] * count)] * rows))


def ids(rows, width):
    return {"token_ids": np.ones((rows, width), np.int32), "length": np.full(rows, width, np.int32)}


REFUSED = [
    ("features", DEFAULT, lambda: texts("a " * 3000, *["a"] * 3999), "values in the reply"),
    ("features", "word_features", lambda: as_request(word_columns([["a"] * 2500, *[["a"]] * 999])), "in the reply"),
    ("classify", "tokenize", lambda: texts("a   " * 2**21, *["a"] * 31), "values in the reply"),
    ("choice", DEFAULT, lambda: choices("a " * 25_000, 3000), "1000 choices for one context"),
    ("choice", DEFAULT, lambda: choices("a " * 200, 1000, rows=200), "2097152 tokens"),
    ("tag", "tag_words", lambda: as_request(word_columns([[""] * (2**21 + 1)])), "2097152 tokens"),
    ("classify", DEFAULT, lambda: {"text": np.full((2, 2), b"a", object)}, r"input text must have 1 axis.*\[2,? 2\]"),
    ("classify_pairs", DEFAULT, lambda: texts("a") | texts("b", "c", name="text_pair"), "text and text_pair must"),
    ("qa", DEFAULT, lambda: texts("a", name="question") | texts("b", "c", name="context"), "context and question"),
    ("choice", DEFAULT, lambda: choices("a", 2) | texts("a", name="choices"), "input choices must have 2 axes"),
    ("tag", "from_ids", lambda: ids(2, 3) | {"length": np.int32([3])}, "length and token_ids must"),
]


@pytest.mark.parametrize(("name", "signature", "inputs", "message"), REFUSED, ids=range(len(REFUSED)))
def test_the_server_and_the_graph_refuse_a_request_before_the_encoder_runs(
    servable, small, name, signature, inputs, message
):
    inputs = inputs()
    for served in (servable(kind, name) for kind in KINDS):
        with mock.patch.object(served, "run", wraps=served.run) as run, pytest.raises(RequestError, match=message):
            answer(served, signature, inputs)
        assert {call.args[0] for call in run.call_args_list} <= {"tokenize"}

    kind, task_settings, _ = MODELS[name]
    function = signatures(small(getattr(bert_tf, kind), **task_settings))[signature].function
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        function(**{key: tf.constant(values) for key, values in inputs.items()})


@pytest.mark.slow
def test_an_export_has_its_checks_for_stock_tf_serving_but_predict_has_no_limit(exported):
    stock, large = GraphModel(exported, fuse=False), texts("a " * 4000, *[""] * 2999)
    for signature, inputs, message in (
        (DEFAULT, {"text": np.full((2, 2), b"a", object)}, "input text must have 1 axis"),
        ("from_ids", ids(2, 3) | {"length": np.int32([3])}, "length and token_ids must have as many rows"),
        ("tokenize", large, f"values in the reply.*{3000 * 4002 * 3}"),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            stock.run(signature, inputs)
    assert bert_tf.load(exported).run("tokenize", large)["token_ids"].shape == (3000, 4002)


def test_an_export_that_tokenizes_a_context_for_each_choice_is_refused_a_long_one(servable):
    inputs = choices("a " * 25_000, 200)
    with pytest.raises(RequestError, match="export the model again"):
        answer(servable("saved_models", "choice"), DEFAULT, inputs)
    assert answer(servable("tflite", "choice"), DEFAULT, inputs)["count"] == 200


def test_a_context_is_tokenized_once_and_cut_as_any_pair_is(small):
    model = small(bert_tf.MultipleChoice, max_length=12)
    rows = [("a " * first, ["b " * second for second in (0, 3, 12, 20, 30)]) for first in (0, 5, 13, 20, 21, 40)]
    expected = model.tokenizer(*zip(*[(context, each) for context, some in rows for each in some], strict=True), 12)
    with mock.patch.object(model.tokenizer, "splitter", wraps=model.tokenizer.splitter) as wordpiece:
        found = model.tokenize(
            **{name: tf.constant(each) for name, each in as_request(Choosing().columns(rows)).items()}
        )
    assert [len(call.args[0]) for call in wordpiece.call_args_list] == [6, 30]
    for name in ("token_ids", "segment_ids", "padding_mask"):
        np.testing.assert_array_equal(found[name], expected[name])


@pytest.mark.parametrize("name", ["classify_pairs", "multi_label", "tag", "qa", "choice", "features", "fill_mask"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_request_that_runs_in_parts_gets_the_answer_of_one_run(servable, kind, name, monkeypatch):
    served, rows = servable(kind, name, False), MODELS[name][2]
    task = bert_tf.load(served.folder).task
    inputs = as_request(task.columns([*rows, *(["[MASK] a [MASK]", ""] if name == "fill_mask" else []), *rows]))
    expected = served.run(DEFAULT, inputs)
    for module in (core, limits):
        monkeypatch.setattr(module, "MAX_RUN_WORK", 30)
    with mock.patch.object(served, "run", wraps=served.run) as run:
        assert_same(answer(served, DEFAULT, inputs), expected)
    assert run.call_count > 1


def test_texts_with_more_bytes_than_the_limit_has_tokens_are_counted_and_answered(servable):
    assert answer(servable("saved_models", "features"), DEFAULT, texts("a" + " " * 2**21, "a a"))["count"].tolist() == [
        1,
        2,
    ]


def test_a_reply_whose_width_only_the_model_knows_is_refused_after_the_longest_rows(servable):
    served = servable("saved_models", "tag")
    wide = {"start": np.zeros((1, 4000), np.int32)}
    with mock.patch.object(served, "run", return_value=wide) as run, pytest.raises(RequestError, match="in the reply"):
        answer(served, DEFAULT, texts(*["a"] * 9999, "a " * 13_000))
    assert run.call_count == 1


@pytest.mark.parametrize("batching", [None, False, True])
def test_abandoned_work_counts_until_its_part_ends_and_retries_wait_for_it(servable, batching):
    served, started, go = servable("saved_models", "tag", batching), threading.Event(), threading.Event()
    server, long, size = new_core(), texts(*["a " * 200_000] * 3), MAX_HELD_BYTES // 2
    short, run_in_graph = (served, "tokenize", texts("a")), served.run

    def slow(signature, inputs):
        if signature == DEFAULT:
            started.set()
            go.wait(60)
        return run_in_graph("tokenize", texts("a"))

    async def retry():
        for _ in range(3):
            trying = asyncio.create_task(asked(server, served, DEFAULT, long, size))
            await asyncio.to_thread(started.wait, 60)
            await asked(server, *short)
            trying.cancel()
            await asyncio.wait([trying])
        with pytest.raises(RequestError, match="requests in the server are at their limit"):
            await asked(server, *short, size + 1)
        go.set()
        await asked(server, served, "tokenize", texts(long["text"][0]))  # It follows the abandoned one.
        await asked(server, *short, MAX_HELD_BYTES)

    with mock.patch.object(served, "run", side_effect=slow) as run:
        asyncio.run(retry())
    assert [call.args[0] for call in run.call_args_list].count(DEFAULT) == 1


def test_large_requests_cannot_shut_out_small_ones():
    budget = Budget("requests", 2**20)
    budget.hold("large", 2**20)
    with pytest.raises(RequestError, match="try again later"):
        budget.hold("another", 2**17)
    budget.hold("small", 2**10)


@given(
    shapes=st.lists(st.lists(st.integers(0, 5), max_size=2), min_size=1, max_size=3),
    rows=st.integers(1, 7),
    as_rows=st.booleans(),
    dtype=st.sampled_from(["int32", "float32", "S3"]),
)
def test_a_reply_in_pieces_is_the_json_of_its_arrays(shapes, rows, as_rows, dtype):
    arrays = {
        f"y{number}": np.arange(rows * math.prod(shape)).reshape(rows, *shape).astype(dtype)
        for number, shape in enumerate(shapes)
    }
    expected = {name: values.astype(dtype.replace("S", "U")).tolist() for name, values in arrays.items()}
    if len(arrays) == 1:
        expected = expected["y0"]
    elif as_rows:
        expected = [{name: values[row] for name, values in expected.items()} for row in range(rows)]
    outputs = {name: values.astype(object) if dtype == "S3" else values for name, values in arrays.items()}
    with mock.patch.multiple(tensors, _PIECE_VALUES=4, _WHOLE_REPLY_VALUES=-1):
        found = json.loads(b"".join(tensors.format_outputs(outputs, as_rows)))
    assert found == {"predictions" if as_rows else "outputs": expected}


@pytest.fixture(scope="module")
def lite_tokenizer(trained_folder):
    return PythonTokenizer(trained_folder)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*" ab.好각\u0301\x00İ≠\n", "unaffable", "x" * 60, " " * 9]), max_size=30).map("".join))
def test_a_text_in_chunks_has_the_pieces_that_it_has_whole(lite_tokenizer, text):
    whole = lite_tokenizer.split(text)
    with mock.patch("bert_tf.tokenization.python_tokenizer._CHUNK_CHARACTERS", 5):
        found = lite_tokenizer.with_offsets(text.encode())
    assert (found.ids.tolist(), list(zip(found.start, found.end, strict=True))) == (whole.ids, whole.offsets)
    assert (found.starts_word.cumsum() - 1).tolist() == whole.word_ids


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/a", {"pod/cpu.max": "350000 100000", "pod/a/cpu.max": "max 100000"}, 4),
        ("2:cpu,cpuacct:/docker/a", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 3),
        ("2:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_the_count_of_cpus_follows_a_containers_quota(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in ({"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{key}": files[key] for key in files}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path) == expected
