"""oneDNN's 8-bit matrix product. The op is private, and only x86 builds of TensorFlow have it."""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_library

OP = "_QuantizedMatMul"
LEVELS = 255


def int8_product(
    levels: tf.Tensor,
    kernel: tf.Variable,
    scale: np.ndarray,
    bias: np.ndarray,
    gelu: bool,
    output_range: tuple[float, float] | None,
) -> tf.Tensor:
    """`levels @ kernel * scale + bias`, then perhaps GELU. In float32, or as uint8 levels of `output_range`."""
    ranges = [0.0, float(LEVELS), -127 * scale, 127 * scale, *(output_range or ())]
    inputs = [tf.bitcast(levels, tf.quint8), tf.bitcast(kernel, tf.qint8)]
    inputs += [tf.constant(values, tf.float32) for values in (bias, *ranges)]
    outputs = [tf.quint8, tf.float32, tf.float32] if output_range else [tf.float32]
    _, (result, *_) = op_def_library.apply_op(
        OP,
        name="int8_product",
        device_inputs=[],
        host_inputs=inputs,
        Tdevice_outputs=[],
        Thost_outputs=outputs,
        T1=tf.quint8,
        T2=tf.qint8,
        Tout=outputs[0],
        fused_ops=["BiasAdd", *["GeluExact"] * gelu, "Requantize" if output_range else "Dequantize"],
        is_weight_const=True,
        is_bias_const=True,
        input_quant_mode="SCALED",
        output_quant_mode="MIN_FIRST",
        # `apply_op` wants even the attributes that have defaults.
        **dict.fromkeys(("Tbias", "U", "transpose_a", "transpose_b", "leakyrelu_alpha")),
    )
    result.set_shape([None, len(scale)])
    return tf.bitcast(result, tf.uint8) if output_range else result
