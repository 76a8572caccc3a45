"""Mixed precision, for the train step only: the model itself stays in float32."""

import contextlib
from collections.abc import Iterator

import keras
import tensorflow as tf

from bert_tf.hardware import BFLOAT16_FEATURES, cpu_has
from bert_tf.modeling.layers import set_policy
from bert_tf.training.strategies import is_tpu


def training_policy(precision: str, strategy: tf.distribute.Strategy | None = None) -> str:
    """Return the Keras dtype policy for a recipe's `precision`."""
    if precision == "auto":
        precision = "bfloat16" if is_tpu(strategy) or has_fast_bfloat16() else "float32"
    return precision if precision == "float32" else f"mixed_{precision}"


def has_fast_bfloat16() -> bool:
    """Without these instructions bfloat16 is emulated, and slower than float32."""
    if gpus := tf.config.get_visible_devices("GPU"):
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        return all(gpu.get("compute_capability", (0, 0)) >= (8, 0) for gpu in details)
    return cpu_has(BFLOAT16_FEATURES)


@contextlib.contextmanager
def computing_in(model: keras.Layer, policy: str) -> Iterator[None]:
    """Switch a float32 model's dtype policy while a step is traced. Variables stay float32."""
    set_policy(model, policy)
    try:
        yield
    finally:
        set_policy(model, "float32")
