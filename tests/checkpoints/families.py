"""A small random model of each family, with a tokenizer of its kind, as transformers saves them."""

import functools
import json
import string

import tokenizers
import torch
import transformers

from tests.checkpoints.published import TOKENS
from tests.resources import SAMPLE

_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
_DEBERTA = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False}
_BPE = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
# For each: its classes' prefix, its special tokens, and its config beside the sizes.
FAMILIES = {
    "electra": ("Electra", None, {"embedding_size": 8}),
    "roberta": ("Roberta", _BPE, {"type_vocab_size": 1, "max_position_embeddings": 130}),
    "xlm-roberta": ("XLMRoberta", _BPE, {"type_vocab_size": 1}),
    "camembert": ("Camembert", _BPE, {"type_vocab_size": 1}),
    "mpnet": ("MPNet", None, {}),
    "modernbert": ("ModernBert", _BPE, {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 8}),
    "modernbert-mean": ("ModernBert", _BPE, {"classifier_pooling": "mean", "local_rope_theta": 50.0}),
    "deberta-v3": (
        "DebertaV2",
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
        _DEBERTA | {"share_att_key": True, "position_buckets": 16, "norm_rel_ebd": "layer_norm"},
    ),
    "deberta-v2": (
        "DebertaV2",
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
        _DEBERTA | {"max_relative_positions": 9, "conv_kernel_size": 3, "conv_act": "gelu", "type_vocab_size": 2},
    ),
    "albert": (
        "Albert",
        ["<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]"],
        {"embedding_size": 8, "num_hidden_layers": 3, "num_hidden_groups": 2},
    ),
    "xlnet": ("XLNet", ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>"], {}),
}


@functools.cache
def _byte_bpe():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([SAMPLE.read_text()], 400, special_tokens=_BPE, show_progress=False)
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


@functools.cache
def their_tokenizer(name):
    prefix, special, _ = FAMILIES[name]
    if prefix in ("Electra", "MPNet"):
        tokens = TOKENS if prefix == "Electra" else ["<s>", "<pad>", "</s>", "<mask>", *TOKENS]
        return getattr(transformers, f"{prefix}Tokenizer")({token: id for id, token in enumerate(tokens)})
    if prefix in ("Roberta", "ModernBert"):
        return transformers.RobertaTokenizer(**_byte_bpe())
    pieces = [*"▁é好" + string.ascii_letters + string.punctuation, "▁the", "▁Ada", "▁to", "ris", "▁Pa", "▁is"]
    scored = [(token, 0.0) for token in special] + [(piece, -3 - at**0.5) for at, piece in enumerate(pieces)]
    names = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]} if name == "xlnet" else {}
    return getattr(transformers, f"{prefix}Tokenizer")(vocab=scored, **names)


def their_class(name, head):
    prefix = FAMILIES[name][0]
    return getattr(transformers, prefix + head + "Simple" * (prefix + head == "XLNetForQuestionAnswering"))


def write_family(folder, name, head="Model", **changes):
    """Every weight is drawn, or a mistake in a bias or a norm would not show."""
    (prefix, _, config), tokenizer = FAMILIES[name], their_tokenizer(name)
    sizes = {"d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 24} if name == "xlnet" else _SIZES
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos", "cls", "sep")}
    config = getattr(transformers, f"{prefix}Config")(vocab_size=len(tokenizer), **sizes | ids | config | changes)
    model = their_class(name, head)(config)
    torch.manual_seed(0)
    for key, weight in model.named_parameters():
        torch.nn.init.normal_(weight, "norm" in key.lower() and key.endswith("weight"), 0.3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
