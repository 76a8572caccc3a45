import json
import os
import shutil
import signal

import keras
import numpy as np
import pytest

import bert_tf
from bert_tf.schema.classify import Classification
from bert_tf.training.resume import Checkpoints
from tests.resources import weights_of

TEXTS = [f"order {index} is late" for index in range(10)]
LABELS = [0, 1] * 5


class Killed(Exception):
    pass


class AfterStep(keras.callbacks.Callback):
    def __init__(self, step, action):
        super().__init__()
        self.step, self.action = step, action

    def on_train_batch_end(self, batch, logs=None):
        if self.model.optimizer.iterations.numpy() == self.step:
            self.action()


def kill():
    raise Killed


@pytest.mark.slow
def test_pretraining_that_is_killed_twice_ends_with_the_weights_of_an_unbroken_run(
    pretrainer, corpus, tmp_path, monkeypatch
):
    def run(folder, callbacks=None):
        model = pretrainer(dropout=0.1, max_steps=20, checkpoint_steps=3, short_length=16, long_fraction=0.5)
        model.fit(corpus, checkpoint_folder=folder, callbacks=callbacks, verbose=False)
        return model

    with pytest.raises(Killed):
        run(tmp_path, AfterStep(7, kill))
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(
            "bert_tf.schema.formats.Format.write", lambda _, folder, settings: "step" in settings and kill()
        )  # During the save of step 9.
        run(tmp_path)
    assert sorted(folder.name for folder in tmp_path.iterdir()) == ["step-00000003", "step-00000006"]
    (tmp_path / ".partial-step-00000010").mkdir()  # As SIGKILL would leave it.
    resumed = run(tmp_path)
    assert resumed.resumed_from_step == 6
    np.testing.assert_array_equal(weights_of(resumed), weights_of(run("ram://unbroken")))
    assert sorted(folder.name for folder in tmp_path.iterdir()) == ["step-00000015", "step-00000018"]
    assert bert_tf.load(tmp_path / "step-00000018").task.name == "fill_mask"


@pytest.fixture
def fine_tune(small):
    def run(folder, labels=LABELS, **settings):
        model = small(bert_tf.TextClassifier, labels=["a", "b"])
        recipe = {"epochs": 4, "batch_size": 2, "learning_rate": 1e-2, "checkpoint_steps": 4, "verbose": 0}
        model.fit(TEXTS, labels, checkpoint_folder=folder, **recipe | settings)
        return model

    return run


def test_sigterm_saves_and_fine_tuning_resumes_in_mid_epoch_with_its_best_epoch(fine_tune, tmp_path):
    # The dev labels are wrong, so an early epoch is best.
    settings = {"validation_data": (TEXTS, [1] * 10), "keep_best": "loss", "labels": [0] * 9 + [1], "lora_rank": 2}
    with pytest.raises(SystemExit, match="143"):
        fine_tune(tmp_path, callbacks=AfterStep(7, lambda: os.kill(os.getpid(), signal.SIGTERM)), **settings)
    resumed, unbroken = fine_tune(tmp_path, **settings), fine_tune(None, seed=0, **settings)
    assert resumed.resumed_from_step == 7
    assert resumed.history.history["val_loss"] == unbroken.history.history["val_loss"][1:]
    assert np.argmin(unbroken.history.history["val_loss"]) == 0
    np.testing.assert_array_equal(weights_of(resumed), weights_of(unbroken))


RECIPE = {"epochs": 2, "batch_size": 2, "learning_rate": 1e-2, "checkpoint_steps": 4, "verbose": 0}
DEV = {"validation_data": (TEXTS, LABELS), "keep_best": "loss"}


@pytest.fixture(scope="module")
def begun(tiny_tokenizer, tmp_path_factory):
    """A stored model, the checkpoints of steps 4 and 8 of a run that began with it, and the run's last weights."""
    root = tmp_path_factory.mktemp("begun")
    keras.utils.set_random_seed(0)
    encoder = bert_tf.BertEncoder(bert_tf.BertConfig(30522, 8, 1, 2, 8))
    bert_tf.TextClassifier(encoder, tiny_tokenizer, Classification(labels=["a", "b"])).save_pretrained(root / "base")
    model = bert_tf.load(root / "base")
    model.fit(TEXTS, LABELS, checkpoint_folder=root / "run", **RECIPE | DEV)
    return root, weights_of(model)


@pytest.fixture
def run_folder(begun, tmp_path):
    return shutil.copytree(begun[0] / "run", tmp_path / "run")


