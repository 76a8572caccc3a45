"""OpenAI's and Text Embeddings Inference's routes with their own clients, and the playground."""

import asyncio
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import huggingface_hub
import langchain_huggingface
import langchain_openai
import numpy as np
import openai
import pytest
import scipy.special
import sentence_transformers
import torch
from bert_tf.serving.embedding_apis import ROUTES

import bert_tf
from tests.resources import Server
from tests.serving import playground

TEXTS = ["Where is my parcel?", "Café 😀", "It rains in Paris today"]
LABELS = ["<i>spam</i>", "ham"]


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny_tokenizer):
    """A classifier `m`, an embedder in both formats, and a reranker."""
    folder = tmp_path_factory.mktemp("clients")
    config = bert_tf.BertConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, initializer_range=0.3
    )
    bert_tf.Pretrainer(bert_tf.BertEncoder(config), tiny_tokenizer, bert_tf.PretrainingRecipe()).save_pretrained(
        base := folder / "base"
    )
    classifier = bert_tf.TextClassifier.from_pretrained(base, LABELS, pairs=False)
    classifier.export(folder / "m", format="tflite")
    embedder = bert_tf.TextEmbedder.from_pretrained(base, max_length=16)
    embedder.export(folder / "saved")
    embedder.export(folder / "lite", format="tflite")
    reranker = bert_tf.TextRegressor.from_pretrained(base, pairs=True, activation="sigmoid")
    reranker.save_pretrained(folder / "cross")
    reranker.export(folder / "reranker", format="tflite")
    configs = (
        f"config {{name: '{name}' base_path: '{folder / name}' model_platform: 'tensorflow'}}"
        for name in ("m", "saved", "lite", "reranker")
    )
    (folder / "config").write_text(f"model_config_list {{{' '.join(configs)}}}")
    with Server(model_config_file=folder / "config", allowed_hosts="proxy.example") as server:
        server.base, server.folder, server.classifier = f"http://127.0.0.1:{server.rest_port}", folder, classifier
        yield server


@pytest.mark.parametrize("name", ["saved", "lite"])
def test_each_client_gets_predicts_vectors(served, name):
    expected = np.array(served.rest(f"/v1/models/{name}:predict", {"inputs": TEXTS})[1]["outputs"]["embedding"])
    unit, own = expected / np.linalg.norm(expected, axis=1, keepdims=True), f"{served.base}/models/{name}"
    settings = {"base_url": f"{served.base}/v1", "api_key": "unused"}
    with openai.OpenAI(**settings) as client:
        for options in ({}, {"encoding_format": "float"}):  # The client's default is base64.
            reply = client.embeddings.create(input=TEXTS, model=name, **options)
            np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-6)
        [short] = client.embeddings.create(input=TEXTS[0], model=name, dimensions=4).data
    assert reply.usage.prompt_tokens == served.classifier.tokenizer(TEXTS)["padding_mask"].numpy().sum()
    np.testing.assert_allclose(short.embedding, expected[0, :4] / np.linalg.norm(expected[0, :4]), atol=1e-5)
    chain = langchain_openai.OpenAIEmbeddings(model=name, check_embedding_ctx_length=False, **settings)
    np.testing.assert_allclose(chain.embed_documents(TEXTS), expected, atol=1e-6)

    hub = huggingface_hub.InferenceClient(base_url=own, token="unused")
    np.testing.assert_allclose(hub.feature_extraction(TEXTS, normalize=False), expected, atol=1e-6)
    np.testing.assert_allclose(hub.feature_extraction(TEXTS), unit, atol=1e-6)
    chain = langchain_huggingface.HuggingFaceEndpointEmbeddings.model_construct(client=hub)
    np.testing.assert_allclose(chain.embed_documents(TEXTS), unit, atol=1e-6)


