"""A LoRA adapter stored alone, in the layout of Hugging Face PEFT, and read back merged into its base model."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bert_tf import formats
from bert_tf.checkpoints import names
from bert_tf.checkpoints.hub import locate
from bert_tf.checkpoints.tensors import Tensors, open_safetensors, open_tensors
from bert_tf.errors import InputError
from bert_tf.formats import read_json
from bert_tf.modeling.encoder import Encoder
from bert_tf.modeling.lora import SCALE

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."


def is_adapter(folder: Path) -> bool:
    return (folder / WEIGHTS_FILE).is_file() and not (folder / "model.safetensors").is_file()


def describe_adapter(
    encoder: Encoder, base: str | None, head: dict[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], dict[str, Any], str]:
    """Return the tensors to store, PEFT's description of them, and the fingerprint of the base that they need."""
    if not encoder.lora_rank:
        raise InputError("the model has no adapter; train it with lora_rank, or use save_pretrained")
    held = {name: functools.partial(names.as_stored, weight) for name, weight in names.encoder_weights(encoder).items()}
    if base is None or (fingerprint := _fingerprint(held)) != _fingerprint(open_tensors(locate(base))):
        raise InputError("the weights under the adapter are not those of a stored model; use save_pretrained")

    tensors, targets = dict(head), set()
    for name, layer in names.block_layers(encoder).items():
        if getattr(layer, "adapter", None):
            name = names.to_transformers(f"{name}.weight", encoder.config.model_type).removesuffix(".weight")
            tensors[f"{name}.lora_A.weight"] = np.ascontiguousarray(layer.adapter.down.numpy().T)
            tensors[f"{name}.lora_B.weight"] = np.ascontiguousarray(layer.adapter.up.numpy().T)
            targets.add(name.split(".", 4)[-1])
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "r": encoder.lora_rank,
        "lora_alpha": encoder.lora_rank * SCALE,
        "target_modules": sorted(targets),
        "modules_to_save": sorted({name.removesuffix(".weight") for name in head if name.endswith(".weight")}) or None,
    }
    return {_PREFIX + name: tensor for name, tensor in tensors.items()}, config, fingerprint


def open_adapted(folder: Path) -> Tensors:
    config = read_json(folder / CONFIG_FILE)
    if not (expected := formats.ADAPTER.read(folder).get("base_fingerprint")):
        raise InputError(f"{folder} is an adapter that bert-tf did not write; merge it into its base with PEFT first")
    try:
        tensors = open_tensors(locate(base := config["base_model_name_or_path"]))
    except InputError as error:
        raise InputError(f"{folder} is an adapter, and needs the model that {CONFIG_FILE} names: {error}") from error
    if _fingerprint(tensors) != expected:
        raise InputError(f"{folder} was trained on other weights than {base} has now")

    def merge(name: str, weight: Callable[[], np.ndarray]) -> np.ndarray:
        update = stored[f"{name}.lora_B.weight"]() @ stored[f"{name}.lora_A.weight"]()
        return weight().astype(np.float32) + update * (config["lora_alpha"] / config["r"])

    stored = open_safetensors(folder / WEIGHTS_FILE, _from_peft)
    for name in [name.removesuffix(".lora_A.weight") for name in stored if name.endswith(".lora_A.weight")]:
        tensors[f"{name}.weight"] = functools.partial(merge, name, tensors[f"{name}.weight"])
    return tensors | {name: read for name, read in stored.items() if ".lora_" not in name}


def _from_peft(name: str) -> str:
    layer, adapter, rest = name.removeprefix(_PREFIX).partition(".lora_")
    if not adapter:
        return names.from_transformers(layer)
    return names.from_transformers(f"{layer}.weight").removesuffix(".weight") + adapter + rest


def _fingerprint(tensors: Mapping[str, Callable[[], np.ndarray]]) -> str:
    """Of the embeddings and the blocks."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        if name.startswith(("embeddings.", "encoder.")) and not name.endswith("_ids"):
            digest.update(np.ascontiguousarray(tensors[name](), np.float32).data)
    return digest.hexdigest()
