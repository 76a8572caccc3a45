"""What holds for each task, on BERT-Tiny fine-tuned on a few rows."""

import dataclasses
import functools
from typing import Any, NamedTuple
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import transformers
from bert_tf.serving import Client
from bert_tf.serving.batching import run_together
from bert_tf.serving.config_files import read_batching
from bert_tf.serving.limits import checked_size
from bert_tf.serving.servable import Servable
from bert_tf.serving.settings import ServerSettings

import bert_tf
from bert_tf.cli.evaluate import find_served
from bert_tf.schema import TASKS, formats
from bert_tf.schema.inputs import as_request, strings
from tests.export.plain_litert import assert_plain_interpreter_matches
from tests.resources import ROOT, TINY, Server, assert_same, slow, wait_until
from tests.serving import playground

HARD = ["😀 Ada 在北京 met Bob", "", "مَرْحَبًا Ada", "a long way to Paris, said Ada. " * 30, "Cafe\u0301 [MASK] Bob"]
SHORT = ["Ada went to Paris", "It rains", "Bob Smith met Ada", "Nothing in Rome"]
WORDS = [text.split() for text in SHORT]
WHO, PLACE = "<i>who</i>", "B-<i>LOC"
TAGS = [["B-PER", "O", "O", PLACE], ["O", "O"], ["B-PER", "I-PER", "O", "B-PER"], ["O", "O", PLACE]]


class Case(NamedTuple):
    settings: dict
    x: Any
    y: Any
    metric: str
    hard: Any = HARD
    peer: str = "AutoModelForSequenceClassification"


CASES = {
    "multi_label": Case({"labels": [WHO, "where"]}, SHORT, [[WHO, "where"], [], [WHO], ["where"]], "accuracy"),
    "regress": Case({}, SHORT, [250_000, 90_000, 400_000, 120_000], "pearson"),
    "tag": Case({"labels": ["O", "B-PER", "I-PER", PLACE]}, WORDS, TAGS, "f1", peer="AutoModelForTokenClassification"),
    "qa": Case(
        {},
        [("Who?", text) for text in SHORT],
        ["Ada", None, "Bob Smith", ""],
        "exact_match",
        [("Who?", text) for text in HARD],
        "AutoModelForQuestionAnswering",
    ),
    "choice": Case(
        {},
        [(text, ["rain", "people", "nothing"][: 2 + row % 2]) for row, text in enumerate(SHORT)],
        [1, 0, "people", "C"],
        "accuracy",
        [(text, HARD[: row + 1]) for row, text in enumerate(HARD)],
        "AutoModelForMultipleChoice",
    ),
    "embed": Case({"normalize": True}, (SHORT, SHORT[1:] + SHORT[:1]), [4, 1, 3, 2], "spearman", peer="AutoModel"),
    "features": Case({}, None, None, "", peer="AutoModel"),
    "fill_mask": Case({}, ["Ada Bob Rome Paris"] * 16, None, "accuracy", peer="AutoModelForMaskedLM"),
}


@pytest.fixture(scope="module", params=["tag", *slow(*(name for name in CASES if name != "tag"))])
def fitted(request):
    case = CASES[request.param]
    keras.utils.set_random_seed(0)
    model = TASKS[request.param].model_type().from_pretrained(TINY, max_length=48, **case.settings)
    if case.x:
        model.fit(case.x, case.y, epochs=80, learning_rate=1e-3, precision="float32", verbose=0)
    return model, case


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """One server, which takes each task's export as its next version."""
    base_path, servers = tmp_path_factory.mktemp("every"), []

    def export(model, format="saved_model"):
        version = str(max(formats.versions(base_path), default=0) + 1)
        folder = model.export(base_path / version if format == "tflite" else base_path, format=format)
        servers[:] = servers or [Server(base_path).__enter__()]
        wait_until(lambda: servers[0].rest(f"/v1/models/m/versions/{folder.name}/metadata")[0] == 200)
        return folder, servers[0]

    yield export
    for server in servers:
        server.__exit__()


def test_every_task_has_a_case():
    assert set(TASKS) == {"classify", *CASES}


def test_it_learns_and_evaluate_reports_its_metric(fitted):
    model, case = fitted
    if case.x is None:
        with pytest.raises(bert_tf.InputError, match="train your own layers"):
            model.fit(SHORT)
        return
    results = model.evaluate(case.x, case.y, verbose=0, return_dict=True)
    assert results[case.metric] == pytest.approx(model.score(case.x, case.y)[case.metric])
    assert results[case.metric] > 0.95
    assert np.isfinite(results["loss"])


