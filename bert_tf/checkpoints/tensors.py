"""Opens weight files. Tensors are read one at a time, under our names, with kernels as `[outputs, inputs]`."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors
import tensorflow as tf

from bert_tf.checkpoints import names
from bert_tf.errors import InputError
from bert_tf.formats import read_json

Tensors = dict[str, Callable[[], np.ndarray]]


def open_tensors(folder: Path) -> Tensors:
    if (folder / "model.safetensors").is_file():
        return open_safetensors(folder / "model.safetensors")
    if shards := set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()):
        return {name: read for shard in shards for name, read in open_safetensors(folder / shard).items()}
    if indexes := list(folder.glob("*.ckpt*.index")):
        newest = max(indexes, key=lambda index: [int(step) for step in re.findall(r"ckpt-(\d+)", index.name)])
        return _open_google(newest.with_suffix(""))
    raise InputError(
        f"{folder} has neither model.safetensors nor a TF1 checkpoint. Pickles such as pytorch_model.bin are never"
        " read: load one in transformers and call save_pretrained() to convert it"
    )


def open_safetensors(path: Path, rename: Callable[[str], str] = names.from_transformers) -> Tensors:
    try:
        file = safetensors.safe_open(path, framework="numpy")
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise InputError(f"{path} is damaged or incomplete: {error}") from error
    stored = file.keys()
    return {rename(name): functools.partial(file.get_tensor, name) for name in stored}


def _open_google(prefix: Path) -> Tensors:
    try:
        reader = tf.train.load_checkpoint(str(prefix))
    except tf.errors.OpError as error:
        raise InputError(f"{prefix} is damaged or incomplete: {error.message}") from error

    def read(name: str) -> np.ndarray:
        return reader.get_tensor(name).T if name.endswith("/kernel") else reader.get_tensor(name)

    stored = [name for name in reader.get_variable_to_shape_map() if not name.endswith(("/adam_m", "/adam_v"))]
    return {names.from_google(name): functools.partial(read, name) for name in stored}
