"""The families of encoder, each as one record. Nothing else asks which family a model is of.

Our names for settings and tensors are those of transformers' BERT, without the `bert.` prefix.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from bert_tf.errors import InputError, listing
from bert_tf.modeling.config import BertConfig, Parts
from bert_tf.settings import Settings, fill_settings, refuse_other_values

POOLER = "pooler.dense"
ENCODER_STACK = ("embeddings.", "encoder.")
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str  # As in config.json. It is also the prefix of the encoder's tensors.
    class_prefix: str  # Of its classes in transformers.
    parts: Parts = Parts()  # noqa: RUF009  It is immutable.
    config_keys: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Its names for `BertConfig`'s fields.
    config_aliases: tuple[str, ...] = ()  # Fields that transformers also takes under our name, and then prefers.
    config_defaults: Settings = dataclasses.field(default_factory=dict)  # Where they are not BERT's.
    tensor_names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Parts of our names, and theirs.
    pretrains_pooler: bool = True  # If not, the pooler is part of a classifier's head.
    can_read_left_to_right: bool = False

    def own_name(self, stored: str) -> str:
        name = stored.removeprefix(f"{self.model_type}.")
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        for ours, theirs in self.tensor_names.items():
            name = name.replace(theirs, ours)
        return name

    def stored_name(self, name: str) -> str:
        is_encoders = name.startswith(ENCODER_STACK) or (self.pretrains_pooler and name.startswith(POOLER))
        for ours, theirs in self.tensor_names.items():
            name = name.replace(ours, theirs)
        return f"{self.model_type}.{name}" if is_encoders else name


BERT = Family(model_type="bert", class_prefix="Bert", can_read_left_to_right=True)
DISTILBERT = Family(
    model_type="distilbert",
    class_prefix="DistilBert",
    parts=Parts(pooler_activation="relu"),
    config_keys={
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "classifier_dropout": "seq_classif_dropout",
    },
    config_aliases=("hidden_size", "num_hidden_layers", "num_attention_heads"),
    config_defaults={"num_hidden_layers": 6, "classifier_dropout": 0.2, "type_vocab_size": 0},
    tensor_names={
        "encoder.layer.": "transformer.layer.",
        ".attention.self.query.": ".attention.q_lin.",
        ".attention.self.key.": ".attention.k_lin.",
        ".attention.self.value.": ".attention.v_lin.",
        ".attention.output.dense.": ".attention.out_lin.",
        ".attention.output.LayerNorm.": ".sa_layer_norm.",
        ".intermediate.dense.": ".ffn.lin1.",
        ".output.dense.": ".ffn.lin2.",
        ".output.LayerNorm.": ".output_layer_norm.",
        f"{POOLER}.": "pre_classifier.",
        "cls.predictions.transform.dense.": "vocab_transform.",
        "cls.predictions.transform.LayerNorm.": "vocab_layer_norm.",
        "cls.predictions.bias": "vocab_projector.bias",
    },
    pretrains_pooler=False,
)
FAMILIES = {family.model_type: family for family in (BERT, DISTILBERT)}


def family_of(config: BertConfig) -> Family:
    family = _family(config.model_type)
    if config.is_decoder and not family.can_read_left_to_right:
        raise InputError(f"{config.model_type} cannot read left to right (is_decoder)")
    return family


def parse_config(values: Settings, source: Path) -> BertConfig:
    """From a `config.json`. What we do not implement is refused by name."""
    try:
        family = _family(values.get("model_type", BERT.model_type))
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    keys = {field.name: family.config_keys.get(field.name, field.name) for field in dataclasses.fields(BertConfig)}
    keys |= {name: name for name in family.config_aliases if name in values}
    stated = {ours: values[theirs] for ours, theirs in keys.items() if theirs in values}
    config = fill_settings(BertConfig, family.config_defaults | stated, source)
    refuse_other_values(values, _FIXED | {"is_causal": config.is_decoder}, source)
    if (
        not (name := architecture(values) or family.class_prefix).startswith(family.class_prefix)
        and "model_type" not in values
    ):
        raise InputError(f'{source}: the architecture "{name}" is not supported')
    family_of(config)
    return config


def format_config(config: BertConfig, head: str) -> Settings:
    """`head` ends the name of the transformers class, as in `ForSequenceClassification`."""
    family, values = family_of(config), dataclasses.asdict(config)
    if config.trained_positions is None:
        del values["trained_positions"]
    if config.classifier_dropout is None and "classifier_dropout" in family.config_defaults:
        values["classifier_dropout"] = config.hidden_dropout_prob
    renamed = {family.config_keys.get(key, key): value for key, value in values.items()}
    return {"architectures": [family.class_prefix + head], **renamed}


def architecture(values: Settings) -> str:
    """The name of the transformers class, which Google's own files leave out."""
    return (values.get("architectures") or [""])[0]


def _family(model_type: str) -> Family:
    if str(model_type) not in FAMILIES:
        raise InputError(f'model_type "{model_type}" is not supported; use one of: {listing(FAMILIES)}')
    return FAMILIES[model_type]
