"""Translates between `BertConfig` and the `config.json` of transformers, and refuses what we do not implement."""

import dataclasses
import re
from pathlib import Path

from bert_tf.checkpoints.stated import refuse_other_values
from bert_tf.checkpoints.tensors import Tensors
from bert_tf.errors import InputError
from bert_tf.formats import Settings, read_json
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
# transformers takes these three under BERT's names too, and prefers those.
_DISTILBERT_ALIASES = ("hidden_size", "num_hidden_layers", "num_attention_heads")
_DISTILBERT_DEFAULTS = {"num_hidden_layers": 6, "classifier_dropout": 0.2, "type_vocab_size": 0}
# Settings that change what the network computes, each with the one value that we implement.
_FIXED = {
    "position_embedding_type": "absolute",
    "add_cross_attention": False,
    "pruned_heads": {},
    "quantization_config": None,
    "auto_map": None,
    "configuration_files": None,
    "transformers_weights": "model.safetensors",
}
# The keys of adapter_config.json that we apply, or that only matter in training. Any other must be switched off.
_ADAPTER_KEYS = {
    *("base_model_name_or_path", "revision", "r", "lora_alpha", "target_modules", "modules_to_save"),
    *("task_type", "inference_mode", "auto_mapping", "peft_version", "lora_dropout"),
    *("megatron_core", "qalora_group_size"),
}
_ADAPTER_FIXED = {"peft_type": "LORA", "bias": "none", "init_lora_weights": True}


def parse_config(values: Settings, source: Path) -> BertConfig:
    distilled = values.get("model_type") == "distilbert"
    keys = {field.name: field.name for field in dataclasses.fields(BertConfig)}
    if distilled:
        keys |= _DISTILBERT_KEYS | {name: name for name in _DISTILBERT_ALIASES if name in values}
    stated = {ours: values[theirs] for ours, theirs in keys.items() if theirs in values}
    config = fill_settings(BertConfig, (_DISTILBERT_DEFAULTS if distilled else {}) | stated, source)
    refuse_other_values(values, _FIXED | {"is_causal": config.is_decoder}, source)
    if "model_type" not in values and not (name := architecture(values) or "Bert").startswith("Bert"):
        raise InputError(f'{source}: the architecture "{name}" is not supported')
    return config


def format_config(config: BertConfig, head: str) -> Settings:
    """`head` ends the name of the transformers class, as in `ForSequenceClassification`."""
    values = dataclasses.asdict(config)
    if config.trained_positions is None:
        del values["trained_positions"]
    if config.model_type == "bert":
        return {"architectures": [f"Bert{head}"], **values}
    if config.classifier_dropout is None:
        values["classifier_dropout"] = config.hidden_dropout_prob
    renamed = {_DISTILBERT_KEYS.get(key, key): value for key, value in values.items()}
    return {"architectures": [f"DistilBert{head}"], **renamed}


def architecture(values: Settings) -> str:
    """The name of the transformers class, which Google's own files leave out."""
    return (values.get("architectures") or [""])[0]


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
        layer, is_adapter, _ = name.removeprefix("base_model.model.").partition(".lora_A.")
        if is_adapter and not re.fullmatch(pattern, layer):
            raise InputError(f"{file}: target_modules={targets!r} leaves out {layer}, which has an adapter")
        if is_adapter and (rank := len(stored[name]())) != values.get("r"):
            raise InputError(f"{file}: r={values.get('r')!r}, but the adapter of {layer} has rank {rank}")
