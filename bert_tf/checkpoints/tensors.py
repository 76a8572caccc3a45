"""Opens weight files: safetensors, PyTorch's, Google's TF1 checkpoints, and a LoRA adapter, merged into its base.

Tensors are read one at a time, under our names, with kernels as `[outputs, inputs]`.
"""

import functools
import hashlib
import importlib
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import safetensors

from bert_tf.checkpoints.architectures import ENCODER_STACK, Family, Tensors
from bert_tf.checkpoints.families import BERT, described_family
from bert_tf.errors import InputError
from bert_tf.hub import PYTORCH_WEIGHTS, locate
from bert_tf.schema import formats
from bert_tf.settings import read_json, refuse_other_values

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


def open_tensors(folder: Path) -> Tensors:
    described = read_json(file := folder / "config.json")
    for name, open_file in (("model.safetensors", open_safetensors), (PYTORCH_WEIGHTS, _open_pytorch)):
        shards = (
            [name]
            if (folder / name).is_file()
            else read_json(folder / f"{name}.index.json").get("weight_map", {}).values()
        )
        if shards:
            stored = {key: read for shard in set(shards) for key, read in open_file(folder / shard).items()}
            return described_family(described, file).own_tensors(stored, described)
        if indexes := list(folder.glob("*.ckpt*.index")):
            newest = max(indexes, key=lambda index: [int(step) for step in re.findall(r"ckpt-(\d+)", index.name)])
            return _open_google(newest.with_suffix(""))
    raise InputError(f"{folder} has neither model.safetensors, {PYTORCH_WEIGHTS} nor a TF1 checkpoint")


def _is_old_pytorch(path: Path) -> bool:
    """Before 1.6, a file began with a pickle of PyTorch's magic number."""
    with path.open("rb") as file:
        return 0x1950A86A20F9469CFC6C.to_bytes(10, "little") in file.read(32)


def _open_pytorch(path: Path) -> Tensors:
    """It is a pickle, which could run any code. PyTorch's `weights_only` loader builds tensors, and nothing else."""
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        remedy = 'in the folder of bert-tf, run pip install ".[torch]"'
        raise InputError(f"{path} can be read only with PyTorch; {remedy}") from error
    if torch.__version__ < "2.6":  # That loader had a hole until then.
        raise InputError(f"{path} can be read safely only by PyTorch 2.6 or later, not {torch.__version__}")
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A cut file raises any of several.
        if "zipfile format" in str(error) and _is_old_pytorch(path):
            raise InputError(
                f"{path} has the format from before PyTorch 1.6, which PyTorch {torch.__version__} cannot read safely."
                " If you trust it, load it with weights_only=False and save it again"
            ) from error
        raise InputError(f"{path} is damaged or incomplete, or holds more than tensors, and is not read") from error
    if not isinstance(stored, Mapping) or not all(map(torch.is_tensor, stored.values())):
        raise InputError(f"{path} must hold tensors by their names, as a model's state_dict does")

    def read(name: str) -> np.ndarray:
        tensor = stored[name].detach()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()

    return {name: functools.partial(read, name) for name in stored}


def open_safetensors(path: Path, rename: Callable[[str], str] = str) -> Tensors:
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
        tensors = open_tensors(locate(base := config["base_model_name_or_path"]))
    except InputError as error:
        raise InputError(f"{folder} is an adapter, and needs the model that {ADAPTER_CONFIG} names: {error}") from error
    if base_fingerprint(tensors, family) != expected:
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
    # In a family that holds a kernel as a bare parameter, its layer's name is all of the kernel's.
    return family.own_name(f"{layer}.weight").partition(".weight")[0] + adapter + rest


def base_fingerprint(tensors: Mapping[str, Callable[[], np.ndarray]], family: Family) -> str:
    """Of the embeddings and the blocks."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        if name.startswith(ENCODER_STACK) and not name.endswith("_ids") and not name.startswith(family.unused):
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
