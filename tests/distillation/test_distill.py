import json
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import torch

import bert_tf
from bert_tf.cli.trials import smallest_student
from bert_tf.distillation import student_for
from bert_tf.distillation.loss import DistillationLoss, LossWeights
from bert_tf.modeling.layers import Dropout
from bert_tf.schema import TASKS
from bert_tf.tokenization.vocabulary import TokenizerConfig
from tests.checkpoints.families import their_class, write_family
from tests.resources import CASED, SAMPLE, TEXTS, TINY, assert_same, bert_tf_command, slow, weights_of

SHORT = ["Ada went to Paris", "It rains", "Bob Smith met Ada", "Nothing in Rome"]
TAGS = [["B-PER", "O", "O", "B-LOC"], ["O", "O"], ["B-PER", "I-PER", "O", "B-PER"], ["O", "O", "B-LOC"]]
QUICK = {"precision": "float32", "verbose": 0, "seed": 0}
# Settings, inputs, labels, and the output that must carry over.
CASES = {
    "multi_label": ({"labels": ["who", "where"]}, SHORT, [["who", "where"], [], ["who"], ["where"]], "count"),
    "regress": ({}, SHORT, [250.0, 90.0, 400.0, 120.0], "score"),
    "tag": ({"labels": ["O", "B-PER", "I-PER", "B-LOC"]}, [text.split() for text in SHORT], TAGS, "tags"),
    "qa": ({}, [("Who?", text) for text in SHORT], ["Ada", "It", "Bob Smith", "Nothing"], "answer"),
}


@pytest.mark.slow_except("regress")
@pytest.mark.parametrize("name", CASES)
def test_a_new_student_learns_each_task_from_labelled_and_unlabelled_rows(small, name):
    settings, x, y, output = CASES[name]
    teacher, student = (
        small(TASKS[name].model_type(), 2, 0.0, **settings),
        small(TASKS[name].model_type(), 1, 0.0, **settings),
    )
    teacher.fit(x, y, epochs=60, learning_rate=1e-2, **QUICK)
    before = weights_of(teacher)
    bert_tf.distill(teacher, student, x[:2], y[:2], x[2:], epochs=80, learning_rate=1e-2, **QUICK)
    np.testing.assert_array_equal(weights_of(teacher), before)
    found, expected = student.predict(x)[output], teacher.predict(x)[output]
    assert found == pytest.approx(expected, rel=0.1) if name == "regress" else found.tolist() == expected.tolist()


def loss_of(teacher, student, weights, sample, batch):
    student.compile()
    loss = DistillationLoss(teacher, student, weights)
    loss.prepare(None, student.task.labelled(*sample), 120, 0, 1)
    return float(loss.share(batch, None, loss.totals(batch), Dropout())[0])


def test_the_loss_is_hintons(trained, sample, small):
    student = small(bert_tf.TextClassifier, labels=trained.labels)
    features, targets = trained.tokenizer(sample[0][::20]), tf.constant([0, 1, 2, 3, 0, 1])
    weights = LossWeights(temperature=3, teacher_weight=0.75, hidden_weight=0)
    loss = loss_of(trained, student, weights, sample, (features, targets))

    own, taught = (torch.tensor(model(features).numpy()) for model in (student, trained))
    soft = torch.nn.functional.kl_div((own / 3).log_softmax(1), (taught / 3).softmax(1), reduction="batchmean")
    hard = torch.nn.functional.cross_entropy(own, torch.tensor(targets.numpy()).long())
    assert float(loss) == pytest.approx(float(0.75 * 9 * soft + 0.25 * hard), rel=1e-4)


@pytest.mark.slow
def test_hidden_states_add_nothing_to_the_loss_of_a_copy_of_the_teacher_but_do_to_anothers(trained, sample):
    def hidden_loss(blocks):
        student = student_for(trained, blocks)
        batch = next(iter(student.token_batches(student.task.labelled(*sample), 120, None)))
        both = [LossWeights(teacher_weight=1, hidden_weight=weight) for weight in (1, 0)]
        return np.subtract(*(loss_of(trained, student, weights, sample, batch) for weights in both))

    assert hidden_loss([1, 2]) == pytest.approx(0, abs=1e-3)
    assert hidden_loss([2, 1]) > 0.05


