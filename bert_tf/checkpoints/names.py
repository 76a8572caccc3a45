"""The names of tensors. Ours are those of transformers' BERT without the `bert.` prefix; the others map to them."""

import re

import keras
import numpy as np
import tensorflow as tf

from bert_tf.modeling.encoder import Encoder
from bert_tf.modeling.heads import MaskedTokenHead

POOLER = "pooler.dense"
MASKED_TOKEN_HEAD = "cls.predictions"
_ENCODER_PARTS = ("embeddings.", "encoder.", "pooler.")
_SUFFIXES = {"kernel": "weight", "table": "weight", "gamma": "weight", "bias": "bias", "beta": "bias"}
# Attribute of a block: its name in BERT and in DistilBERT.
_BLOCK_LAYERS = {
    "query": ("attention.self.query", "attention.q_lin"),
    "key": ("attention.self.key", "attention.k_lin"),
    "value": ("attention.self.value", "attention.v_lin"),
    "attention_output": ("attention.output.dense", "attention.out_lin"),
    "attention_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "expand": ("intermediate.dense", "ffn.lin1"),
    "contract": ("output.dense", "ffn.lin2"),
    "output_norm": ("output.LayerNorm", "output_layer_norm"),
}
_TO_DISTILBERT = dict(_BLOCK_LAYERS.values())
_FROM_DISTILBERT = {distilbert: bert for bert, distilbert in _TO_DISTILBERT.items()}
# The masked-token head, likewise.
_MASKED_TOKEN_NAMES = {
    "cls.predictions.transform.dense.": "vocab_transform.",
    "cls.predictions.transform.LayerNorm.": "vocab_layer_norm.",
    "cls.predictions.bias": "vocab_projector.bias",
}


def layer_weights(name: str, layer: keras.Layer | None) -> dict[str, keras.Variable]:
    """A layer's weights without those of its adapter."""
    weights = [] if layer is None else layer.weights
    return {f"{name}.{_SUFFIXES[weight.name]}": weight for weight in weights if weight.name in _SUFFIXES}


def masked_token_weights(head: MaskedTokenHead) -> dict[str, keras.Variable]:
    return {
        **layer_weights(f"{MASKED_TOKEN_HEAD}.transform.dense", head.transform),
        **layer_weights(f"{MASKED_TOKEN_HEAD}.transform.LayerNorm", head.norm),
        f"{MASKED_TOKEN_HEAD}.bias": head.bias,
    }


def as_stored(weight: keras.Variable) -> np.ndarray:
    """Files hold kernels as `[outputs, inputs]`."""
    return (tf.transpose(weight) if weight.name == "kernel" else weight).numpy()


def block_layers(encoder: Encoder) -> dict[str, keras.Layer]:
    return {
        f"encoder.layer.{index}.{name}": getattr(block, attribute)
        for index, block in enumerate(encoder.blocks)
        for attribute, (name, _) in _BLOCK_LAYERS.items()
    }


def encoder_weights(encoder: Encoder) -> dict[str, keras.Variable]:
    layers = {
        "embeddings.word_embeddings": encoder.embeddings.token,
        "embeddings.position_embeddings": encoder.embeddings.position,
        "embeddings.token_type_embeddings": encoder.embeddings.segment,
        "embeddings.LayerNorm": encoder.embeddings.norm,
        POOLER: encoder.pooler,
        **block_layers(encoder),
    }
    return {key: weight for name, layer in layers.items() for key, weight in layer_weights(name, layer).items()}


def from_transformers(name: str) -> str:
    name = name.removeprefix("bert.").removeprefix("distilbert.").replace("pre_classifier.", f"{POOLER}.")
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    for ours, theirs in _MASKED_TOKEN_NAMES.items():
        name = name.replace(theirs, ours)
    if block := re.fullmatch(r"transformer\.(layer\.\d+)\.(.+)\.(\w+)", name):
        return f"encoder.{block[1]}.{_FROM_DISTILBERT.get(block[2], block[2])}.{block[3]}"
    return name


def to_transformers(name: str, model_type: str) -> str:
    if model_type == "distilbert":
        name = name.replace(f"{POOLER}.", "pre_classifier.")
        for ours, theirs in _MASKED_TOKEN_NAMES.items():
            name = name.replace(ours, theirs)
        if block := re.fullmatch(r"encoder\.(layer\.\d+)\.(.+)\.(\w+)", name):
            return f"distilbert.transformer.{block[1]}.{_TO_DISTILBERT[block[2]]}.{block[3]}"
    return f"{model_type}.{name}" if name.startswith(_ENCODER_PARTS) else name


def from_google(name: str) -> str:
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
    return from_transformers(re.sub(r"\.kernel$|(?<=_embeddings)$", ".weight", name))
