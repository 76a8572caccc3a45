"""The families of encoder, each as one record. Nothing else asks which family a model is of."""

import dataclasses
from pathlib import Path

import numpy as np

from bert_tf.checkpoints.architectures import DISCRIMINATOR, POOLER, Family, Names, Tensors
from bert_tf.errors import InputError, listing
from bert_tf.modeling.config import GLOBAL, LOCAL, MASKED_TOKEN_HEAD, BertConfig, Parts
from bert_tf.settings import Settings

_TRANSFORM = f"{MASKED_TOKEN_HEAD}.transform"
# Attribute of a block, and its name in a model folder. A layer that BERT lacks goes by its own name.
BLOCK_LAYERS = {
    **{name: f"attention.self.{name}" for name in ("query", "key", "value")},
    "attention_output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "expand": "intermediate.dense",
    "contract": "output.dense",
    "output_norm": "output.LayerNorm",
}


def _block_names(**theirs: str) -> Names:
    return {f".{BLOCK_LAYERS.get(layer, layer)}.": f".{name}." for layer, name in theirs.items()}


def _token_head_names(dense: str, norm: str, bias: str) -> Names:
    return {
        f"{_TRANSFORM}.dense.": f"{dense}.",
        f"{_TRANSFORM}.LayerNorm.": f"{norm}.",
        f"{MASKED_TOKEN_HEAD}.bias": bias,
    }


_TWO_LAYER_CLASSIFIER = {f"{POOLER}.": "classifier.dense.", "classifier.": "classifier.out_proj."}

BERT = Family(model_type="bert", class_prefix="Bert", pretrains_pooler=True, can_read_left_to_right=True)

DISTILBERT = Family(
    model_type="distilbert",
    class_prefix="DistilBert",
    parts=Parts(pooler_activation="relu"),
    tokenizer_class="DistilBertTokenizer",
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
        **_block_names(query="attention.q_lin", key="attention.k_lin", value="attention.v_lin"),
        **_block_names(attention_output="attention.out_lin", attention_norm="sa_layer_norm"),
        **_block_names(expand="ffn.lin1", contract="ffn.lin2", output_norm="output_layer_norm"),
        f"{POOLER}.": "pre_classifier.",
        **_token_head_names("vocab_transform", "vocab_layer_norm", "vocab_projector.bias"),
    },
    has_pooler=False,
)


def _electra_embeddings(values: Settings) -> Settings:
    size = values.get("embedding_size", 128)
    return {"embedding_size": None if size == values.get("hidden_size", 256) else size}


