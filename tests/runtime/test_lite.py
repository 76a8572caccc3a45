import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st

import bert_tf
from bert_tf.schema.inputs import strings, to_numpy
from bert_tf.tokenization.python_tokenizer import PythonTokenizer
from bert_tf.tokenization.template import Template
from bert_tf.tokenization.windows import QuestionWindows, WordWindows, find_words
from tests.export.plain_litert import assert_plain_interpreter_matches
from tests.resources import SAMPLE, TEXTS, Server, assert_same, bert_tf_command


@pytest.fixture(scope="module")
def folder(trained, tmp_path_factory):
    return trained.export(tmp_path_factory.mktemp("lite"), format="tflite")


@pytest.fixture(scope="module")
def lite(folder):
    return bert_tf.LiteModel(folder)


def test_the_plain_interpreter_gives_the_models_answers(trained, folder):
    assert_plain_interpreter_matches(trained, folder)
    assert {file.name for file in folder.iterdir()} == {
        "model.tflite",
        "labels.txt",
        "tokenizer.json",
        "vocab.txt",
        "tokenizer_config.json",
        "bert_tf.json",
        "provenance.json",
    }


@settings(max_examples=150)
@given(
    text=st.text(max_size=40) | st.sampled_from(["good [SEP] bad", "a" * 150, "Δ café ½ İzmir 😀", "co\u00adop\x00"])
)
def test_its_tokens_and_offsets_are_the_servers(lite, trained, text):
    request = {"text": strings([text], "text")}
    assert_same(lite.run("tokenize", request), to_numpy(trained.tokenizer.tokenize(request["text"])))


@pytest.fixture(scope="module", params=["bert", "longer"])
def twins(request, folder):
    """Also with a template whose parts are longer than BERT's."""
    pair = bert_tf.Tokenizer.from_pretrained(folder), PythonTokenizer(folder)
    for tokenizer in pair if request.param == "longer" else ():
        tokenizer.template = Template(start=(1, 2), middle=(3, 3), end=(4, 5), pad=6)
    return pair


def real(features, name):
    return [
        row[mask].tolist() for row, mask in zip(features[name].numpy(), features["padding_mask"].numpy(), strict=True)
    ]


@pytest.mark.slow_except("bert")
@given(lengths=st.lists(st.integers(0, 20), min_size=1, max_size=2), max_length=st.integers(8, 30))
def test_it_lays_out_and_truncates_rows_as_the_graph_does(twins, lengths, max_length):
    graph, python = twins
    texts = [b"a b " * length for length in lengths]
    features = graph(*([text] for text in texts), max_length=max_length)
    (ids, segments), is_cut = python.fit(texts, max_length)
    assert ([ids], [segments], is_cut) == (
        real(features, "token_ids"),
        real(features, "segment_ids"),
        features["truncated"][0],
    )
    assert real(graph.with_segments(features), "segment_ids") == [segments] or len(texts) == 1


@pytest.mark.slow_except("bert")
@given(asked=st.integers(0, 20), count=st.integers(0, 60), max_length=st.integers(8, 30))
def test_its_windows_over_a_context_are_the_graphs(twins, asked, count, max_length):
    graph, python = twins
    question, context = "why " * asked, " ".join(map(str, range(count)))
    features = QuestionWindows(graph, tf.constant([question]), tf.constant([context]), max_length).features
    _, rows, _ = python.question_rows(
        python.read_start(question.encode()), python.with_words(context.encode()).ids, max_length
    )
    assert rows == list(zip(real(features, "token_ids"), real(features, "segment_ids"), strict=True))


@pytest.mark.slow_except("bert")
@given(count=st.integers(0, 60), max_length=st.integers(8, 30))
def test_each_word_is_read_once_from_the_same_window_as_in_the_graph(twins, count, max_length):
    graph, python = twins
    text = " ".join(f"{number}x" for number in range(count))
    features = WordWindows(graph, find_words(graph, tf.constant([text]))[0], max_length).features
    ids, firsts, _, _ = python.find_words(text.encode())
    steps = python.at_pieces(ids, firsts, max_length)
    rows = [tokens for tokens, _ in next(steps)]
    with pytest.raises(StopIteration) as done:
        steps.send([{"cell": np.array([(row, at) for at in range(len(tokens))])} for row, tokens in enumerate(rows)])
    assert rows == real(features, "token_ids")
    assert done.value.value["cell"].tolist() == np.argwhere(features["wanted"]).tolist() and len(firsts) == count


