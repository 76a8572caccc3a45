import csv
import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sklearn.metrics import ndcg_score

import bert_tf
from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.cli.finetune import _settled_task
from bert_tf.schema.inputs import strings
from bert_tf.schema.retrieval import Collection
from bert_tf.tasks.retrieval import true_negatives
from tests.resources import MINILM, RERANKER, TINY, weights_of
from tests.training.replicas import replicas

THINGS = ["kettle", "lamp", "bicycle", "piano", "ladder", "sofa", "camera"]
ROWS = {
    "query": [f"Where is my {thing}?" for thing in THINGS],
    "positive": [f"Order {number} left our store. " * (1 + number % 3) for number in range(7)],
    "negative": [f"We do not sell a {thing}." for thing in THINGS],
}


def test_the_loss_is_that_of_sentence_transformers():
    peer = SentenceTransformer(MINILM, device="cpu").eval()
    with torch.no_grad():
        expected = MultipleNegativesRankingLoss(peer)([peer.preprocess(texts) for texts in ROWS.values()], None)
    found = bert_tf.load(MINILM).evaluate(ROWS, verbose=0, return_dict=True)
    assert found["loss"] == pytest.approx(float(expected), rel=1e-4) and "mrr" in found


def test_duplicates_and_missing_passages_are_no_negatives():
    rows = {"query": ["a", "a", "b", "c"], "positive": ["P", "Q", "Q", "R"], "negative": ["R", "", "N", "N"]}
    counted = true_negatives({name: keras.ops.convert_to_tensor(texts, "string") for name, texts in rows.items()})
    passages = np.stack([rows["positive"], rows["negative"]], 1).ravel()
    assert ["".join(passages[row]) for row in counted.numpy()] == ["RN", "RN", "PRN", "PQN"]


@pytest.mark.slow_except("data1")
@pytest.mark.parametrize(
    ("model_type", "data", "count", "options"),
    [
        (bert_tf.TextEmbedder, (ROWS,), 4, {}),
        (bert_tf.TextEmbedder, (ROWS,), 1, {"accumulation_steps": 3, "xla": True}),
        (bert_tf.TextEmbedder, ((ROWS["query"], ROWS["positive"]), range(7)), 2, {"accumulation_steps": 2}),
        (bert_tf.TextRegressor, (ROWS,), 1, {"accumulation_steps": 2}),
    ],
)
def test_the_gradients_are_the_same_however_the_batch_is_split(small, model_type, data, count, options):
    def run(count, options):
        with replicas(count).scope():
            model = small(model_type, dropout=0.0)
            model.compile(keras.optimizers.SGD(0.1))
        before = weights_of(model)
        loss = model.fit(*data, epochs=1, precision="float32", seed=0, verbose=0, **options).history["loss"]
        return weights_of(model) - before, loss

    (expected, expected_loss), (found, loss) = run(1, {}), run(count, options)
    assert np.abs(expected).max() > 1e-3 and loss == pytest.approx(expected_loss, rel=1e-4)
    np.testing.assert_allclose(found, expected, atol=2e-5)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 20)), min_size=2, unique_by=lambda row: row[1]))
def test_the_metrics_are_those_of_scikit_learn_and_of_sorting(pairs):
    found = Collection(
        {name: strings([str(row[at]) for row in pairs], name) for at, name in enumerate(["query", "positive"])}
    )
    scores = np.random.default_rng(len(pairs)).random((len(found.queries), len(found.passages)))
    relevant = np.array([[(int(query), int(text)) in pairs for text in found.passages] for query in found.queries])
    ranked = np.take_along_axis(relevant, np.argsort(-scores), 1)
    expected = {
        "ndcg_at_10": ndcg_score(relevant, scores, k=10),
        "mrr": np.mean(1 / (ranked.argmax(1) + 1)),
        **{f"recall_at_{k}": np.mean(ranked[:, :k].sum(1) / ranked.sum(1)) for k in (1, 10)},
        "examples": len(found.queries),
        "passages": len(pairs),
    }
    assert found.searched(scores.__getitem__).metrics == pytest.approx(expected)


def test_a_model_that_scores_everything_alike_is_not_perfect():
    found = Collection({name: strings(ROWS[name], name) for name in ("query", "positive")})
    assert found.reranked(lambda queries, _: np.zeros(len(queries))).metrics["mrr"] == pytest.approx(1 / 7)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "flag"), [("embed", ""), ("regress", "--task regress")])
def test_a_file_of_queries_trains_an_embedder_or_a_reranker(command, task, flag):
    rows = ROWS if task == "embed" else ROWS | {"positive": [f"Your {thing} has left." for thing in THINGS]}
    with Path("rows.csv").open("w") as file:
        csv.writer(file).writerows([("Query", "Positive", "Negative"), *zip(*rows.values(), strict=True)])
    line = f"finetune --model {TINY} {flag} --train rows.csv --dev rows.csv --learning_rate 1e-3"
    [scores] = command(f"{line} --max_steps 80 --out run")
    assert json.loads(Path("run/bert_tf.json").read_text())["task"] == task
    assert scores["mrr"] > 0.8 and (scores["examples"], scores["passages"]) == (7, 14)
    if task == "embed":
        [before] = command(f"evaluate --model {TINY} --task embed --data rows.csv --mistakes mistakes.csv")
        assert before["mrr"] < 0.4 and "rank 1" in Path("mistakes.csv").read_text()
        [export] = command("export --model run --out lite --format tflite --precision float16 --data rows.csv")
        assert export["measured"]["metric"] == "ndcg_at_10"


@pytest.mark.slow
def test_a_last_batch_of_one_row_is_taken(small):
    model = small(bert_tf.TextEmbedder)
    model.fit({name: ROWS[name] for name in ("query", "positive")}, batch_size=3, epochs=1, verbose=0)
    assert model.optimizer.iterations.numpy() == 3 and np.isfinite(weights_of(model)).all()


def test_a_cross_encoder_stays_one():
    assert [_settled_task("embed", Checkpoint(name)) for name in (RERANKER, MINILM)] == ["regress", "embed"]


def test_an_empty_query_and_a_loss_of_ones_own_are_refused(small):
    model = small(bert_tf.TextEmbedder)
    with pytest.raises(bert_tf.InputError, match="row 1: the query is empty"):
        model.fit({"query": ["a", " "], "positive": ["b", "c"]})
    model.compile(loss="mean_squared_error")
    with pytest.raises(bert_tf.InputError, match="a ranking loss of their own"):
        model.fit(ROWS)


@pytest.mark.slow
def test_a_dataframe_serves_for_training_and_validation_with_its_missing_negatives(small):
    table = pd.DataFrame(ROWS | {"negative": [None, *ROWS["negative"][1:]]}).rename(columns={"query": "Question"})
    model, table = small(bert_tf.TextEmbedder), table.convert_dtypes()
    with pytest.raises(bert_tf.InputError, match=r"metrics: loss, ndcg_at_10"):
        model.fit(table, validation_data=table, keep_best="pearson")
    history = model.fit(table, validation_data=table, keep_best="mrr", epochs=1, verbose=0).history
    assert history["val_mrr"] == [model.score(table)["mrr"]] and model.score(table)["passages"] == 13


def test_questions_and_answers_are_told_how_to_train_a_search_model(command):
    pd.DataFrame({"question": ROWS["query"], "answer": ROWS["positive"]}).to_csv("faq.csv", index=False)
    with pytest.raises(bert_tf.InputError, match='name their columns "query" and "positive"'):
        command(f"finetune --model {TINY} --train faq.csv --out run")
