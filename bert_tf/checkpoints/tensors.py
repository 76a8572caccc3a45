"""Opens weight files: safetensors, Google's TF1 checkpoints, and a LoRA adapter in PEFT's layout, merged into its base.

Tensors are read one at a time, under our names, with kernels as `[outputs, inputs]`.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import safetensors

from bert_tf.checkpoints.architectures import BERT, ENCODER_STACK, Family
from bert_tf.errors import InputError
from bert_tf.hub import locate
from bert_tf.schema import formats
from bert_tf.settings import read_json, refuse_other_values

Tensors = dict[str, Callable[[], np.ndarray]]

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_PREFIX = "base_model.model."
# The keys of adapter_config.json that we apply, or that only matter in training. Any other must be switched off.
_ADAPTER_KEYS = {
    *("base_model_name_or_path", "revision", "r", "lora_alpha", "target_modules", "modules_to_save"),
    *("task_type", "inference_mode", "auto_mapping", "peft_version", "lora_dropout"),
    *("megatron_core", "qalora_group_size"),
}
_ADAPTER_FIXED = {"peft_type": "LORA", "bias": "none", "init_lora_weights": True}


def open_tensors(folder: Path, family: Family) -> Tensors:
    if (folder / "model.safetensors").is_file():
        return open_safetensors(folder / "model.safetensors", family.own_name)
    if shards := set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()):
        return {
            name: read for shard in shards for name, read in open_safetensors(folder / shard, family.own_name).items()
        }
    if indexes := list(folder.glob("*.ckpt*.index")):
        newest = max(indexes, key=lambda index: [int(step) for step in re.findall(r"ckpt-(\d+)", index.name)])
        return _open_google(newest.with_suffix(""))
    raise InputError(
        f"{folder} has neither model.safetensors nor a TF1 checkpoint. Pickles such as pytorch_model.bin are never"
        " read: load one in transformers and call save_pretrained() to convert it"
    )


def open_safetensors(path: Path, rename: Callable[[str], str]) -> Tensors:
    try:
        file = safetensors.safe_open(path, framework="numpy")
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise InputError(f"{path} is damaged or incomplete: {error}") from error

    def read(name: str) -> np.ndarray:
        import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16, and takes over half a second to load.

        return file.get_tensor(name)

    stored = file.keys()
    return {rename(name): functools.partial(read, name) for name in stored}


def _open_google(prefix: Path) -> Tensors:
    import tensorflow as tf  # Only this format needs it.

    try:
        reader = tf.train.load_checkpoint(str(prefix))
    except tf.errors.OpError as error:
        raise InputError(f"{prefix} is damaged or incomplete: {error.message}") from error

    def read(name: str) -> np.ndarray:
        return reader.get_tensor(name).T if name.endswith("/kernel") else reader.get_tensor(name)

    stored = [name for name in reader.get_variable_to_shape_map() if not name.endswith(("/adam_m", "/adam_v"))]
    return {_from_google(name): functools.partial(read, name) for name in stored}


def _from_google(name: str) -> str:
    """Translate a name in a TF1 checkpoint of google-research/bert."""
    heads = {
        "output_weights": "classifier.weight",
        "output_bias": "classifier.bias",
        "cls/squad/output_weights": "qa_outputs.weight",
        "cls/squad/output_bias": "qa_outputs.bias",
        "cls/predictions/output_bias": "cls.predictions.bias",
        "cls/seq_relationship/output_weights": "cls.seq_relationship.weight",
        "cls/seq_relationship/output_bias": "cls.seq_relationship.bias",
    }
    name = re.sub(r"/layer_(\d+)/", r"/layer/\1/", heads.get(name, name)).replace("/", ".")
    return BERT.own_name(re.sub(r"\.kernel$|(?<=_embeddings)$", ".weight", name))


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_WEIGHTS).is_file() and not (folder / "model.safetensors").is_file()


def open_adapted(folder: Path, family: Family) -> Tensors:
    config = read_json(folder / ADAPTER_CONFIG)
    if not (expected := formats.ADAPTER.read(folder).get("base_fingerprint")):
        raise InputError(f"{folder} is an adapter that bert-tf did not write; merge it into its base with PEFT first")
    try:
        tensors = open_tensors(locate(base := config["base_model_name_or_path"]), family)
    except InputError as error:
        raise InputError(f"{folder} is an adapter, and needs the model that {ADAPTER_CONFIG} names: {error}") from error
    if base_fingerprint(tensors) != expected:
        raise InputError(f"{folder} was trained on other weights than {base} has now")

    def merge(name: str, weight: Callable[[], np.ndarray]) -> np.ndarray:
        update = stored[f"{name}.lora_B.weight"]() @ stored[f"{name}.lora_A.weight"]()
        return weight().astype(np.float32) + update * (config["lora_alpha"] / config["r"])

    stored = open_safetensors(folder / ADAPTER_WEIGHTS, functools.partial(_from_peft, family))
    for name in [name.removesuffix(".lora_A.weight") for name in stored if name.endswith(".lora_A.weight")]:
        tensors[f"{name}.weight"] = functools.partial(merge, name, tensors[f"{name}.weight"])
    return tensors | {name: read for name, read in stored.items() if ".lora_" not in name}


def _from_peft(family: Family, name: str) -> str:
    layer, adapter, rest = name.removeprefix(ADAPTER_PREFIX).partition(".lora_")
    if not adapter:
        return family.own_name(layer)
    return family.own_name(f"{layer}.weight").removesuffix(".weight") + adapter + rest


def base_fingerprint(tensors: Mapping[str, Callable[[], np.ndarray]]) -> str:
    """Of the embeddings and the blocks."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        if name.startswith(ENCODER_STACK) and not name.endswith("_ids"):
            digest.update(np.ascontiguousarray(tensors[name](), np.float32).data)
    return digest.hexdigest()


def check_adapter_config(file: Path) -> None:
    """We implement plain LoRA. Each of PEFT's variants, such as `use_dora`, is a key that is off by default."""
    values = read_json(file)
    refuse_other_values(values, dict.fromkeys(values.keys() - _ADAPTER_KEYS) | _ADAPTER_FIXED, file)


def check_adapter_tensors(file: Path, stored: Tensors) -> None:
    """PEFT builds the adapters that its config describes, where we merge those that are `stored`."""
    values = read_json(file)
    targets = values.get("target_modules") or []
    pattern = targets if isinstance(targets, str) else "|".join(rf"(.*\.)?{re.escape(name)}" for name in targets)
    for name in stored:
        layer, is_adapter, _ = name.removeprefix(ADAPTER_PREFIX).partition(".lora_A.")
        if is_adapter and not re.fullmatch(pattern, layer):
            raise InputError(f"{file}: target_modules={targets!r} leaves out {layer}, which has an adapter")
        if is_adapter and (rank := len(stored[name]())) != values.get("r"):
            raise InputError(f"{file}: r={values.get('r')!r}, but the adapter of {layer} has rank {rank}")