def test_an_answer_does_not_depend_on_its_batch(fitted):
    model, case = fitted
    for together, alone in zip(model.predict_rows(case.hard), model.predict_rows(case.hard, 1), strict=True):
        assert_same(together, alone)
    assert_same(model.predict(case.hard, batch_size=2, verbose=0), model.predict(case.hard))
    assert {len(values) for values in model.predict([]).values()} == {0}


@pytest.fixture(scope="module")
def served(fitted, serve):
    return serve(fitted[0])


def test_every_signature_obeys_tf_servings_batching_rules(fitted, served):
    assert_merging_changes_no_answer(*fitted, Servable("m", 1, served[0], ServerSettings()))


def assert_merging_changes_no_answer(model, case, servable):
    """The server's own merging pads with a request's first element, fills the batch up and cuts only axis 0."""
    rules = dataclasses.replace(read_batching(ROOT / "serving/deploy/batching.config"), allowed_batch_sizes=(16, 256))
    requests = {name: [] for name in (*model.signatures(), "settings")}
    for x in (*([row] for row in case.hard), *model.task.samples(HARD[:2]), *model.task.samples(HARD[2:])):
        columns = model.task.columns(x)
        requests[model.task.signature(columns)].append(as_request(columns))
    for texts in (HARD[:1], HARD[1:2], HARD[2:]):
        requests["tokenize"].append(text := {"text": strings(texts, "text")})
        requests["settings"].append(text)
        tokens = servable.run("tokenize", text)
        ids = {name: tokens[name] for name in ("token_ids", "length")}
        requests["from_ids"].append(ids | ({"segment_ids": ids["token_ids"] % 2} if model.task.reads_pairs else {}))

    for name, parts in requests.items():
        assert len(parts) > 1 and all(rules.accepts(part, checked_size(part)) for part in parts)
        run = mock.Mock(wraps=functools.partial(servable.run, name))
        outcomes = run_together(run, parts, rules)
        assert run.call_count == 1
        for part, outputs in zip(parts, outcomes, strict=True):
            assert_same(servable.as_if_alone(name, outputs), servable.run(name, part))


def assert_examples_get_predicts_answers(model, case, server):
    if not (method := model.task.serving_method):
        return
    answers, body = model.predict(case.hard), {"signature_name": method}
    results = server.rest(f"/v1/models/m:{method}", body | {"examples": [{"text": text} for text in case.hard]})[1]
    if method == "regress":
        np.testing.assert_allclose(results["results"], answers["score"], rtol=1e-4)
    else:
        labels, scores = np.array(results["results"], object).transpose(2, 0, 1)
        assert labels.tolist() == [model.labels] * len(case.hard)
        np.testing.assert_allclose(scores.astype(float), answers["probabilities"], atol=1e-4)
    for given, example, message in [
        (body, {"sentence": "a"}, "one string under text. See example] [2]"),
        (body, {"text": ["a", "b"]}, "one string under text"),
        (body, {"text": "a", "text_pair": "b"}, "reads single texts"),
        ({}, {"text": "a"}, f'give "{method}" as the signature_name'),
    ]:
        status, reply = server.rest(f"/v1/models/m:{method}", given | {"examples": [{"text": "a"}, example]})
        assert status == 400 and message in reply["error"]


def test_the_served_answer_is_predicts_over_rest_and_grpc(fitted, served):
    (model, case), (folder, server) = fitted, served
    expected = model.predict(case.hard)
    for address in (server.url, server.grpc_url):
        assert_same(find_served(address, None, {}).load().predict(case.hard), expected)
    assert_examples_get_predicts_answers(model, case, server)

    exported = bert_tf.load(folder)
    assert_same(exported.predict(case.hard), expected)
    if case.x:
        assert exported.score(case.x, case.y) == pytest.approx(model.score(case.x, case.y), rel=1e-3)


def test_the_playground_shows_predicts_answer(fitted, served, page):
    model, text = fitted[0], f"{playground.MARKUP} Ada went to Paris [MASK]"
    typed, x = {
        "qa": (["Who?", f"😀 {SHORT[0]} <b>"], [("Who?", f"😀 {SHORT[0]} <b>")]),
        "choice": ([text, f"rain\n{WHO}"], [(text, ["rain", WHO])]),
        "embed": ([text, WHO], [text, WHO]),
    }.get(model.task.name, ([text], [text]))
    playground.opened(page, served[1])
    assert playground.ask(page, *typed) == "done"
    row, *others = model.predict_rows(x)
    shown, marks = playground.bars(page), page.locator("mark").all_text_contents()
    match model.task.name:
        case "multi_label" | "choice":
            names = model.labels or ["rain", WHO]
            assert shown == pytest.approx(dict(zip(names, row["probabilities"], strict=True)), abs=1e-3)
        case "regress":
            assert float(page.text_content("#answer").removeprefix("Score:")) == pytest.approx(row["score"], rel=1e-3)
        case "tag":
            assert marks == [entity + kind for entity, kind in zip(row["entity"], row["type"], strict=True)] != []
        case "qa":
            assert marks == [row["answer"]]
        case "embed":
            assert shown == pytest.approx({WHO: row["embedding"] @ others[0]["embedding"]}, abs=1e-3)
        case "features":
            assert page.locator("#answer b").all_text_contents() == row["words"]
        case "fill_mask":
            assert shown == pytest.approx(dict(zip(row["tokens"][0], row["scores"][0], strict=True)), abs=1e-3)


