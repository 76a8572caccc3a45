"""Translates between `BertConfig` and the `config.json` of transformers."""

import dataclasses
from pathlib import Path
from typing import Any

from bert_tf.errors import InputError
from bert_tf.modeling.config import BertConfig
from bert_tf.settings import fill_settings

_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "classifier_dropout": "seq_classif_dropout",
}
_DISTILBERT_DEFAULTS = {"num_hidden_layers": 6, "classifier_dropout": 0.2, "type_vocab_size": 0}
# Settings that change what the network computes, each with the one value that we implement.
_FIXED = {
    "position_embedding_type": "absolute",
    "add_cross_attention": False,
    "pruned_heads": {},
    "quantization_config": None,
    "auto_map": None,
}


def parse_config(values: dict[str, Any], source: Path) -> BertConfig:
    for key, supported in _FIXED.items():
        if values.get(key) not in (None, supported):
            raise InputError(f"{source}: {key}={values[key]!r} is not supported")
    distilled = values.get("model_type") == "distilbert"
    keys = {field.name: field.name for field in dataclasses.fields(BertConfig)} | (
        _DISTILBERT_KEYS if distilled else {}
    )
    stated = {ours: values[theirs] for ours, theirs in keys.items() if theirs in values}
    return fill_settings(BertConfig, (_DISTILBERT_DEFAULTS if distilled else {}) | stated, source)


def format_config(config: BertConfig, head: str) -> dict[str, Any]:
    """`head` ends the name of the transformers class, as in `ForSequenceClassification`."""
    values = dataclasses.asdict(config)
    if config.model_type == "bert":
        return {"architectures": [f"Bert{head}"], **values}
    if config.classifier_dropout is None:
        values["classifier_dropout"] = config.hidden_dropout_prob
    renamed = {_DISTILBERT_KEYS.get(key, key): value for key, value in values.items()}
    return {"architectures": [f"DistilBert{head}"], **renamed}
