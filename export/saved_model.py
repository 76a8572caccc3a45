"""Writes a versioned SavedModel for stock TF Serving."""

import errno
from pathlib import Path

import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from bert_tf.checkpoints.graph_model import EXTRA_ASSETS, WARMUP_FILE, list_versions
from bert_tf.checkpoints.versions import write_stamp
from bert_tf.errors import InputError
from bert_tf.staging import staging_folder
from bert_tf.tasks.task_model import TaskModel, input_specs, trace

from .signatures import Signature, signatures
from .verification import verify_export


def export_saved_model(model: TaskModel, base_path: Path) -> Path:
    """Write the next version under `base_path`. A server that polls it sees the version only once it is checked."""
    base_path = base_path.expanduser()
    if (base_path / "saved_model.pb").exists():
        raise InputError(f"{base_path} is one version of an export; give the folder above it")
    settings = model.settings() | model.task.fixed_settings()
    entry_points = signatures(model, settings)
    with staging_folder(beside=base_path) as staged:
        # Only the variables are tracked. With the Keras model too, they and its optimizer's would be stored again.
        root = tf.Module()
        functions = {
            name: trace(function, input_specs(samples[0])) for name, (function, samples) in entry_points.items()
        }
        used = {variable.ref() for function in functions.values() for variable in function.variables}
        copies = [copy for weight in model.weights for copy in model.strategy.experimental_local_results(weight.value)]
        root.weights = [copy for copy in copies if copy.ref() in used]  # Of a mirrored weight, the first replica's.
        tf.saved_model.save(
            root, str(staged), functions, tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        )

        (staged / EXTRA_ASSETS).mkdir()
        write_stamp(staged / EXTRA_ASSETS, settings)
        _write_warmup(staged / WARMUP_FILE, entry_points)
        verify_export(staged, entry_points)
        return _publish(staged, base_path)


def _write_warmup(path: Path, entry_points: dict[str, Signature]) -> None:
    with tf.io.TFRecordWriter(str(path)) as writer:
        for name, signature in entry_points.items():
            for sample in signature.samples:
                log = prediction_log_pb2.PredictionLog()
                log.predict_log.request.model_spec.signature_name = name
                for key, values in sample.items():
                    log.predict_log.request.inputs[key].CopyFrom(tf.make_tensor_proto(values))
                writer.write(log.SerializeToString())


def _publish(staged: Path, base_path: Path) -> Path:
    while True:
        try:
            return staged.rename(base_path / str(max(list_versions(base_path), default=0) + 1))
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):  # Another export took the number first.
                raise
