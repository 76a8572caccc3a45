"""The devices that TensorFlow has, and what it must be told on a GPU."""

import contextlib
import os
from collections.abc import Iterator
from importlib import metadata

import tensorflow as tf

from bert_tf.errors import InputError, counted
from bert_tf.hardware import CPUS, has_nvidia_card


def default_device() -> str:
    return "GPU" if tf.config.get_visible_devices("GPU") else "CPU"


def describe(kind: str, count: int = 1) -> str:
    if kind == "CPU":
        return f"the CPU ({counted(CPUS, 'core')})" if count == 1 else f"{count} CPU devices"
    cards = tf.config.get_visible_devices("GPU")[:count] if kind == "GPU" else []
    names = {tf.config.experimental.get_device_details(card).get("device_name") for card in cards} - {None}
    return counted(count, "TPU core" if kind == "TPU" else kind) + (f" ({', '.join(sorted(names))})" if names else "")


def check_gpu_is_usable() -> None:
    """Without its driver or CUDA, TensorFlow takes the CPU and says nothing."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    if is_hidden or tf.config.list_physical_devices("GPU") or not has_nvidia_card():
        return
    has_cuda = any(metadata.distributions(name="nvidia-cudnn-cu12"))
    remedy = (
        "Check that nvidia-smi lists it, with a driver for CUDA 12, and that CUDA_VISIBLE_DEVICES does not leave it out"
        if has_cuda
        else 'Install CUDA\'s libraries with: pip install ".[gpu]"'
    )
    raise InputError(
        f"this machine has an NVIDIA GPU, but TensorFlow cannot use it. {remedy}."
        " Or, to use the CPU, set CUDA_VISIBLE_DEVICES=-1"
    )


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    """By default, a GPU since Ampere rounds the factors of float32 products to 10 bits (TF32)."""
    was_rounding = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_rounding)
