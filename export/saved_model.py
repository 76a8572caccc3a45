"""Writes a versioned SavedModel for stock TF Serving."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

from bert_tf import storage
from bert_tf.errors import InputError, log
from bert_tf.hardware import BFLOAT16_FEATURES, INT8_FEATURES, cpu_has
from bert_tf.runtime.saved_model import fuse_kernels, open_saved_model
from bert_tf.schema import formats
from bert_tf.schema.exporting import ExportOptions
from bert_tf.schema.formats import WARMUP_FILE
from bert_tf.schema.inputs import Arrays
from bert_tf.schema.task import DEFAULT_SIGNATURE, SETTINGS_SIGNATURE
from bert_tf.tasks.model import TaskModel, input_specs, trace

from .checks import AccuracyCheck, verify_export
from .precision import LayerPrecision, int8_layers
from .signatures import Functions, Signature, settings_signature, short_requests, signatures


@contextlib.contextmanager
def next_version(base_path: str) -> Iterator[tuple[str, Path]]:
    """Exports to one base path take turns, so each gets a number of its own."""
    with storage.locked(base_path, wait=True):
        if (kind := formats.kind_of(base_path)) == formats.Kind.SAVED_MODEL:
            raise InputError(f"{base_path} is one version of an export; give the folder above it")
        if kind not in (None, formats.Kind.VERSIONS):
            raise InputError(f"{base_path} holds {kind}; give another folder")
        folder = storage.join(base_path, str(max(formats.versions(base_path), default=0) + 1))
        with storage.replaced(folder, "saved_model.pb") as staged:
            yield folder, staged


def write_saved_model(
    model: TaskModel,
    folder: Path,
    options: ExportOptions,
    data: AccuracyCheck | None,
    functions: Functions | None = None,
    helpers: Sequence[TaskModel] = (),
) -> None:
    """`functions` take the place of the model's signatures, and may call the `helpers` too."""
    precision, fused = options.precision, options.fused
    settings = model.settings() | {"precision": precision} | ({"fused": True} if fused else {})
    entry_points = signatures(model, True, functions) | {SETTINGS_SIGNATURE: settings_signature(settings)}
    if precision == "int8" and not cpu_has(INT8_FEATURES):
        log.warning("Without VNNI, this CPU takes minutes to check an int8 SavedModel. TFLite's int8 is fast on it.")
    arithmetic = []
    for member in (*model.members(), *helpers):
        arithmetic.append(LayerPrecision(member.encoder, tf.bfloat16 if precision == "bfloat16" else tf.float32))
        if precision == "int8" and data:
            arithmetic[-1].quantized = int8_layers(member, data.inputs)
    resources = [each for reader in (model, *helpers[:1]) for each in reader.tokenizer.splitter.resources]
    save_signatures(folder, entry_points, arithmetic, resources)
    if fused:
        _fuse(folder)
    write_warmup(folder, entry_points, short_requests(model))
    model.provenance.write((folder / WARMUP_FILE).parent)
    verify_export(folder, entry_points, is_exact=precision == "float32")
    if data:
        settings |= {} if precision == "float32" else {"cpu_features": _cpu_features(precision)}
        settings |= {"measured": data.measure(open_saved_model(model.task, folder), options.max_loss)}
    formats.SAVED_MODEL.write(folder, settings)


def save_signatures(
    folder: Path, entry_points: dict[str, Signature], arithmetic: list[LayerPrecision], resources: Iterable[object]
) -> None:
    functions = {}
    for name, (function, samples) in entry_points.items():
        with contextlib.ExitStack() as stack:
            for layers in arithmetic:
                stack.enter_context(layers.applied(is_main_signature=name == DEFAULT_SIGNATURE))
            functions[name] = trace(function, input_specs(samples[0]))
    # Only the variables are tracked. With the Keras model too, they and its optimizer's would be stored again.
    root = tf.Module()
    root.resources = list(resources)
    root.weights = list({each.ref(): each for function in functions.values() for each in function.variables}.values())
    tf.saved_model.save(root, str(folder), functions, tf.saved_model.SaveOptions(experimental_custom_gradients=False))


def _fuse(folder: Path) -> None:
    """In its one MetaGraph, since `tf.saved_model.load` could not choose between two."""
    file = folder / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    fuse_kernels(saved.meta_graphs[0].graph_def.library)
    file.write_bytes(saved.SerializeToString())
    (folder / "fingerprint.pb").unlink()  # It is of the graph as it was, and no loader needs it.


def _cpu_features(precision: str) -> list[str]:
    """A host needs any one of these. 8-bit answers that were measured without VNNI hold without it."""
    if precision == "bfloat16":
        return list(BFLOAT16_FEATURES)
    return list(INT8_FEATURES) if cpu_has(INT8_FEATURES) else ["avx2"]


def write_warmup(folder: Path, entry_points: dict[str, Signature], short: list[Arrays]) -> None:
    (path := folder / WARMUP_FILE).parent.mkdir()
    requests = [(name, sample) for name, signature in entry_points.items() for sample in signature.samples]
    with tf.io.TFRecordWriter(str(path)) as writer:
        for name, request in [*requests, *((DEFAULT_SIGNATURE, request) for request in short)]:
            log = prediction_log_pb2.PredictionLog()
            log.predict_log.request.model_spec.signature_name = name
            for key, values in request.items():
                log.predict_log.request.inputs[key].CopyFrom(tf.make_tensor_proto(values))
            writer.write(log.SerializeToString())