@settings(max_examples=20)
@given(lengths=st.lists(st.integers(0, 140), min_size=1, max_size=12), copies=st.sampled_from([1, 25]))
def test_a_rows_answer_does_not_depend_on_the_rows_around_it(lite, sample, lengths, copies):
    words = " ".join(sample[0]).split()
    texts = [" ".join(words[length : 2 * length]) for length in lengths]
    alone = [lite.predict([text])["probabilities"][0] for text in texts]
    np.testing.assert_allclose(lite.predict(texts * copies)["probabilities"], alone * copies, atol=1e-5)


@pytest.mark.slow_except("int8")
@pytest.mark.parametrize(
    ("precision", "share", "tolerance"), [("float16", 0.52, 0.005), ("int8", 0.3, 0.05), ("int4", 0.27, 0.1)]
)
def test_a_lower_precision_is_smaller_and_measured(trained, sample, folder, tmp_path, precision, share, tolerance):
    small = trained.export(tmp_path, precision, *sample, format="tflite")
    assert (small / "model.tflite").stat().st_size < share * (folder / "model.tflite").stat().st_size
    lite = bert_tf.LiteModel(small)
    assert lite.settings["measured"]["export"] == bert_tf.load(small).score(*sample)["accuracy"]
    expected = trained.predict(sample[0][:8])["probabilities"]
    np.testing.assert_allclose(lite.predict(sample[0][:8])["probabilities"], expected, atol=tolerance)

    # An app may pad its rows to a fixed width.
    tokens = to_numpy(trained.tokenizer.tokenize(sample[0][:8]))
    runner = Interpreter(str(small / "model.tflite")).get_signature_runner()
    padded = np.pad(tokens["token_ids"], [(0, 0), (0, 128 - tokens["token_ids"].shape[1])])
    np.testing.assert_allclose(
        runner(token_ids=padded, length=tokens["length"])["probabilities"], expected, atol=tolerance
    )


@pytest.mark.slow
def test_the_commands_export_and_evaluate_a_folder(trained, trained_folder, sample, tmp_path):
    exported = bert_tf_command("export", "--model", trained_folder, "--format=tflite", "--out", tmp_path / "lite")
    assert json.loads(exported.stdout) == {"path": str(tmp_path / "lite")}
    scored = bert_tf_command("evaluate", "--model", tmp_path / "lite", "--data", SAMPLE)
    assert json.loads(scored.stdout) == pytest.approx(trained.score(*sample), abs=1e-5)


def test_a_served_folder_answers_concurrent_callers_and_refuses_faulty_rows(trained, sample, folder):
    with Server(folder, tensorflow_intra_op_parallelism=1) as server:
        for inputs, message in (
            ({"token_ids": [[101, 30522]], "length": [2]}, "from 0 to 30521"),
            ({"token_ids": [[101, -1]], "length": [2]}, "from 0 to 30521"),
            ({"token_ids": [[101, 102]], "length": [3]}, "length from 1 to its width"),
            ({"token_ids": [[101, 102]], "length": [2, 2]}, "as many rows"),
            ({"token_ids": [101, 102], "length": [2, 2]}, "2 axes"),
        ):
            status, reply = server.predict(inputs=inputs, signature_name="from_ids")
            assert status == 400 and message in reply["error"]
        texts = [*sample[0], "far too long " * 5000]
        with ThreadPoolExecutor(8) as callers:
            replies = list(callers.map(lambda text: server.predict(instances=[text])[1]["predictions"][0], texts))
    assert_same({name: [reply[name] for reply in replies] for name in replies[0]}, trained.predict(texts))


def test_a_file_that_is_cut_short_is_refused_and_leaves_an_open_model_as_it_was(lite, folder, tmp_path):
    opened = bert_tf.LiteModel(copy := shutil.copytree(folder, tmp_path / "copy"))
    os.truncate(copy / "model.tflite", 2**20)
    assert_same(opened.predict(TEXTS), lite.predict(TEXTS))
    with pytest.raises(bert_tf.InputError, match="is damaged"):
        bert_tf.LiteModel(copy)


def test_a_folder_is_neither_overwritten_nor_misread(trained, trained_folder, folder):
    with pytest.raises(bert_tf.InputError, match="already exists"):
        trained.export(folder, format="tflite")
    with pytest.raises(bert_tf.InputError, match="not the folder of a TFLite export"):
        bert_tf.LiteModel(trained_folder)
    with pytest.raises(bert_tf.InputError, match="reads single texts"):
        bert_tf.LiteModel(folder).predict([("a", "b")])
