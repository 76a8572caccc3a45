import itertools

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bert_tf
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source
from bert_tf.tasks.fitting import for_step
from bert_tf.training.feeding import calls
from tests.resources import shared, weights_of
from tests.training.replicas import replicas

TEXTS = [f"order {index} is late " * (1 + index % 4) for index in range(13)]
WORDS = [text.split() for text in TEXTS]
LABELS = {"labels": ["a", "b"]}
TASKS = {
    "classify": (bert_tf.TextClassifier, LABELS, TEXTS, [0, 1] * 6 + [0]),
    "tag": (bert_tf.TokenTagger, {"labels": ["O", "B-X"]}, WORDS, [["O", "B-X"] * (len(row) // 2) for row in WORDS]),
    "qa": (bert_tf.QuestionAnswerer, {}, [("What?", text) for text in TEXTS], ["is late"] * 13),
    "choice": (bert_tf.MultipleChoice, {}, {"context": TEXTS, "choices": [row[:5] for row in WORDS]}, [1] * 13),
    "embed": (bert_tf.TextEmbedder, {}, (TEXTS, TEXTS[::-1]), range(13)),
    "fill_mask": (bert_tf.MaskFiller, {}, TEXTS, None),
}


def packed_batches(model, x, y, batch_size, epochs):
    """Those that `fit` would take under XLA."""
    model.compile(jit_compile=True)
    model.prepare_for(data := model.predictor.labelled(x, y))
    batches = model.token_batches(data, batch_size, 0)
    steps = epochs * sum(1 for _ in batches)
    ready = calls(model, lambda _: for_step(model, batches.repeat()), range(steps), 0, [1] * steps)
    return [batch for [(batch, _)] in ready]


@pytest.mark.slow_except("classify")
@pytest.mark.parametrize(
    ("name", "count", "options"),
    [
        ("classify", 1, {"steps_per_execution": 2, "batch_size": 5}),
        ("tag", 2, {"accumulation_steps": 2, "steps_per_execution": 2, "epochs": 2}),
        ("qa", 1, {}),
        ("choice", 1, {"accumulation_steps": 3}),
        ("embed", 1, {}),
        ("fill_mask", 1, {}),
    ],
)
def test_packed_training_gives_the_weights_of_unpacked_training(small, name, count, options):
    model_type, task, x, y = TASKS[name]

    def run(count, xla):
        with replicas(count).scope():
            model = small(model_type, layers_deep=2, dropout=0.0, **task)
            model.compile(keras.optimizers.SGD(0.3))  # Unlike Adam, plain descent shows the size of a gradient.
        before = np.nan_to_num(weights_of(model))  # A threshold may be infinite.
        exact = {"batch_size": 13, "epochs": 1, "precision": "float32", "seed": 0, "verbose": 0}
        history = model.fit(x, y, xla=xla, **exact | options).history
        return np.nan_to_num(weights_of(model)) - before, history

    (expected, scores), (found, found_scores) = run(1, False), run(count, True)
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(found, expected, atol=2e-5)
    assert found_scores == {name: pytest.approx(values, rel=1e-4) for name, values in scores.items()}


@pytest.mark.parametrize(
    ("file", "task"),
    [("glue/SST-2/train.tsv", "classify"), ("glue/MRPC/train.tsv", "classify"), ("conll2003/eng.train", "tag")],
)
def test_real_data_fills_at_most_four_shapes(small, file, task):
    examples = list(itertools.islice(read_examples(task, Source(shared(f"data/{file}"))), 15_000))
    x, y = [example.texts for example in examples], [example.label for example in examples]
    model = small(TASKS[task][0], labels=sorted(set(itertools.chain(*y) if task == "tag" else y)))
    batches = packed_batches(model, x, y, 32, epochs=2)
    grids = [features["packing"].numpy() for features, _ in batches]
    assert sum((grid >= 0).sum() for grid in grids) / sum(grid.size for grid in grids) >= 0.85
    assert len({str(keras.tree.map_structure(lambda values: values.shape, batch)) for batch in batches}) <= 4


@pytest.fixture(scope="module")
def packer_model(tiny_tokenizer):
    config = bert_tf.BertConfig(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    task = bert_tf.TextClassifier.task_type.of(config, LABELS)
    return bert_tf.TextClassifier(bert_tf.BertEncoder(config), tiny_tokenizer, task)


@settings(max_examples=8)
@given(st.lists(st.integers(0, 140), min_size=1, max_size=30), st.integers(1, 12))
def test_every_token_lies_once_in_one_row_and_in_order(packer_model, lengths, batch_size):
    for features, _ in packed_batches(
        packer_model, ["a " * count for count in lengths], [0] * len(lengths), batch_size, 1
    ):
        mask, grid = features["padding_mask"].numpy(), features["packing"].numpy()
        for example, row in enumerate(mask):
            rows, columns = np.nonzero(grid // mask.shape[1] == example)
            assert len(set(rows)) == 1
            assert (grid[rows, columns] % mask.shape[1]).tolist() == np.flatnonzero(row).tolist()


def test_a_batch_wider_than_any_of_the_sample_still_fits(packer_model):
    packer_model.compile(jit_compile=True)
    data = packer_model.predictor.labelled(["a"] * 250 + ["a " * 100], [0] * 251)
    batches = for_step(packer_model, packer_model.token_batches(data, 1, None))
    *_, [((features, _), _)] = calls(packer_model, lambda _: batches, range(251), 0, [1] * 251)
    assert np.count_nonzero(features["packing"] >= 0) == 102


def test_a_run_that_resumes_packs_as_the_unbroken_one(packer_model):
    packer_model.compile(jit_compile=True)
    data = packer_model.predictor.labelled(["a " * count for count in range(0, 120, 3)], [0] * 40)
    batches = for_step(packer_model, packer_model.token_batches(data, 2, None))
    whole, resumed = (
        [batch[0]["packing"].numpy().tolist() for [(batch, _)] in calls(packer_model, batches.skip, range(20), *given)]
        for given in ((0, [1] * 20), (15, [1] * 5))
    )
    assert resumed == whole[15:]
