"""TF Serving's config files, which are protobuf text."""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, wrappers_pb2
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig, ModelServerConfig

from bert_tf.errors import InputError
from bert_tf.hardware import CPUS

from .batching import Batching
from .settings import ServerSettings

_Field = descriptor_pb2.FieldDescriptorProto
_NUMBER = {"type_name": f".{wrappers_pb2.Int64Value.DESCRIPTOR.full_name}"}
_BATCHING_NUMBERS = ("max_batch_size", "batch_timeout_micros", "max_enqueued_batches", "num_batch_threads")
# The client package lacks these messages. Text names its fields, so their numbers do not matter.
_MESSAGES: dict[str, dict[str, dict[str, Any]]] = {
    "BatchingParameters": {
        **dict.fromkeys((*_BATCHING_NUMBERS, "max_execution_batch_size"), _NUMBER),
        "allowed_batch_sizes": {"type": _Field.TYPE_INT64, "label": _Field.LABEL_REPEATED},
        "pad_variable_length_inputs": {"type": _Field.TYPE_BOOL},
        "enable_large_batch_splitting": {"type_name": ".google.protobuf.BoolValue"},
        "thread_pool_name": {"type_name": ".google.protobuf.StringValue"},
    },
    "PrometheusConfig": {"enable": {"type": _Field.TYPE_BOOL}, "path": {"type": _Field.TYPE_STRING}},
    "MonitoringConfig": {"prometheus_config": {"type_name": ".bert_tf.PrometheusConfig"}},
}


def _message_types() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(
        name="bert_tf/config_files.proto", package="bert_tf", syntax="proto3", dependency=[wrappers_pb2.DESCRIPTOR.name]
    )
    for name, fields in _MESSAGES.items():
        numbered = [_Field(name=key, number=number, **kind) for number, (key, kind) in enumerate(fields.items(), 1)]
        file.message_type.add(name=name, field=numbered)
    descriptors = descriptor_pool.Default().AddSerializedFile(file.SerializeToString()).message_types_by_name
    return {name: message_factory.GetMessageClass(descriptors[name]) for name in _MESSAGES}


_TYPES = _message_types()


def read_models(settings: ServerSettings) -> dict[str, ModelConfig]:
    if not (path := settings.model_config_file):
        return {settings.model_name: ModelConfig(name=settings.model_name, base_path=settings.model_base_path)}
    file = _read(path, ModelServerConfig())
    if not file.HasField("model_config_list"):  # As in a file that is being written.
        raise InputError(f"{path} has no model_config_list")
    models: dict[str, ModelConfig] = {}
    for model in file.model_config_list.config:
        if not model.name or not model.base_path or model.name in models:
            raise InputError(f'{path}: each config needs a base_path and a name of its own, unlike "{model.name}"')
        if model.model_platform != "tensorflow":
            raise InputError(f'{path}: {model.name} needs model_platform: "tensorflow"')
        if model.HasField("logging_config"):
            raise InputError(f"{path}: logging_config is not supported, as this server never logs requests")
        models[model.name] = model
    return models


def read_batching(path: str | Path) -> Batching:
    """Without a file, TF Serving's defaults."""
    file = _read(path, _TYPES["BatchingParameters"]())
    if file.enable_large_batch_splitting.value:
        raise InputError(f"{path}: enable_large_batch_splitting is not supported")
    numbers: dict[str, Any] = {"max_batch_size": 1000, "max_enqueued_batches": 10, "num_batch_threads": CPUS}
    numbers |= {name: getattr(file, name).value for name in _BATCHING_NUMBERS if file.HasField(name)}
    for name, value in numbers.items():
        if value < (lowest := int(name != "batch_timeout_micros")):
            raise InputError(f"{path}: {name} must be at least {lowest}, not {value}")
    sizes = tuple(file.allowed_batch_sizes)
    batching = Batching(
        **numbers,
        allowed_batch_sizes=sizes,
        pad_variable_length_inputs=file.pad_variable_length_inputs,
    )
    if sizes and (list(sizes) != sorted(set(sizes)) or sizes[-1] != batching.max_batch_size):
        raise InputError(f"{path}: allowed_batch_sizes must ascend, and end at max_batch_size")
    return batching


def read_metrics_path(path: str) -> str | None:
    """The URL path of the Prometheus metrics, if they are on."""
    config = _read(path, _TYPES["MonitoringConfig"]()).prometheus_config
    return (config.path or "/monitoring/prometheus/metrics") if config.enable else None


def _read(path: str | Path, message: Any) -> Any:
    try:
        return text_format.Parse(Path(path).expanduser().read_text("utf-8-sig") if path else "", message)
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a text {message.DESCRIPTOR.name} in UTF-8: {error}") from error
