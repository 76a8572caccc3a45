import os
import signal

import keras
import numpy as np
import pytest

import bert_tf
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
            "bert_tf.formats.Format.write", lambda _, folder, settings: "step" in settings and kill()
        )  # During the save of step 9.
        run(tmp_path)
    assert (tmp_path / "step-00000009").is_dir()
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


def test_other_settings_are_refused_and_a_damaged_checkpoint_gives_way(fine_tune, tmp_path):
    expected = weights_of(fine_tune(tmp_path))
    with pytest.raises(bert_tf.InputError, match=r"learning_rate was 0\.01, now 0\.001"):
        fine_tune(tmp_path, learning_rate=1e-3)
    with pytest.raises(bert_tf.InputError, match="the data's checksum was"):
        fine_tune(tmp_path, LABELS[::-1])
    next(tmp_path.glob("step-00000016/state.data*")).write_bytes(b"")
    resumed = fine_tune(tmp_path)
    assert resumed.resumed_from_step == 12
    np.testing.assert_array_equal(weights_of(resumed), expected)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(fine_tune, tmp_path):
    with pytest.raises(bert_tf.InputError, match=r"at step 5.*last good checkpoint is .*step-00000004"):
        fine_tune(tmp_path, sample_weight=[1] * 9 + [np.inf], shuffle=False)
    assert [folder.name for folder in tmp_path.iterdir()] == ["step-00000004"]
