"""The shape of a BERT, and the kinds of layer that it is made of."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple, Self

from bert_tf.errors import InputError, listing
from bert_tf.settings import read_settings

MASKED_TOKEN_HEAD = "cls.predictions"  # Its name in a model folder.
ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu")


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

    def __post_init__(self) -> None:
        if self.hidden_act not in ACTIVATIONS:
            raise InputError(f'hidden_act "{self.hidden_act}" is not supported; use one of: {listing(ACTIVATIONS)}')
        if self.num_hidden_layers < 1:
            raise InputError(f"num_hidden_layers must be at least 1, not {self.num_hidden_layers}")
        if self.num_attention_heads < 1 or self.hidden_size % self.num_attention_heads:
            raise InputError(
                f"hidden_size {self.hidden_size} is not a multiple of num_attention_heads {self.num_attention_heads}"
            )

    @classmethod
    def from_size(cls, name_or_file: str | Path, **changes: Any) -> Self:
        """Take `tiny`, `mini`, `small`, `medium`, `base`, `large` or a TOML file, and change some fields."""
        return dataclasses.replace(read_settings(cls, "sizes", name_or_file), **changes)

    @property
    def usable_positions(self) -> int:
        """The longest row that a task reads by default."""
        return min(self.trained_positions or self.max_position_embeddings, self.max_position_embeddings)

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


class Parts(NamedTuple):
    """What a family's encoder is made of. The first three are keys of the tables of those names."""

    attention: str = "self_attention"
    feed_forward: str = "two_layers"
    positions: str = "learned"
    pooler_activation: str = "tanh"
