"""The shape of a BERT, and the kinds of layer that it is made of."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from bert_tf.errors import InputError, listing
from bert_tf.settings import Settings, read_settings, stated_values

MASKED_TOKEN_HEAD = "cls.predictions"  # Its name in a model folder.
ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu")
GLOBAL, LOCAL = "full_attention", "sliding_attention"


@dataclasses.dataclass(frozen=True)
class BertConfig:
    """Sizes and rates, named as in Google's `bert_config.json`. The defaults are BERT-Base's.

    >>> bert_tf.BertConfig.from_size("mini", vocab_size=8000).hidden_size
    256
    """

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None  # None follows hidden_dropout_prob
    max_position_embeddings: int = 512
    type_vocab_size: int = 2  # 0 for DistilBERT, which has no segment embeddings
    layer_norm_eps: float = 1e-12
    initializer_range: float = 0.02
    model_type: str = "bert"  # The family, as transformers names it.
    is_decoder: bool = False  # A token attends only to itself and those before it.
    trained_positions: int | None = None  # How many of the positions pretraining reached. None is all of them.
    # The rest are for BERT's successors, and named as in their `config.json` where that has them.
    first_position: int = 0  # The row of the position table at which a text starts. RoBERTa's is 2.
    embedding_size: int | None = None  # Embeddings of this width are projected to `hidden_size`.
    num_hidden_groups: int | None = None  # ALBERT: the layers share so many blocks.
    attention_bias: bool = True
    has_biases: bool = True  # The norms and the other dense layers, up to the head's last.
    # ModernBERT.
    layer_types: tuple[str, ...] = ()  # By default every third block is global.
    local_attention: int = 128
    global_rope_theta: float = 160_000.0
    local_rope_theta: float = 10_000.0
    classifier_pooling: str = "cls"
    # DeBERTa.
    relative_attention: bool = False
    position_biased_input: bool = True
    share_att_key: bool = False
    pos_att_type: str = ""
    norm_rel_ebd: str = "none"
    position_buckets: int = -1
    max_relative_positions: int = -1
    conv_kernel_size: int = 0
    conv_act: str = "tanh"

    def __post_init__(self) -> None:
        if self.hidden_act not in ACTIVATIONS:
            raise InputError(f'hidden_act "{self.hidden_act}" is not supported; use one of: {listing(ACTIVATIONS)}')
        if self.num_hidden_layers < 1:
            raise InputError(f"num_hidden_layers must be at least 1, not {self.num_hidden_layers}")
        if self.num_attention_heads < 1 or self.hidden_size % self.num_attention_heads:
            raise InputError(
                f"hidden_size {self.hidden_size} is not a multiple of num_attention_heads {self.num_attention_heads}"
            )
        object.__setattr__(self, "layer_types", tuple(self.layer_types))
        if len(self.layer_types) not in (0, self.num_hidden_layers) or set(self.layer_types) - {GLOBAL, LOCAL}:
            raise InputError(f'layer_types must have "{GLOBAL}" or "{LOCAL}" for each layer')
        if not 1 <= self.block_count <= self.num_hidden_layers or self.local_attention < 2:
            raise InputError("num_hidden_groups must be from 1 to num_hidden_layers, and local_attention 2 or more")
        for name, known in (("classifier_pooling", ("cls", "mean")), ("conv_act", (*ACTIVATIONS, "tanh"))):
            if getattr(self, name) not in known:
                raise InputError(f'{name} "{getattr(self, name)}" is not supported; use one of: {listing(known)}')

    @classmethod
    def from_size(cls, name_or_file: str | Path, **changes: Any) -> Self:
        """Take `tiny`, `mini`, `small`, `medium`, `base`, `large` or a TOML file, and change some fields."""
        return dataclasses.replace(read_settings(cls, "sizes", name_or_file), **changes)

    def stated(self) -> Settings:
        """BERT's fields, and those of its successors that are set."""
        return stated_values(self, BERT_FIELDS)

    def of_layers(self, layers: Sequence[int]) -> Self:
        """That of an encoder made of these layers of this one, counted from 0."""
        groups = self.num_hidden_groups and (1 if self.num_hidden_groups == 1 else len(layers))
        kinds = tuple(map(self.layer_type, layers)) if self.layer_types else ()
        return dataclasses.replace(self, num_hidden_layers=len(layers), num_hidden_groups=groups, layer_types=kinds)

    def layer_type(self, number: int) -> str:
        return self.layer_types[number] if self.layer_types else LOCAL if number % 3 else GLOBAL

    def block_of(self, layer: int) -> int:
        """The block that a layer runs. Both count from 0."""
        return layer * self.block_count // self.num_hidden_layers

    @property
    def block_count(self) -> int:
        return self.num_hidden_layers if self.num_hidden_groups is None else self.num_hidden_groups

    @property
    def embedding_width(self) -> int:
        return self.embedding_size or self.hidden_size

    @property
    def position_count(self) -> int:
        """The longest row that it can read."""
        return self.max_position_embeddings - self.first_position

    @property
    def usable_positions(self) -> int:
        """The longest row that a task reads by default."""
        return min(self.trained_positions or self.position_count, self.position_count)

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


_FIELDS = [field.name for field in dataclasses.fields(BertConfig)]
BERT_FIELDS = _FIELDS[: _FIELDS.index("first_position")]


class Parts(NamedTuple):
    """What a family's encoder is made of. The first four are keys of the tables of those names."""

    attention: str = "self_attention"
    feed_forward: str = "two_layers"
    positions: str = "learned"
    block: str = "post_norm"
    pooler_activation: str = "tanh"
    head_activation: str | None = None  # Of the masked-token head, if it is not the blocks'.
    pools_last: bool = False  # Whether `[CLS]` ends a row.
    normalizes_pooler: bool = False  # A norm then follows the pooler, and a head for tokens applies both to each.
    normalizes_embeddings: bool = True