@pytest.mark.slow
def test_micro_batches_give_the_update_of_the_whole_batch(small):
    settings, x, y, _ = CASES["tag"]
    teacher, found = small(bert_tf.TokenTagger, 2, 0.0, **settings), []
    for parts in (1, 3):
        student = bert_tf.distill(teacher, [2], x, y, epochs=2, learning_rate=1e-3, accumulation_steps=parts, **QUICK)
        found.append(weights_of(student))
    np.testing.assert_allclose(*found, atol=1e-4)


@pytest.mark.slow
def test_a_teacher_that_is_asked_once_teaches_as_one_that_is_asked_at_each_step(small, monkeypatch, caplog):
    # The same words on either side of the cut between a pair's texts, a row that comes twice, and several lengths.
    x = [("a b", "c"), ("a", "b c"), ("a b", "c"), *((text, "why") for text in SHORT)]
    teacher, found = small(bert_tf.TextClassifier, 2, 0.0, labels=["no", "yes"]), {}
    caplog.set_level("INFO", "bert_tf")
    for limit in (2**20, 0):
        monkeypatch.setattr("bert_tf.distillation.loss.MAX_CACHE_BYTES", limit)
        caplog.clear()
        student = bert_tf.distill(teacher, [2], x, [0, 1, 0, 1, 1, 0, 0], epochs=3, batch_size=4, **QUICK)
        found["once, for all epochs" in caplog.text] = student.history.history["loss"]
    assert found[True] == pytest.approx(found[False], rel=1e-3)


def test_a_student_of_the_teachers_blocks_starts_as_their_copy(trained):
    assert_same(student_for(trained, "2").predict(TEXTS), trained.predict(TEXTS))
    for source, index in ((1, 0), ("2,", 1)):
        [block] = student_for(trained, source).encoder.blocks
        np.testing.assert_array_equal(block.expand.kernel, trained.encoder.blocks[index].expand.kernel)


def test_a_pretrained_student_may_keep_only_some_blocks(trained):
    [block] = student_for(trained, TINY, blocks=1).encoder.blocks
    np.testing.assert_array_equal(
        block.expand.kernel, bert_tf.BertEncoder.from_pretrained(TINY).blocks[0].expand.kernel
    )


@pytest.mark.parametrize("family", ["roberta", *slow("modernbert", "albert", "xlnet")])
def test_pruning_units_that_others_repeat_changes_nothing_and_transformers_loads_the_rest(family, sample, tmp_path):
    """Of 24 units, 18 are copies of two, and the last 6 go nowhere."""
    model = bert_tf.load(write_family(tmp_path / "whole", family, "ForSequenceClassification"))
    sources = np.array([*[0, 1] * 9, *range(18, 24)])
    for block in model.encoder.blocks:
        for weight in block.expand.weights:
            weight.assign(weight.numpy()[..., np.append(sources, sources + 24)[: weight.shape[-1]]])
        block.contract.kernel.assign(block.contract.kernel.numpy() * (np.arange(24) < 18)[:, None])
    with mock.patch("bert_tf.distillation.students._RIDGE", 1e-4):
        pruned = student_for(model, model, units=10, x=sample[0])
    tokens = model.tokenizer(["The parcel is late."])
    np.testing.assert_allclose(pruned(tokens), model(tokens), atol=0.002)
    pruned.save_pretrained(tmp_path / "pruned")
    peer = their_class(family, "ForSequenceClassification").from_pretrained(tmp_path / "pruned")
    inputs = {"input_ids": tokens["token_ids"], "token_type_ids": tokens["segment_ids"]}
    logits = peer(**{name: torch.tensor(ids.numpy()) for name, ids in inputs.items()}).logits.detach()
    np.testing.assert_allclose(pruned(tokens), logits, atol=1e-4)


@pytest.mark.slow
def test_a_student_of_another_vocabulary_learns_the_teachers_probabilities(trained, sample, small):
    tokenizer = bert_tf.Tokenizer.from_pretrained(CASED)
    student = bert_tf.TextClassifier(
        small(bert_tf.TextClassifier, 1, 0.0, labels=trained.labels).encoder, tokenizer, trained.task
    )
    wrong = sample[1][::-1]
    bert_tf.distill(trained, student, sample[0], wrong, teacher_weight=1, epochs=40, learning_rate=1e-2, **QUICK)
    assert np.mean(student.predict(sample[0])["label"] == trained.predict(sample[0])["label"]) > 0.95


