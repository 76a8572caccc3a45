"""Keras's stock callbacks. All tasks train through one loop, so the slow tests only repeat these on the others."""

import csv

import keras
import numpy as np
import pytest
import tensorflow as tf

from bert_tf.schema import TASKS
from tests.resources import assert_same, slow, weights_of
from tests.tasks.test_every_task import CASES, SHORT, Case

ALL = {"classify": Case({"labels": ["a", "b"]}, SHORT, ["a", "b", "a", "b"], "accuracy")} | CASES
RUN = {"epochs": 4, "batch_size": 2, "learning_rate": 0.01, "seed": 0, "precision": "float32", "verbose": 0}


class Interruption(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs):
        if epoch == 2:
            raise InterruptedError


@pytest.fixture(params=["classify", *slow(*(name for name in CASES if CASES[name].x))])
def task(request, small):
    """Makes a model, and trains one."""
    case = ALL[request.param]

    def fit(model, *callbacks, validates=False):
        data = (case.x, case.y) if case.y else (case.x,)
        calibrate = {"calibrate": False} if model.adapts_defaults else {}
        return model.fit(*data, validation_data=data if validates else None, callbacks=callbacks, **RUN, **calibrate)

    return lambda: small(TASKS[request.param].model_type(), **case.settings), fit, case


def test_the_loggers_checkpoints_and_a_scheduler_follow_each_epoch(task, tmp_path):
    make, fit, case = task
    rates, seen = [0.01, 0.0, 0.002, 0.001], []
    history = fit(
        model := make(),
        keras.callbacks.LearningRateScheduler(lambda epoch: rates[epoch]),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(weights_of(model))),
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.weights.h5", save_weights_only=True),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path / "board", histogram_freq=4),
        validates=True,
    ).history
    assert history["learning_rate"] == pytest.approx(rates)
    assert [np.array_equal(*seen[epoch : epoch + 2]) for epoch in range(3)] == [True, False, False]
    best = keras.models.load_model(tmp_path / "best.keras")
    np.testing.assert_array_equal(weights_of(best), seen[np.argmin(history["val_loss"])])
    best.load_weights(tmp_path / "4.weights.h5")
    assert_same(best.predict(case.hard), model.predict(case.hard))
    with (tmp_path / "log.csv").open() as file:
        assert [float(row["val_loss"]) for row in csv.DictReader(file)] == pytest.approx(history["val_loss"])
    for part, name in (("train", "loss"), ("validation", "val_loss")):
        records = tf.data.TFRecordDataset(tf.io.gfile.glob(f"{tmp_path}/board/{part}/*")).as_numpy_iterator()
        values = [value for record in records for value in tf.compat.v1.Event.FromString(record).summary.value]
        assert [tf.make_ndarray(each.tensor) for each in values if each.tag == "epoch_loss"] == pytest.approx(
            history[name]
        )


def test_a_plateau_lowers_the_rate_and_then_stops_the_run_with_its_best_weights(task):
    make, fit, _ = task
    never, seen = {"monitor": "loss", "min_delta": 1e30}, []
    history = fit(
        model := make(),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(weights_of(model))),
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, **never),
        keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True, **never),
    ).history
    assert history["learning_rate"] == pytest.approx([0.01, 0.01, 0.005])
    np.testing.assert_array_equal(weights_of(model), seen[0])


@pytest.mark.slow
def test_backup_and_restore_ends_with_the_weights_of_a_whole_run(task, tmp_path):
    make, fit, _ = task
    fit(whole := make())
    with pytest.raises(InterruptedError):
        fit(make(), keras.callbacks.BackupAndRestore(tmp_path / "backup"), Interruption())
    resumed = make()
    assert fit(resumed, keras.callbacks.BackupAndRestore(tmp_path / "backup")).epoch == [2, 3]
    np.testing.assert_allclose(weights_of(resumed), weights_of(whole), atol=1e-6)
