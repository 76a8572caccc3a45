"""The names of tensors. Ours are those of transformers' BERT without the `bert.` prefix; the others map to them."""

import re

import keras

from bert_tf.modeling.encoder import Encoder

POOLER = "pooler.dense"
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


def layer_weights(name: str, layer: keras.Layer | None) -> dict[str, keras.Variable]:
    return {} if layer is None else {f"{name}.{_SUFFIXES[weight.name]}": weight for weight in layer.weights}


def encoder_weights(encoder: Encoder) -> dict[str, keras.Variable]:
    layers = {
        "embeddings.word_embeddings": encoder.embeddings.token,
        "embeddings.position_embeddings": encoder.embeddings.position,
        "embeddings.token_type_embeddings": encoder.embeddings.segment,
        "embeddings.LayerNorm": encoder.embeddings.norm,
        POOLER: encoder.pooler,
    }
    for index, block in enumerate(encoder.blocks):
        layers |= {f"encoder.layer.{index}.{name}": getattr(block, key) for key, (name, _) in _BLOCK_LAYERS.items()}
    return {key: weight for name, layer in layers.items() for key, weight in layer_weights(name, layer).items()}


def from_transformers(name: str) -> str:
    name = name.removeprefix("bert.").removeprefix("distilbert.").replace("pre_classifier.", f"{POOLER}.")
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    if block := re.fullmatch(r"transformer\.(layer\.\d+)\.(.+)\.(\w+)", name):
        return f"encoder.{block[1]}.{_FROM_DISTILBERT.get(block[2], block[2])}.{block[3]}"
    return name


def to_transformers(name: str, model_type: str) -> str:
    if model_type == "distilbert":
        name = name.replace(f"{POOLER}.", "pre_classifier.")
        if block := re.fullmatch(r"encoder\.(layer\.\d+)\.(.+)\.(\w+)", name):
            return f"distilbert.transformer.{block[1]}.{_TO_DISTILBERT[block[2]]}.{block[3]}"
    return f"{model_type}.{name}" if name.startswith(_ENCODER_PARTS) else name


def from_google(name: str) -> str:
    """Translate a name in a TF1 checkpoint of google-research/bert."""
    classifier = {"output_weights": "classifier.weight", "output_bias": "classifier.bias"}
    name = re.sub(r"/layer_(\d+)/", r"/layer/\1/", classifier.get(name, name)).replace("/", ".")
    return from_transformers(re.sub(r"\.kernel$|(?<=_embeddings)$", ".weight", name))