ELECTRA = Family(
    model_type="electra",
    class_prefix="Electra",
    parts=Parts(pooler_activation="gelu", head_activation="gelu"),
    config_defaults={"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024},
    fixed={"summary_type": "first", "summary_use_proj": True, "summary_activation": "gelu"},
    read_config=_electra_embeddings,
    write_config=lambda config: {"embedding_size": config.embedding_width},
    tensor_names={
        "encoder.projection.": "embeddings_project.",
        **_token_head_names("generator_predictions.dense", "generator_predictions.LayerNorm", "generator_lm_head.bias"),
    },
    head_names={
        "ForSequenceClassification": _TWO_LAYER_CLASSIFIER,
        "ForMultipleChoice": {f"{POOLER}.": "sequence_summary.summary."},
    },
    head_classes={DISCRIMINATOR: "ForPreTraining"},
    has_pooler=False,
    unused=("encoder.projection.",),
)


def _position_offset(config: BertConfig) -> Settings:
    if config.first_position < 1:
        raise InputError(f"{config.model_type} counts positions from after its padding token; give first_position=2")
    return {"pad_token_id": config.first_position - 1}


ROBERTA = Family(
    model_type="roberta",
    class_prefix="Roberta",
    parts=Parts(head_activation="gelu"),
    config_defaults={"vocab_size": 50265},
    read_config=lambda values: {"first_position": values.get("pad_token_id", 1) + 1},
    write_config=_position_offset,
    prefix="roberta",
    tensor_names=_token_head_names("lm_head.dense", "lm_head.layer_norm", "lm_head.bias"),
    head_names={"ForSequenceClassification": _TWO_LAYER_CLASSIFIER},
)
XLM_ROBERTA = dataclasses.replace(ROBERTA, model_type="xlm-roberta", class_prefix="XLMRoberta", config_defaults={})
CAMEMBERT = dataclasses.replace(XLM_ROBERTA, model_type="camembert", class_prefix="Camembert")

MPNET = Family(
    model_type="mpnet",
    class_prefix="MPNet",
    parts=Parts(positions="bucketed_bias", head_activation="gelu"),
    config_defaults={"vocab_size": 30527},
    constants={"type_vocab_size": 0, "first_position": 2},
    fixed={"relative_attention_num_buckets": 32},
    tensor_names={
        **ROBERTA.tensor_names,
        **_block_names(query="attention.attn.q", key="attention.attn.k", value="attention.attn.v"),
        **_block_names(attention_output="attention.attn.o", attention_norm="attention.LayerNorm"),
        "encoder.relative_bias.": "encoder.relative_attention_bias.",
    },
    head_names=ROBERTA.head_names,
)

_ROPE_KEYS = {GLOBAL: "global_rope_theta", LOCAL: "local_rope_theta"}


def _modernbert_attention(values: Settings) -> Settings:
    every, depth = values.get("global_attn_every_n_layers", 3), values.get("num_hidden_layers", 22)
    found = {
        "layer_types": tuple(values.get("layer_types") or (LOCAL if at % every else GLOBAL for at in range(depth)))
    }
    for kind, stated in (values.get("rope_parameters") or {}).items():
        if kind not in _ROPE_KEYS or stated.get("rope_type", "default") != "default":
            raise InputError(f"rope_parameters={values['rope_parameters']!r} is not supported")
        found |= {_ROPE_KEYS[kind]: stated["rope_theta"]} if "rope_theta" in stated else {}
    return found


def _with_pooler_of_token_head(tensors: Tensors, described: Settings) -> Tensors:
    """All of ModernBERT's heads begin with the same layers, so a new one starts from the pretrained head's."""
    names = {f"{_TRANSFORM}.dense.weight": f"{POOLER}.weight", f"{_TRANSFORM}.LayerNorm.weight": "pooler.norm.weight"}
    return {ours: tensors[name] for name, ours in names.items() if name in tensors} | tensors


MODERNBERT = Family(
    model_type="modernbert",
    class_prefix="ModernBert",
    parts=Parts("long", "gated", "rotary", "pre_norm", "gelu", head_activation="gelu", normalizes_pooler=True),
    config_keys={
        "hidden_act": "hidden_activation",
        "hidden_dropout_prob": "mlp_dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "layer_norm_eps": "norm_eps",
    },
    config_defaults={
        **{"vocab_size": 50368, "num_hidden_layers": 22, "intermediate_size": 1152, "max_position_embeddings": 8192},
        **dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"), 0.0),
        "layer_norm_eps": 1e-5,
    },
    own_fields=("local_attention", *_ROPE_KEYS.values(), "classifier_pooling"),
    constants={"type_vocab_size": 0, "attention_bias": False, "has_biases": False},
    fixed={"classifier_activation": "gelu", "decoder_bias": True, "rope_scaling": None}
    | dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), False),
    read_config=_modernbert_attention,
    write_config=lambda config: {
        "layer_types": list(map(config.layer_type, range(config.num_hidden_layers))),
        "embedding_dropout": config.hidden_dropout_prob,
    },
    prefix="model",
    tensor_names={
        "embeddings.word_embeddings.": "embeddings.tok_embeddings.",
        "embeddings.LayerNorm.": "embeddings.norm.",
        "encoder.layer.": "layers.",
        "encoder.final_norm.": "final_norm.",
        **_block_names(query_key_value="attn.Wqkv", attention_output="attn.Wo", attention_norm="attn_norm"),
        **_block_names(expand="mlp.Wi", contract="mlp.Wo", output_norm="mlp_norm"),
        f"{POOLER}.": "head.dense.",
        "pooler.norm.": "head.norm.",
    },
    head_names={
        "ForMaskedLM": _token_head_names("head.dense", "head.norm", "decoder.bias"),
        "ForQuestionAnswering": {"qa_outputs.": "classifier."},
    },
    has_pooler=False,
    read_tensors=_with_pooler_of_token_head,
)

_CONVOLUTION = "encoder.convolution.weight"


def _deberta_settings(values: Settings) -> Settings:
    size = values.get("hidden_size", 1536)
    head_size = size // values.get("num_attention_heads", 24)
    for key, wanted in {"embedding_size": size, "pooler_hidden_size": size, "attention_head_size": head_size}.items():
        if values.get(key, wanted) != wanted:
            raise InputError(f"{key}={values[key]!r} is not supported; only {wanted} is")
    terms = values.get("pos_att_type") or ""
    return {"pos_att_type": (terms if isinstance(terms, str) else "|".join(terms)).lower()}