@pytest.fixture(scope="module")
def lite_served(fitted, served, serve):
    """The TFLite export takes over from the SavedModel."""
    return serve(fitted[0], "tflite")


def test_its_tflite_export_is_served_like_its_saved_model(fitted, served, lite_served):
    (model, case), (folder, server) = fitted, lite_served
    for address in (server.url, server.grpc_url):
        assert_same(find_served(address, None, {}).load().predict(case.hard), model.predict(case.hard))
    assert_examples_get_predicts_answers(model, case, server)

    saved, lite = (Servable("m", 1, path, ServerSettings()) for path in (served[0], folder))
    assert_merging_changes_no_answer(model, case, lite)
    assert Client(server.url).signatures().keys() == {*model.signatures(), "settings", model.task.serving_method} - {""}
    for name, request in bert_tf.LiteModel(folder).blank_requests.items():
        for side in ("inputs", "outputs"):
            theirs, own = (getattr(each.signature(name, "predict"), side) for each in (saved, lite))
            assert {key: own[key].dtype for key in own} == {key: theirs[key].dtype for key in theirs}
        for counter in request.keys() & {"length", "choice_count"} if name != "from_ids" else ():
            odd = {key: values.repeat(4, 0) for key, values in request.items()} | {counter: np.int32([-1, 0, 1, 5])}
            assert_same(lite.run(name, odd), saved.run(name, odd))


def test_its_tflite_export_answers_the_same_in_builtin_ops(fitted, lite_served):
    (model, case), (folder, _) = fitted, lite_served
    assert_same(bert_tf.LiteModel(folder).predict(case.hard), model.predict(case.hard))
    assert_same(bert_tf.LiteModel(folder).predict([]), model.predict([]))
    if case.x:
        assert bert_tf.load(folder.parent).score(case.x, case.y) == pytest.approx(model.score(case.x, case.y), rel=1e-3)
    assert_plain_interpreter_matches(model, folder)


def test_its_folder_reloads_here_and_in_transformers(fitted, tmp_path):
    model, case = fitted
    model.save_pretrained(tmp_path)
    reloaded = bert_tf.load(tmp_path)
    assert (type(reloaded), reloaded.settings()) == (type(model), model.settings())
    assert_same(reloaded.predict(case.hard), model.predict(case.hard))

    peer, loading = getattr(transformers, case.peer).from_pretrained(tmp_path, output_loading_info=True)
    assert not loading["missing_keys"]
    tokens = model.tokenizer(["Who went?"], ["Ada went to Paris"])
    inputs = {"input_ids": tokens["token_ids"], "token_type_ids": tokens["segment_ids"]}
    is_choice = model.task.name == "choice"
    with torch.no_grad():
        theirs = peer(
            **{name: torch.tensor(ids.numpy()[None] if is_choice else ids.numpy()) for name, ids in inputs.items()}
        )
    expected = {
        "qa": lambda: torch.stack(theirs[:2], 1),
        "embed": lambda: torch.nn.functional.normalize(theirs[0].mean(1)),
    }.get(model.task.name, lambda: theirs[0])()
    found = model({**tokens, "choice_mask": tf.constant([[True]])} if is_choice else tokens)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_a_keras_file_reloads(fitted, tmp_path):
    model, case = fitted
    model.save(tmp_path / "model.keras")
    assert_same(keras.models.load_model(tmp_path / "model.keras").predict(case.hard), model.predict(case.hard))


@pytest.mark.parametrize("name", slow("qa", "embed", "fill_mask"))
def test_it_trains_under_xla_in_bfloat16(small, name):
    case = CASES[name]
    model = small(TASKS[name].model_type(), **case.settings)
    before = model.evaluate(case.x, case.y, verbose=0, return_dict=True)["loss"]
    model.compile(jit_compile=True)
    assert model.evaluate(case.x, case.y, verbose=0, return_dict=True)["loss"] == pytest.approx(before, rel=1e-4)
    model.fit(case.x, case.y, epochs=8, learning_rate=1e-2, precision="bfloat16", verbose=0)
    assert model.evaluate(case.x, case.y, verbose=0, return_dict=True)["loss"] < before
