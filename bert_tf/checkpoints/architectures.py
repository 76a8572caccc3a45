"""What a family's record says, and how it maps a `config.json` and a tensor's name to ours and back.

Our names for settings and tensors are those of transformers' BERT, without the `bert.` prefix.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

import numpy as np

from bert_tf.errors import InputError
from bert_tf.modeling.config import BERT_FIELDS, BertConfig, Parts
from bert_tf.settings import Settings, fill_settings, refuse_other_values

type Tensors = dict[str, Callable[[], np.ndarray]]
type Names = Mapping[str, str]  # Parts of our names, and theirs. One without a dot in front is a name's start.

POOLER = "pooler.dense"
ENCODER_STACK = ("embeddings.", "encoder.")
DISCRIMINATOR = "ForReplacedTokens"  # Our name for ELECTRA's head.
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


def _unchanged[Values](values: Values, config: object) -> Values:
    return values


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str  # As in config.json.
    class_prefix: str  # Of its classes in transformers.
    parts: Parts = Parts()  # noqa: RUF009  It is immutable.
    pretrains_pooler: bool = False  # By the next-sentence task, which further pretraining then keeps.
    can_read_left_to_right: bool = False
    tokenizer_class: str = "BertTokenizer"  # For a plain WordPiece vocabulary.

    config_keys: Mapping[str, str | None] = dataclasses.field(default_factory=dict)  # None: a field that it lacks.
    config_aliases: tuple[str, ...] = ()  # Fields that transformers also takes under our name, and then prefers.
    config_defaults: Settings = dataclasses.field(default_factory=dict)  # Where they are not BERT's.
    own_fields: tuple[str, ...] = ()  # Those of `BertConfig` that BERT lacks, and its config.json has.
    constants: Settings = dataclasses.field(default_factory=dict)  # Fields that it has one value of.
    fixed: Settings = dataclasses.field(default_factory=dict)  # Its further keys, with the one value that we implement.
    # For what renaming cannot say. They give further fields, and further keys of config.json.
    read_config: Callable[[Settings], Settings] = lambda values: {}
    write_config: Callable[[BertConfig], Settings] = lambda config: {}

    prefix: str | None = None  # Of the encoder's tensors, if it is not `model_type`.
    tensor_names: Names = dataclasses.field(default_factory=dict)
    head_names: Mapping[str, Names] = dataclasses.field(default_factory=dict)  # Further ones, by the kind of head.
    head_classes: Names = dataclasses.field(default_factory=dict)  # Where its classes do not end as BERT's do.
    unused: tuple[str, ...] = ()  # Starts of the names of tensors that its files may hold for nothing.
    has_pooler: bool = True  # If not, the pooler is part of a classifier's head.
    # For tensors that have another shape in its files. Both sides have our names, and each gets its config.
    read_tensors: Callable[[Tensors, Settings], Tensors] = _unchanged
    write_tensors: Callable[[dict[str, np.ndarray], BertConfig], dict[str, np.ndarray]] = _unchanged

    def parse_config(self, values: Settings, source: Path) -> BertConfig:
        """From a `config.json`. What we do not implement is refused by name."""
        keys = {name: self.config_keys.get(name, name) for name in (*BERT_FIELDS, *self.own_fields)}
        keys |= {name: name for name in self.config_aliases if name in values}
        stated = self.config_defaults | {ours: values[theirs] for ours, theirs in keys.items() if theirs in values}
        try:
            stated |= self.read_config(values) | self.constants
        except (InputError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise InputError(f"{source}: {error}") from None
        config = fill_settings(BertConfig, stated, source)
        refuse_other_values(values, _FIXED | self.fixed | {"is_causal": config.is_decoder}, source)
        if not (architecture(values) or self.class_prefix).startswith(self.class_prefix) and "model_type" not in values:
            raise InputError(f'{source}: the architecture "{architecture(values)}" is not supported')
        self.check(config)
        return config

    def check(self, config: BertConfig) -> None:
        """Refuse a config that its files could not state."""
        if config.is_decoder and not self.can_read_left_to_right:
            raise InputError(f"{self.model_type} cannot read left to right (is_decoder)")
        if wrong := [name for name, value in self.constants.items() if getattr(config, name) != value]:
            raise InputError(f"{self.model_type} needs {', '.join(f'{each}={self.constants[each]}' for each in wrong)}")
        known = {*BERT_FIELDS, *self.own_fields, *self.constants, *self.read_config({})}
        if others := config.stated().keys() - known:
            raise InputError(f"{self.model_type} has no setting {', '.join(sorted(others))}")
        self.write_config(config)

    def format_config(self, config: BertConfig, head: str) -> Settings:
        values = {name: getattr(config, name) for name in (*BERT_FIELDS, *self.own_fields)}
        if config.trained_positions is None:
            del values["trained_positions"]
        if config.classifier_dropout is None and "classifier_dropout" in self.config_defaults:
            values["classifier_dropout"] = config.hidden_dropout_prob
        renamed = {theirs: value for ours, value in values.items() if (theirs := self.config_keys.get(ours, ours))}
        name = self.class_prefix + self.head_classes.get(head, "Model" if head == DISCRIMINATOR else head)
        return {"architectures": [name], **renamed, **self.write_config(config)}

    def head_of(self, values: Settings) -> str:
        """That of a `config.json`, as BERT's class for it ends; or nothing."""
        name = architecture(values)
        return next(
            (ours for ours, theirs in self.head_classes.items() if name.endswith(theirs)),
            name.removeprefix(self.class_prefix),
        )

    def for_head(self, head: str) -> Self:
        """`head` ends the name of BERT's class in transformers, as in `ForSequenceClassification`."""
        names = self.head_names.get(head, {})
        keeps_pooler = self.has_pooler and f"{POOLER}." not in names
        return dataclasses.replace(self, tensor_names={**self.tensor_names, **names}, has_pooler=keeps_pooler)

    def own_tensors(self, stored: Tensors, described: Settings) -> Tensors:
        """Where a head's layer and one of the encoder get the same name, the head's counts."""
        names = sorted(stored, key=lambda name: self.stored_name(self.own_name(name)) == name)
        return self.read_tensors({self.own_name(name): stored[name] for name in names}, described)

    def own_name(self, stored: str) -> str:
        name = stored.removeprefix(f"{self.prefix or self.model_type}.")
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        return _renamed(name, {theirs: ours for ours, theirs in self.tensor_names.items()})

    def stored_name(self, name: str) -> str:
        is_encoders = name.startswith(ENCODER_STACK) or (self.has_pooler and name.startswith(POOLER))
        return f"{self.prefix or self.model_type}." * is_encoders + _renamed(name, self.tensor_names)


def _renamed(name: str, names: Names) -> str:
    parts = ("^" * (part[0] != ".") + re.escape(part) for part in sorted(names, key=len, reverse=True))
    return re.sub("|".join(parts), lambda found: names[found[0]], name) if names else name


def architecture(values: Settings) -> str:
    """The name of the transformers class, which Google's own files leave out."""
    return (values.get("architectures") or [""])[0]