def _read_deberta(tensors: Tensors, described: Settings) -> Tensors:
    """A convolution is a dense layer on neighbouring tokens."""
    if described.get("legacy") is False:  # transformers then has other names for the masked-token head.
        names = _token_head_names(*(f"lm_predictions.lm_head.{part}" for part in ("dense", "LayerNorm", "bias")))
        tensors = {dataclasses.replace(BERT, tensor_names=names).own_name(name): tensors[name] for name in tensors}
    kernel = tensors.get(_CONVOLUTION)
    return tensors | ({_CONVOLUTION: lambda: kernel().swapaxes(1, 2).reshape(len(kernel()), -1)} if kernel else {})


def _write_deberta(tensors: dict[str, np.ndarray], config: BertConfig) -> dict[str, np.ndarray]:
    if _CONVOLUTION not in tensors:
        return tensors
    by_neighbour = tensors[_CONVOLUTION].reshape(config.hidden_size, -1, config.hidden_size)
    return tensors | {_CONVOLUTION: np.ascontiguousarray(by_neighbour.swapaxes(1, 2))}


DEBERTA = Family(
    model_type="deberta-v2",  # Also of DeBERTa v3.
    class_prefix="DebertaV2",
    parts=Parts(positions="disentangled", pooler_activation="gelu"),
    config_keys={"classifier_dropout": "cls_dropout"},
    config_defaults={
        **{"vocab_size": 128100, "hidden_size": 1536, "num_hidden_layers": 24, "num_attention_heads": 24},
        **{"intermediate_size": 6144, "type_vocab_size": 0, "layer_norm_eps": 1e-7},
    },
    own_fields=(
        *("relative_attention", "position_biased_input", "share_att_key", "norm_rel_ebd"),
        *("position_buckets", "max_relative_positions", "conv_kernel_size", "conv_act"),
    ),
    fixed={"pooler_hidden_act": "gelu", "conv_groups": 1},
    read_config=_deberta_settings,
    write_config=lambda config: {"pos_att_type": config.pos_att_type or None},
    prefix="deberta",
    tensor_names={
        **_block_names(query="attention.self.query_proj", key="attention.self.key_proj"),
        **_block_names(value="attention.self.value_proj"),
        **_block_names(position_key="attention.self.pos_key_proj", position_query="attention.self.pos_query_proj"),
        "encoder.relative_table.": "encoder.rel_embeddings.",
        "encoder.relative_norm.": "encoder.LayerNorm.",
        "encoder.convolution.": "encoder.conv.conv.",
        "encoder.convolution_norm.": "encoder.conv.LayerNorm.",
    },
    has_pooler=False,
    unused=("embeddings.position_embeddings.", "embeddings.word_embeddings._weight"),
    read_tensors=_read_deberta,
    write_tensors=_write_deberta,
)


def _albert_sharing(config: BertConfig) -> Settings:
    if not config.embedding_size:
        raise InputError("albert always projects its embeddings; give embedding_size")
    return {"num_hidden_groups": config.num_hidden_groups or config.num_hidden_layers}