def test_rerank_has_the_order_and_raw_scores_of_sentence_transformers(served):
    peer = sentence_transformers.CrossEncoder(str(served.folder / "cross"))
    expected = peer.rank("a parcel", TEXTS, activation_fn=torch.nn.Identity())
    raw, plain = (
        served.rest("/rerank", {"query": "a parcel", "texts": TEXTS, "raw_scores": is_raw, "return_text": not is_raw})[
            1
        ]
        for is_raw in (True, False)
    )
    assert raw == [{"index": each["corpus_id"], "score": pytest.approx(each["score"], abs=1e-4)} for each in expected]
    assert plain == [
        each | {"score": pytest.approx(scipy.special.expit(each["score"])), "text": TEXTS[each["index"]]}
        for each in raw
    ]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/embeddings", {"model": "lite", "input": [[101, 7]]}, 400, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"model": "lite", "input": "word " * 20}, 400, "more than this model's 16 tokens"),
        ("/v1/embeddings", {"model": "other", "input": "a"}, 404, "model_not_found"),
        ("/embed", {"inputs": "a"}, 404, "/models/NAME/embed"),
        ("/models/m/embed", {"inputs": "a"}, 424, "m cannot embed"),
        ("/models/lite/embed", {"inputs": "word " * 20}, 413, '"error_type": "Validation"'),
        ("/models/lite/embed", {"inputs": "word " * 20, "truncate": True}, 200, "[["),
        ("/models/lite/embed", {"inputs": "a " * 20, "truncate": True, "truncation_direction": "Left"}, 422, "its end"),
        ("/models/lite/embed", {"inputs": "a", "prompt_name": "query"}, 422, "it has none"),
        ("/models/lite/embed", {"inputs": []}, 400, "empty"),
        ("/rerank", {"query": "a"}, 422, "'texts'"),
        ("/rerank", {"query": "a", "texts": ["b"] * 2049}, 413, "limit is 2048"),
    ],
)
def test_each_route_refuses_as_its_spec_says(served, path, body, status, message):
    found, _, reply = served.raw(path, body)
    assert (found, message in reply.decode()) == (status, True)


def test_a_named_prompt_goes_in_front_of_each_text():
    settings = {"normalize": False, "prompts": {"query": "query: "}, "prompt": ""}
    run = mock.AsyncMock(return_value={"embedding": np.ones((2, 4), "float32"), "truncated": np.zeros(2, bool)})
    request = {"inputs": ["a", "b"], "prompt_name": "query"}
    with ThreadPoolExecutor(1) as thread:  # Playwright may have a loop running in this one.
        thread.submit(asyncio.run, ROUTES["/embed"].answer(mock.Mock(stamp=settings), request, run)).result()
    assert run.call_args.args[1]["text"].tolist() == [b"query: a", b"query: b"]


def test_a_proxys_name_can_be_allowed(served):
    assert served.raw("/health", headers={"Host": "proxy.example", "Origin": "https://proxy.example"})[0] == 200


def test_the_playground_has_its_states_and_a_curl_command_that_works(served, page):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    playground.opened(page, served)
    assert playground.ask(page, " ") == "empty"
    assert playground.ask(page, playground.MARKUP) == "done"
    expected = served.classifier.predict([playground.MARKUP])["probabilities"][0]
    assert playground.bars(page) == pytest.approx(dict(zip(LABELS, expected, strict=True)), abs=1e-3)
    assert "".join(page.locator("#tokens code").all_text_contents()) == playground.MARKUP.replace(" ", "")
    printed = subprocess.run(page.text_content("#curl"), shell=True, capture_output=True, check=True).stdout
    assert json.loads(printed)["predictions"][0]["probabilities"] == pytest.approx(expected, abs=1e-4)
    assert all(url.startswith(served.base) for url in requested)

    playground.opened(page, served, model=3)
    assert playground.ask(page, "a parcel", "\n".join(TEXTS)) == "done"
    ranked = served.rest("/rerank", {"query": "a parcel", "texts": TEXTS})[1]
    assert list(playground.bars(page)) == [TEXTS[each["index"]] for each in ranked]
    states = []
    page.route(
        "**/*:predict", lambda route: (states.append(page.get_attribute("#result", "data-state")), route.abort())
    )
    assert (playground.ask(page), states) == ("error", ["waiting"])
    assert "did not answer" in page.text_content("#status")