def test_an_unfit_student_or_teacher_is_refused(trained, small):
    cased = bert_tf.Tokenizer(trained.tokenizer.vocabulary, TokenizerConfig(do_lower_case=False))
    tagger = small(bert_tf.TokenTagger, labels=["O", "B-PER"])
    with pytest.raises(bert_tf.InputError, match="same tokens"):
        bert_tf.distill(tagger, bert_tf.TokenTagger(tagger.encoder, cased, tagger.task), TEXTS)
    with pytest.raises(bert_tf.InputError, match="student's 512, not 513"):
        bert_tf.distill(trained, 1, TEXTS, units=513)
    for student, message in (
        (3, "from 1 to 2"),
        ([0], "numbered from 1"),
        (trained, "another model"),
    ):
        with pytest.raises(bert_tf.InputError, match=message):
            bert_tf.distill(trained, student, TEXTS)
    with pytest.raises(bert_tf.InputError, match="must be fine-tuned for one of"):
        bert_tf.distill(small(bert_tf.TextEmbedder), 1, TEXTS)


@pytest.mark.slow
def test_the_command_writes_a_model_folder_and_compares_the_two(trained, trained_folder, sample, tmp_path):
    (unlabelled := tmp_path / "more.txt").write_text("\n".join(text.upper() for text in sample[0][:40]))
    flags = ["--student=1", "--train", SAMPLE, "--dev", SAMPLE, "--unlabelled", unlabelled, "--learning_rate=1e-3"]
    flags += ["--text_column=text", "--units=256"]
    done = bert_tf_command("distill", "--teacher", trained_folder, *flags, "--out", tmp_path / "student")
    printed, student = json.loads(done.stdout), bert_tf.load(tmp_path / "student")
    assert printed["steps"] == 6 * (120 + 40) // 32
    assert printed["accuracy"] == printed["student"]["accuracy"] == student.score(*sample)["accuracy"] > 0.9
    assert printed["teacher"]["parameters"] == trained.count_params() > printed["student"]["parameters"]
    assert done.stderr.count("120 examples with 4 labels") == 2  # Once for --train and once for --dev.
    assert "examples_per_second" in done.stderr and len(student.encoder.blocks) == 1


def test_the_search_finds_the_least_work_that_is_good_enough_in_its_time():
    def share(blocks, units):
        return blocks * (4 * 384**2 + 2 * 384 * units) / (6 * 12 * 384**2)

    def search(least, minutes=60):
        """A student scores its share of the whole model's products, and the whole would train for ten minutes."""
        trials = mock.Mock(result=lambda _, train: ({"f1": (found := share(*train.args[0]))}, 600 * found))
        whole = bert_tf.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        return smallest_student(print, whole, "f1", least, minutes, trials)

    shares = [share(blocks, units) for blocks in range(1, 7) for units in (768, 1536)]
    for least in np.linspace(0, 1.1, 23):
        best, tried = search(least)
        assert share(*best) == min((each for each in shares if each >= least), default=1) and len(tried) <= 4
    best, tried = search(2, minutes=15)
    assert len(tried) == 2 and 10 * sum(share(*size) for size in tried) <= 15 and best == list(tried)[-1]


@pytest.mark.slow
def test_the_command_saves_the_student_that_its_search_chose(trained_folder, sample, command, tmp_path):
    flags = f"--teacher {trained_folder} --student 2 --train {SAMPLE} --dev {SAMPLE} --learning_rate 1e-3"
    [printed] = command(f"distill {flags} --max_loss 0.1 --out found")
    student = bert_tf.load("found")
    config = student.encoder.config
    assert (config.num_hidden_layers, config.intermediate_size) == (printed["blocks"], printed["units"]) == (1, 256)
    assert student.score(*sample)["accuracy"] == printed["accuracy"] >= printed["teacher"]["accuracy"] - 0.1
    assert len(printed["tried"]) == 2 and (tmp_path / "found/search.png").is_file()
    assert not list((tmp_path / "found/checkpoints").iterdir())
