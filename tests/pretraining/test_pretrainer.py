import numpy as np
import pytest
import scipy.special
import tensorflow as tf
import torch
import transformers

import bert_tf
from bert_tf.checkpoints.encoder import as_stored
from bert_tf.checkpoints.families import BERT
from bert_tf.modeling.layers import Dropout
from bert_tf.pretraining.batches import SplitCorpus, training_batches
from bert_tf.pretraining.objectives import AnchoredLoss
from tests.resources import TEXTS, UNCASED, shared


def first_batch(model, corpus):
    batches = training_batches(SplitCorpus(corpus), corpus.tokenizer, model.recipe, 0)
    return next(batch for batch in batches if np.max(batch[0]["example_ids"]) > 1)


def unpacked(features, **grids):
    """transformers' inputs, and more grids, with a row for each example."""
    examples = features["example_ids"].numpy()
    cells = [(row, ids == number) for row, ids in enumerate(examples) for number in range(1, ids.max() + 1)]
    grids |= {
        "input_ids": features["token_ids"],
        "token_type_ids": features["segment_ids"],
        "attention_mask": examples > 0,
    }
    return {
        name: torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(np.asarray(grid)[row][own]).long() for row, own in cells], True, -100 * (name == "labels")
        )
        for name, grid in grids.items()
    }


def masked_labels(features, targets):
    labels, real = np.full(features["token_ids"].shape, -100), targets["mlm"].numpy() >= 0
    labels[np.nonzero(real)[0], features["positions"][real]] = targets["mlm"][real]
    return labels


def loss_and_gradients(model, batch):
    with tf.GradientTape() as tape:
        loss, _ = model.step_loss().share(batch, None, model.step_loss().totals(batch), Dropout())
    weights = {name: weight for name, weight in model.named_weights().items() if weight.trainable}
    gradients = {name: tf.convert_to_tensor(values).numpy() for name, values in tape.gradient(loss, weights).items()}
    return float(loss), {
        name: gradients[name].T if weights[name].name == "kernel" else gradients[name] for name in weights
    }


@pytest.mark.parametrize(
    ("settings", "reference_type"),
    [
        ({}, transformers.BertForPreTraining),
        ({"sentence_task": "none", "mask_unit": "span"}, transformers.BertForMaskedLM),
        ({"objective": "left_to_right"}, transformers.BertLMHeadModel),
    ],
)
def test_a_packed_batch_has_the_loss_and_gradients_of_transformers_unpacked(
    pretrainer, corpus, tmp_path, settings, reference_type
):
    model = pretrainer(layers_deep=2, max_length=128, **settings)
    features, targets = batch = first_batch(model, corpus)
    model.save_pretrained(tmp_path)
    reference = reference_type.from_pretrained(tmp_path)
    inputs = unpacked(features, labels=features["token_ids"] if "lm" in targets else masked_labels(features, targets))
    if "nsp" in targets:
        inputs["next_sentence_label"] = torch.tensor(targets["nsp"][targets["nsp"] >= 0].numpy()).long()
    (expected := reference(**inputs).loss).backward()

    loss, gradients = loss_and_gradients(model, batch)
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert len(gradients) == len(list(reference.parameters()))
    for name, parameter in reference.named_parameters():
        np.testing.assert_allclose(gradients[BERT.own_name(name)], parameter.grad, atol=1e-5)


def test_electras_losses_are_those_of_transformers(pretrainer, corpus):
    model = pretrainer(objective="replaced", max_length=128)
    features, targets = batch = first_batch(model, corpus)
    stored = {name: torch.tensor(as_stored(weight)) for name, weight in model.named_weights().items()}

    def reference(kind, config, tensors):
        built = kind(
            transformers.ElectraConfig(
                **vars(config) | {"model_type": "electra", "embedding_size": 16, "layer_types": None}
            )
        ).eval()
        built.load_state_dict({name: tensors[name.removeprefix("electra.")] for name in built.state_dict()})
        return built

    renamed = {
        name.removeprefix("generator.").replace("cls.predictions.transform", "generator_predictions"): tensor
        for name, tensor in stored.items()
        if name.startswith("generator.")
    }
    tied = {
        "generator_lm_head.weight": stored["embeddings.word_embeddings.weight"],
        "generator_lm_head.bias": renamed["cls.predictions.bias"],
    }
    generator = reference(transformers.ElectraForMaskedLM, model.objective.generator.config, stored | renamed | tied)
    labels, draws = masked_labels(features, targets), np.zeros(features["token_ids"].shape)
    real = targets["mlm"].numpy() >= 0
    draws[np.nonzero(real)[0], features["positions"][real]] = features["draws"][real] * 2**24
    inputs = unpacked(features, labels=labels, draws=draws, true=np.maximum(targets["rtd"], 0))
    draws, true = inputs.pop("draws") / 2**24, inputs.pop("true")
    generated = generator(**inputs)
    samples = torch.searchsorted(generated.logits.softmax(-1).cumsum(-1), draws[..., None])[..., 0]
    shown = torch.where(inputs["labels"] >= 0, samples, true)
    discriminator = reference(transformers.ElectraForPreTraining, model.encoder.config, stored)
    detected = discriminator(**inputs | {"input_ids": shown, "labels": shown != true})
    assert loss_and_gradients(model, batch)[0] == pytest.approx((generated.loss + 50 * detected.loss).item(), abs=1e-4)