def resume(begun, folder, model=None, **changes):
    model = model or bert_tf.load(begun[0] / "base")
    model.fit(**{"x": TEXTS, "y": LABELS, "checkpoint_folder": folder} | RECIPE | DEV | changes)
    return model


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"learning_rate": 1e-3}, r"\(learning_rate was 0\.01, now 0\.001\)"),
        ({"class_weight": {"b": 3}}, r"\(class_weight was None, now .*\[1, 3\.0\]"),
        ({"sample_weight": range(10)}, "of the sample weights was"),
        ({"y": LABELS[::-1], "steps_per_epoch": 5}, "of the labels was"),
        ({"x": TEXTS[::-1]}, "of the texts was"),
        ({"validation_data": (TEXTS, LABELS[::-1])}, r"\(the dev data's checksum was"),
    ],
)
def test_other_settings_or_data_are_refused_with_what_differs(begun, run_folder, changes, difference):
    with pytest.raises(bert_tf.InputError, match=difference):
        resume(begun, run_folder, **changes)


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (lambda model: model.encoder.blocks[0].key.bias.assign_add([1e-3] * 8), "checksum of the model's weights"),
        (lambda model: model.classifier.bias.assign_add([1e-3, 0]), "checksum of the model's weights"),
        (lambda model: model.compile(loss="hinge"), "the compiled loss.kind was .*, now hinge"),
        (lambda model: setattr(model.encoder, "trainable", False), "it trained other weights"),
    ],
)
def test_a_model_that_has_changed_under_its_name_is_refused(begun, run_folder, change, difference):
    change(model := bert_tf.load(begun[0] / "base"))
    with pytest.raises(bert_tf.InputError, match=difference):
        resume(begun, run_folder, model)


@pytest.mark.slow
def test_a_teacher_whose_weights_have_changed_is_refused(begun, tmp_path):
    options = RECIPE | {"checkpoint_folder": tmp_path, "epochs": 1}
    teacher = bert_tf.load(begun[0] / "base")
    bert_tf.distill(teacher, begun[0] / "base", TEXTS, LABELS, **options)
    teacher.classifier.bias.assign_add([1e-3, 0])
    with pytest.raises(bert_tf.InputError, match=r"\(the checksum of the teacher's weights was"):
        bert_tf.distill(teacher, begun[0] / "base", TEXTS, LABELS, **options)


@pytest.mark.slow
def test_the_same_call_on_a_model_that_was_interrupted_resumes(begun, tmp_path):
    model = bert_tf.load(begun[0] / "base")
    with pytest.raises(Killed):
        resume(begun, tmp_path, model, callbacks=AfterStep(6, kill))
    assert resume(begun, tmp_path, model).resumed_from_step == 4
    np.testing.assert_array_equal(weights_of(model), begun[1])


@pytest.mark.parametrize("name", ["state.json", "state.index", "state.data-00000-of-00001"])
@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda _: b"{}", lambda data: data[:-9], lambda data: data[:40] + b"\xff" + data[41:]]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run_folder, name, damage):
    file = run_folder / "step-00000008" / name
    file.write_bytes(damage(file.read_bytes()))
    assert Checkpoints(run_folder, 4, {}).read_newest().step == 4


@pytest.mark.slow
def test_a_run_resumes_past_an_empty_state_file_and_with_fields_that_its_checkpoint_lacks(begun, run_folder):
    (run_folder / "step-00000008/state.json").write_text("")
    state = json.loads((file := run_folder / "step-00000004/state.json").read_text())
    del state["checksums"], state["settings"]["sizes"]["is_decoder"], state["settings"]["lora_rank"]
    file.write_text(json.dumps(state))
    model = resume(begun, run_folder)
    assert model.resumed_from_step == 4
    np.testing.assert_array_equal(weights_of(model), begun[1])


def test_a_later_releases_checkpoint_is_not_taken_for_a_damaged_one(run_folder):
    file = run_folder / "step-00000008/state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(bert_tf.InputError, match="upgrade bert-tf"):
        Checkpoints(run_folder, 4, {}).read_newest()


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(fine_tune, tmp_path):
    with pytest.raises(bert_tf.InputError, match=r"at step 5.*last good checkpoint is .*step-00000004"):
        fine_tune(tmp_path, sample_weight=[1] * 9 + [np.inf], shuffle=False)
    assert [folder.name for folder in tmp_path.iterdir()] == ["step-00000004"]
