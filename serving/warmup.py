"""Replays the requests that a version carries, so that its first caller does not pay for setting the graph up."""

import itertools

import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from bert_tf.checkpoints.graph_model import WARMUP_FILE
from bert_tf.errors import InputError

from . import calls
from .servable import Servable

_MAX_RECORDS = 1000


def warm_up(servable: Servable) -> None:
    if not servable.settings.enable_model_warmup or not (file := servable.folder / WARMUP_FILE).is_file():
        return
    records = list(itertools.islice(tf.data.TFRecordDataset(str(file)).as_numpy_iterator(), _MAX_RECORDS + 1))
    if len(records) > _MAX_RECORDS:
        raise InputError(f"{file} has more than {_MAX_RECORDS} records")
    for record in records:
        log = prediction_log_pb2.PredictionLog.FromString(record)
        for call in _calls(servable, log) * max(servable.settings.num_request_iterations_for_warmup, 1):
            call.respond(servable.run(call.signature, call.inputs))


def _calls(servable: Servable, log: prediction_log_pb2.PredictionLog) -> list[calls.Call]:
    match log.WhichOneof("log_type"):
        case "predict_log":
            return [calls.predict(servable, log.predict_log.request)]
        case "classify_log":
            return [calls.classify(servable, log.classify_log.request)]
        case "regress_log":
            return [calls.regress(servable, log.regress_log.request)]
        case "multi_inference_log":
            for task in log.multi_inference_log.request.tasks:  # Whoever wrote it could not know the served name.
                task.model_spec.name = servable.name
            return calls.multi_inference(servable, log.multi_inference_log.request)
        case other:
            raise InputError(f"a warm-up record is a {other}, which cannot be replayed")
