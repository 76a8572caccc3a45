import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import bert_tf
from bert_tf.checkpoints.architectures import Family
from bert_tf.checkpoints.encoder import encoder_weights
from bert_tf.checkpoints.families import FAMILIES
from bert_tf.modeling.config import Parts
from bert_tf.modeling.layers import Dropout
from bert_tf.modeling.positions import POSITIONS, LearnedPositions
from bert_tf.schema.classify import Classification
from tests.resources import TEXTS, TINY, UNCASED


@pytest.fixture(scope="module")
def encoder():
    return bert_tf.BertEncoder.from_pretrained(TINY)


@pytest.fixture(scope="module")
def inputs():
    features = bert_tf.Tokenizer.from_pretrained(TINY)(TEXTS, TEXTS[::-1])
    return {name: features[name].numpy() for name in ("token_ids", "segment_ids", "padding_mask")}


def run_transformers(model, inputs):
    ids, segments, mask = (torch.tensor(values).long() for values in inputs.values())
    return model(input_ids=ids, token_type_ids=segments, attention_mask=mask)


@pytest.mark.slow
@pytest.mark.parametrize("name", [TINY, UNCASED])
def test_hidden_states_match_transformers(name, inputs):
    expected = run_transformers(transformers.BertModel.from_pretrained(name), inputs)
    found = bert_tf.BertEncoder.from_pretrained(name)(inputs)
    hidden = expected.last_hidden_state.detach().numpy() * inputs["padding_mask"][..., None]
    np.testing.assert_allclose(found["sequence_output"], hidden, atol=1e-4, rtol=0)
    np.testing.assert_allclose(found["pooled_output"], expected.pooler_output.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("training", [False, True])
def test_gradients_match_transformers(encoder, inputs, training, monkeypatch):
    monkeypatch.setattr(Dropout, "__call__", lambda self, values, rate: values)
    reference = transformers.BertModel.from_pretrained(TINY)
    run_transformers(reference, inputs).pooler_output.square().mean().backward()
    with tf.GradientTape() as tape:
        outputs = encoder({**inputs, "positions": np.zeros((len(TEXTS), 1), "int32")}, training=training)
        loss = tf.reduce_mean(outputs["pooled_output"] ** 2)
    weights = encoder_weights(encoder)
    gradients = tape.gradient(loss, weights)
    assert len(weights) == len(list(reference.parameters()))
    for name, parameter in reference.named_parameters():
        found = tf.convert_to_tensor(gradients[name]).numpy()
        np.testing.assert_allclose(found.T if weights[name].name == "kernel" else found, parameter.grad, atol=1e-5)


@pytest.mark.parametrize(
    ("size", "millions"),
    [("tiny", 4.4), ("mini", 11.2), ("small", 28.8), ("medium", 41.4), ("base", 109.5), ("large", 335.1)],
)
def test_parameter_counts_are_those_of_transformers(size, millions):
    config = bert_tf.BertConfig.from_size(size)
    count = bert_tf.BertEncoder(config, randomize=False).count_params()
    with torch.device("meta"):
        expected = transformers.BertModel(transformers.BertConfig(**config.stated())).num_parameters()
    assert count == expected
    assert round(count / 1e6, 1) == millions


def test_dense_layers_see_no_padding_and_the_last_block_only_what_is_read(encoder, inputs, monkeypatch):
    rows = []
    matmul = tf.matmul

    def spy(left, right, **kwargs):
        if len(left.shape) == 2:
            rows.append(left.shape[0])
        return matmul(left, right, **kwargs)

    monkeypatch.setattr(tf, "matmul", spy)
    encoder({**inputs, "positions": np.zeros((len(TEXTS), 1), "int32")}, training=True)
    real, read = inputs["padding_mask"].sum(), len(TEXTS)
    # The first block's six products; query, key and value of the last; its other three; the pooler.
    assert rows == [real] * 6 + [read, real, real] + [read] * 3 + [read]


def test_the_static_layout_under_xla_gives_the_same_outputs(encoder, inputs):
    compiled = tf.function(encoder, jit_compile=True)
    assert "Where" not in {op.type for op in compiled.get_concrete_function(inputs).graph.get_operations()}
    for name, expected in encoder(inputs).items():
        np.testing.assert_allclose(compiled(inputs)[name], expected, atol=2e-5)


@settings(max_examples=15)
@given(lengths=st.lists(st.integers(1, 9), min_size=1, max_size=4), spare=st.integers(0, 3), data=st.data())
def test_packed_examples_equal_the_same_examples_alone(encoder, lengths, spare, data):
    examples = [data.draw(st.lists(st.integers(1, 30000), min_size=size, max_size=size)) for size in lengths]
    example_ids = np.repeat([*range(1, len(lengths) + 1), 0], [*lengths, spare])[None]
    token_ids = np.concatenate([*examples, np.zeros(spare, int)])[None]
    row = {"token_ids": token_ids, "padding_mask": example_ids > 0, "example_ids": example_ids}
    alone = [
        encoder({"token_ids": np.array([ids]), "padding_mask": np.ones((1, len(ids)), bool)})["sequence_output"][0]
        for ids in examples
    ]
    np.testing.assert_allclose(encoder(row)["sequence_output"][0, : sum(lengths)], np.concatenate(alone), atol=5e-5)
    firsts = encoder({**row, "positions": np.cumsum([0, *lengths[:-1]])[None]})["sequence_output"][0]
    np.testing.assert_allclose(firsts, [hidden[0] for hidden in alone], atol=5e-5)


def test_chosen_positions_equal_those_of_the_whole_output(encoder, inputs):
    positions = np.array([[0, 2, 1]] * len(TEXTS))
    chosen = encoder({**inputs, "positions": positions})["sequence_output"]
    np.testing.assert_allclose(chosen, encoder(inputs)["sequence_output"].numpy()[:, [0, 2, 1]], atol=2e-5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_any_mask_means_what_it_means_in_transformers(encoder, jit_compile):
    mask = np.array([[0, 0, 1, 1], [0, 0, 0, 0], [1, 0, 1, 1]], "int32")
    inputs = {"token_ids": np.array([[101, 2023, 2003, 102]] * 3), "segment_ids": mask * 0, "padding_mask": mask}
    expected = run_transformers(transformers.BertModel.from_pretrained(TINY), inputs).last_hidden_state.detach().numpy()
    found = tf.function(encoder, jit_compile=jit_compile)(inputs)["sequence_output"]
    np.testing.assert_allclose(found, expected * mask[..., None], atol=1e-4)


def test_a_mixed_precision_encoder_stays_close_to_float32(encoder, inputs):
    found = bert_tf.BertEncoder.from_pretrained(TINY, dtype="mixed_bfloat16")(inputs)["sequence_output"]
    assert found.dtype == tf.bfloat16
    assert 0 < np.abs(found.numpy().astype("float32") - encoder(inputs)["sequence_output"]).mean() < 0.02


def test_rows_longer_than_the_position_table_are_refused(encoder):
    with pytest.raises(ValueError, match="only 512 positions"):
        encoder({"token_ids": np.ones((1, 513), int), "padding_mask": np.ones((1, 513), bool)})


def test_dropout_follows_its_seed_and_keeps_the_mean():
    ones = tf.ones([200, 200])
    dropout = Dropout(tf.constant([1, 7]))
    first, second = dropout(ones, 0.1).numpy(), dropout(ones, 0.1).numpy()
    assert (first == 0).mean() == pytest.approx(0.1, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.01)
    assert (first == Dropout(tf.constant([1, 7]))(ones, 0.1)).numpy().all()
    assert (first != second).any()
    assert (first != Dropout(tf.constant([1, 8]))(ones, 0.1)).numpy().any()


def test_dropped_cells_are_spread_like_independent_draws():
    dropped = Dropout(tf.constant([3, 0]))(tf.ones([1000, 1000]), 0.1).numpy() == 0
    for axis in (0, 1):
        assert dropped.sum(axis).var() == pytest.approx(1000 * 0.1 * 0.9, rel=0.15)
        assert (dropped & np.roll(dropped, 1, axis)).mean() == pytest.approx(0.1**2, rel=0.05)
    squares = dropped[1:, 1:] & dropped[:-1, 1:] & dropped[1:, :-1] & dropped[:-1, :-1]
    assert squares.mean() == pytest.approx(0.1**4, rel=0.35)


@pytest.mark.slow
def test_the_encoder_trains_and_reloads_inside_a_users_functional_model(inputs, tmp_path):
    symbols = {name: keras.Input((None,), dtype=str(values.dtype), name=name) for name, values in inputs.items()}
    encoder = bert_tf.BertEncoder.from_pretrained(TINY)
    model = keras.Model(symbols, keras.layers.Dense(1)(encoder(symbols)["pooled_output"]))
    before = encoder.blocks[0].query.kernel.numpy()
    model.compile(keras.optimizers.Adam(1e-3), "mse")
    model.fit(inputs, np.arange(len(TEXTS), dtype="float32"), verbose=0)
    assert (encoder.blocks[0].query.kernel.numpy() != before).any()
    assert (model(inputs, training=True) != model(inputs, training=True)).numpy().any()

    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.models.load_model(tmp_path / "model.keras")(inputs), model(inputs))


class Distances(LearnedPositions):
    """Like ALiBi: no table, and a score falls with the distance between its query and its key."""

    has_table = False

    def scores(self, query, key, pattern, own):
        return super().scores(query, key, pattern, own) - tf.cast(abs(pattern.distances), tf.float32)[:, None]


def test_a_family_is_one_record_and_may_swap_the_parts_of_a_block(tiny_tokenizer, monkeypatch, tmp_path):
    monkeypatch.setitem(POSITIONS, "distances", Distances)
    parts = Parts(feed_forward="gated", positions="distances")
    monkeypatch.setitem(FAMILIES, "toy", Family(model_type="toy", class_prefix="Bert", parts=parts))
    encoder = bert_tf.BertEncoder(bert_tf.BertConfig(30522, 16, 2, 2, 32, initializer_range=0.3, model_type="toy"))
    model = bert_tf.TextClassifier(encoder, tiny_tokenizer, Classification(labels=["a", "b"]))
    features = tiny_tokenizer(["a b c", "b a c"])
    assert np.abs(np.diff(model(features), axis=0)).max() > 1e-3  # The order counts, though no table says so.
    model.save_pretrained(tmp_path)
    np.testing.assert_array_equal(bert_tf.load(tmp_path)(features), model(features))