ALBERT = Family(
    model_type="albert",
    class_prefix="Albert",
    config_keys={"classifier_dropout": "classifier_dropout_prob"},
    config_defaults={
        **{"vocab_size": 30000, "hidden_size": 4096, "num_attention_heads": 64, "intermediate_size": 16384},
        **{"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "classifier_dropout": 0.1},
        **{"hidden_act": "gelu_new", "embedding_size": 128, "num_hidden_groups": 1},
    },
    own_fields=("embedding_size", "num_hidden_groups"),
    fixed={"inner_group_num": 1},
    write_config=_albert_sharing,
    tensor_names={
        "encoder.projection.": "encoder.embedding_hidden_mapping_in.",
        "encoder.layer.": "encoder.albert_layer_groups.",
        **_block_names(**{name: f"albert_layers.0.attention.{name}" for name in ("query", "key", "value")}),
        **_block_names(attention_output="albert_layers.0.attention.dense"),
        **_block_names(attention_norm="albert_layers.0.attention.LayerNorm"),
        **_block_names(expand="albert_layers.0.ffn", contract="albert_layers.0.ffn_output"),
        **_block_names(output_norm="albert_layers.0.full_layer_layer_norm"),
        f"{POOLER}.": "pooler.",
        **_token_head_names("predictions.dense", "predictions.LayerNorm", "predictions.bias"),
        "cls.seq_relationship.": "sop_classifier.classifier.",
    },
)

# XLNet holds these as bare parameters with an axis for the heads. The kernels are `[hidden, heads, head_size]`.
_XLNET_KERNELS = {
    "attention.self.query": "q",
    "attention.self.key": "k",
    "attention.self.value": "v",
    "distance_key": "r",
}
_XLNET_ROWS = {
    **{"attention.output.dense": "o", "segment_key": "seg_embed"},
    **{"content_bias": "r_w_bias", "distance_bias": "r_r_bias", "segment_bias": "r_s_bias"},
}
_XLNET_SUMMARY = {f"{POOLER}.": "sequence_summary.summary.", "classifier.": "logits_proj."}


def _xlnet_layer(name: str) -> str:
    return name.split(".", 3)[-1].removesuffix(".weight")


def _read_xlnet(tensors: Tensors, described: Settings) -> Tensors:
    def flat(name: str) -> np.ndarray:
        tensor = tensors[name]()
        rows = tensor.reshape(-1, tensor.shape[-2] * tensor.shape[-1])
        return rows.T if _xlnet_layer(name) in _XLNET_KERNELS else rows

    bare = [name for name in tensors if _xlnet_layer(name) in _XLNET_KERNELS | _XLNET_ROWS]
    return tensors | {name: lambda name=name: flat(name) for name in bare}


def _write_xlnet(tensors: dict[str, np.ndarray], config: BertConfig) -> dict[str, np.ndarray]:
    def by_head(name: str) -> np.ndarray:
        rows = tensors[name].T if _xlnet_layer(name) in _XLNET_KERNELS else tensors[name]
        shape = (len(rows),) * (len(rows) > 1) + (config.num_attention_heads, config.head_size)
        return np.ascontiguousarray(rows.reshape(shape))

    bare = {name: by_head(name) for name in tensors if _xlnet_layer(name) in _XLNET_KERNELS | _XLNET_ROWS}
    # Only XLNet's own pretraining reads it, but transformers would report it as missing.
    unused = {"embeddings.mask": np.zeros((1, 1, config.hidden_size), np.float32)} if bare else {}
    return tensors | bare | unused


XLNET = Family(
    model_type="xlnet",
    class_prefix="XLNet",
    parts=Parts(positions="sinusoids", pools_last=True, normalizes_embeddings=False),
    config_keys={
        "hidden_size": "d_model",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "intermediate_size": "d_inner",
        "hidden_act": "ff_activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "dropout",
        "classifier_dropout": "summary_last_dropout",
        "max_position_embeddings": None,
    },
    config_aliases=("hidden_size", "num_hidden_layers", "num_attention_heads"),
    config_defaults={
        **{"vocab_size": 32000, "hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16},
        **{"intermediate_size": 4096, "classifier_dropout": 0.1},
    },
    constants={"type_vocab_size": 0, "attention_bias": False},
    fixed={
        **{"attn_type": "bi", "bi_data": False, "clamp_len": -1},
        **{"summary_type": "last", "summary_use_proj": True, "summary_activation": "tanh"},
    },
    prefix="transformer",
    tensor_names={
        "embeddings.word_embeddings.": "word_embedding.",
        "embeddings.mask": "mask_emb",
        "encoder.layer.": "layer.",
        **{f".{ours}.weight": f".rel_attn.{theirs}" for ours, theirs in (_XLNET_KERNELS | _XLNET_ROWS).items()},
        **_block_names(attention_norm="rel_attn.layer_norm", output_norm="ff.layer_norm"),
        **_block_names(expand="ff.layer_1", contract="ff.layer_2"),
    },
    head_names=dict.fromkeys(("ForSequenceClassification", "ForMultipleChoice"), _XLNET_SUMMARY),
    head_classes={"ForQuestionAnswering": "ForQuestionAnsweringSimple"},
    has_pooler=False,
    unused=("embeddings.mask",),
    read_tensors=_read_xlnet,
    write_tensors=_write_xlnet,
)

FAMILIES = {
    family.model_type: family
    for family in (
        BERT,
        DISTILBERT,
        ELECTRA,
        ROBERTA,
        XLM_ROBERTA,
        CAMEMBERT,
        MPNET,
        MODERNBERT,
        DEBERTA,
        ALBERT,
        XLNET,
    )
}


def family_of(config: BertConfig) -> Family:
    (family := _family(config.model_type)).check(config)
    return family


def described_family(values: Settings, source: Path) -> Family:
    """That of a `config.json`, with the names of its head."""
    try:
        family = _family(values.get("model_type", BERT.model_type))
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    return family.for_head(family.head_of(values))


def format_config(config: BertConfig, head: str) -> Settings:
    """`head` ends the name of BERT's class in transformers, as in `ForSequenceClassification`."""
    return family_of(config).format_config(config, head)


def _family(model_type: str) -> Family:
    if str(model_type) not in FAMILIES:
        raise InputError(f'model_type "{model_type}" is not supported; use one of: {listing(FAMILIES)}')
    return FAMILIES[model_type]