@pytest.mark.slow_except("lm_accuracy")
@pytest.mark.parametrize(
    ("settings", "metric"),
    [
        ({"sentence_task": "order", "mask_unit": "word", "optimizer": "lamb", "precision": "bfloat16"}, "sop_accuracy"),
        ({"objective": "left_to_right"}, "lm_accuracy"),
        ({"objective": "replaced"}, "rtd_accuracy"),
        ({"objective": "span_boundary"}, "sbo_accuracy"),
    ],
)
def test_each_objective_learns_goes_on_from_its_folder_and_classifies(pretrainer, corpus, tmp_path, settings, metric):
    model = pretrainer(**settings)
    history = model.fit(corpus, max_steps=30, verbose=False).history
    assert history["val_perplexity"][-1] < 0.9 * history["val_perplexity"][0]
    accuracy = history[f"val_{metric}"][-1]
    assert accuracy < 1 and (accuracy > 0 or metric == "sbo_accuracy")  # In 30 steps, only its loss falls.
    losses = history[metric.replace("accuracy", "loss")]
    assert metric == "sop_accuracy" or np.mean(losses[-5:]) < np.mean(losses[:5])  # Order takes longer to learn.
    model.save_pretrained(tmp_path)
    loaded = bert_tf.Pretrainer.from_pretrained(tmp_path)
    assert loaded.objective.target_names == model.objective.target_names
    trained = {name: weight.numpy() for name, weight in model.named_weights().items() if weight.trainable}
    np.testing.assert_equal({name: loaded.named_weights()[name].numpy() for name in trained}, trained)
    classifier = bert_tf.TextClassifier.from_pretrained(tmp_path, labels=["a", "b"])
    assert len(np.unique(classifier(classifier.tokenizer(TEXTS))[:, 0])) == len(TEXTS)


@pytest.mark.slow
def test_one_document_trains_with_a_warning_and_another_vocabulary_is_refused(
    pretrainer, corpus_file, tiny_tokenizer, tmp_path, caplog
):
    (tmp_path / "one.txt").write_text(corpus_file.read_text().replace("\n", " "))
    assert np.isfinite(pretrainer().fit(tmp_path / "one.txt", verbose=False).history["val_nsp_loss"][-1])
    assert "The corpus is one document" in caplog.text
    bert_tf.prepare(corpus_file, tmp_path / "other", tiny_tokenizer)
    with pytest.raises(bert_tf.InputError, match="another vocabulary"):
        pretrainer().fit(tmp_path / "other")


@pytest.mark.slow
def test_bert_base_knows_our_wikipedia_examples():
    scores = bert_tf.Pretrainer.from_pretrained(UNCASED).evaluate(shared("data/wikipedia-en/wiki_00"), 16_384)
    assert scores["nsp_accuracy"] > 0.95
    assert scores["mlm_accuracy"] > 0.55


def test_the_span_boundary_loss_is_the_papers_formula(pretrainer, corpus):
    model = pretrainer(objective="span_boundary", max_length=64)
    features, targets = batch = first_batch(model, corpus)
    for name, weight in model.objective.heads()["span-boundary"].items():
        weight.assign(np.random.default_rng(len(name)).normal(0, 0.3, weight.shape))
    own = {name.removeprefix("span_boundary."): weight.numpy() for name, weight in model.named_weights().items()}
    states = model.encoder({name: grid for name, grid in features.items() if name != "positions"})["sequence_output"]

    def layer(values, dense, norm):
        values = values @ own[f"{dense}.weight"] + own[f"{dense}.bias"]
        values = values * scipy.special.ndtr(values)
        return (values - values.mean()) / values.std() * own[f"{norm}.weight"] + own[f"{norm}.bias"]

    losses, lengths = [], set()
    for x, labels in zip(states.numpy(), masked_labels(features, targets), strict=True):
        for s, after in np.flatnonzero(np.diff(labels >= 0, prepend=False, append=False)).reshape(-1, 2):
            lengths.add(after - s)
            for i in range(s, after):
                h = layer(np.concatenate([x[s - 1], x[after], own["places.weight"][i - s]]), "dense", "norm")
                logits = own["embeddings.word_embeddings.weight"] @ layer(h, "second_dense", "second_norm")
                losses.append(-scipy.special.log_softmax(logits + own["bias"])[labels[i]])
    total, outputs = model.step_loss().share(batch, None, model.step_loss().totals(batch), Dropout())
    assert max(lengths) > 2
    assert float(total) - outputs["mlm"].numpy()[:, 0].sum() / len(losses) == pytest.approx(np.mean(losses), abs=1e-4)


def test_the_anchor_is_the_outputs_relative_distance_from_the_start_on_unmasked_text(pretrainer, corpus):
    model = pretrainer(sentence_task="none")
    features, targets = batch = first_batch(model, corpus)
    labels = masked_labels(features, targets)
    text = {name: grid for name, grid in features.items() if name != "positions"}
    text["token_ids"] = tf.where(labels >= 0, labels.astype("int32"), features["token_ids"])
    anchored, start = AnchoredLoss(model, 7.0), model.encoder(text)["sequence_output"][text["padding_mask"]].numpy()
    model.encoder.embeddings.token.table.assign(model.encoder.token_table() * 2)
    now = model.encoder(text)["sequence_output"][text["padding_mask"]].numpy()
    both = [float(loss.share(batch, None, loss.totals(batch), Dropout())[0]) for loss in (anchored, model.step_loss())]
    assert both[0] - both[1] == pytest.approx(7 * np.mean(((now - start) ** 2).sum(1) / (start**2).sum(1)), rel=1e-3)
