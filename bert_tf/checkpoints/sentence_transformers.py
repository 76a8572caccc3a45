"""The files in which sentence-transformers says how a model's tokens become an embedding, or its logit a score."""

from pathlib import Path

import numpy as np

from bert_tf.errors import InputError, listing
from bert_tf.modeling.config import BertConfig
from bert_tf.schema.embed import Embedding
from bert_tf.schema.formats import STAMP
from bert_tf.settings import Settings, count_in, read_json, refuse_other_values
from bert_tf.tokenization.vocabulary import ENCODING_FILE, MODULES_FILE, encoding_settings, stated_length

_POOLING_FLAGS = {
    "mean": "pooling_mode_mean_tokens",
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
}
_ACTIVATION_CLASSES = {
    "identity": "torch.nn.modules.linear.Identity",
    "sigmoid": "torch.nn.modules.activation.Sigmoid",
    "tanh": "torch.nn.modules.activation.Tanh",
    "softmax": "torch.nn.modules.activation.Softmax",
}
_MODEL_FILE = "config_sentence_transformers.json"
_EMBEDDER_MODULES = ["Transformer", "Pooling", "Normalize"]
_HEAD_MODULES = [*_EMBEDDER_MODULES, "Dense"]  # Of our own head on mean pooling.
_HEAD_CONFIG, HEAD_WEIGHTS = "3_Dense/config.json", "3_Dense/model.safetensors"
# The keys of sentence_bert_config.json that we apply, or that change no answer. Any other must be switched off.
_ENCODING_KEYS = {"max_seq_length", "do_lower_case", "unpad_inputs", "backend"}
# Of each kind of model: its transformers task, the output that it reads, and its name for that output.
_OUTPUTS = {
    "SentenceTransformer": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "CrossEncoder": ("sequence-classification", "logits", "scores"),
}


def read_embedder(folder: Path) -> Settings:
    """The settings of the task `embed`, or nothing for a model that is not sentence-transformers' embedder."""
    modules, model = _read_modules(folder), read_json(file := folder / _MODEL_FILE)
    if not modules or model.get("model_type") == "CrossEncoder":
        return {}
    refuse_other_values(model, {"model_type": "SentenceTransformer"}, file)
    if list(modules) not in (_EMBEDDER_MODULES[:2], _EMBEDDER_MODULES, _HEAD_MODULES):
        raise InputError(
            f"{folder / MODULES_FILE}: its modules are {listing(modules)}, and must be {listing(_EMBEDDER_MODULES[:2])}"
            " and perhaps Normalize"
        )
    if "Normalize" in modules:
        wiring = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
        refuse_other_values(read_json(path := modules["Normalize"] / "config.json"), wiring, path)
    prompts, name = model.get("prompts") or {}, model.get("default_prompt_name")
    if name is not None and name not in prompts:
        raise InputError(f'{file}: default_prompt_name "{name}" is not one of its prompts: {listing(prompts)}')
    return {
        **_read_pooling(modules["Pooling"] / "config.json"),
        "normalize": "Normalize" in modules,
        "prompt": prompts.get(name) or "",
        "prompts": {name: prompt for name, prompt in prompts.items() if prompt},
        "truncate_dim": count_in(model, "truncate_dim", file),
        "similarity": model.get("similarity_fn_name") or "cosine",
    }


def describe_embedder(settings: Settings, size: int, count: int | None = None) -> dict[str, object]:
    """The JSON files by name, from the settings of the task `embed`. A token has `size` numbers.

    `count` is that of the modules, if a head follows the embedder's own.
    """
    kinds = _HEAD_MODULES[: count or 2 + settings["normalize"]]
    modules = {kind: f"{index}_{kind}" if index else "" for index, kind in enumerate(kinds)}
    names = {prompt: name for name, prompt in settings["prompts"].items() if prompt}
    return {
        MODULES_FILE: [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(modules.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": size}
        | {flag: name == settings["pooling"] for name, flag in _POOLING_FLAGS.items()}
        # Releases before 2.4 do not know this key.
        | ({} if settings["include_prompt"] else {"include_prompt": False}),
        ENCODING_FILE: {"max_seq_length": settings["max_length"], "do_lower_case": False},
        _MODEL_FILE: {
            "model_type": "SentenceTransformer",
            "prompts": settings["prompts"],
            "default_prompt_name": names.get(settings["prompt"]),
            "similarity_fn_name": settings["similarity"],
            "truncate_dim": settings["truncate_dim"],
        },
    }


def describe_head(head: dict[str, np.ndarray], activation: str, max_length: int) -> dict[str, object]:
    """The files of a dense layer on the normalized mean. sentence-transformers then gives our answers."""
    embedder = Embedding(max_length=max_length, normalize=True).settings()
    outputs, size = head["classifier.weight"].shape
    dense = {"in_features": size, "out_features": outputs, "bias": True}
    return describe_embedder(embedder, size, len(_HEAD_MODULES)) | {
        HEAD_WEIGHTS: {name.replace("classifier.", "linear."): values for name, values in head.items()},
        _HEAD_CONFIG: dense | {"activation_function": _ACTIVATION_CLASSES[activation]},
    }


def has_dense_head(folder: Path) -> bool:
    """Whether the folder is one of ours with the files of `describe_head`."""
    if not (folder / _HEAD_CONFIG).is_file() or list(modules := _read_modules(folder)) != _HEAD_MODULES:
        return False
    if _read_pooling(file := modules["Pooling"] / "config.json")["pooling"] != "mean":
        raise InputError(f"{file}: the head was trained on mean pooling, so no other is supported")
    return True


def pools_mean(folder: Path) -> bool:
    """Whether the model was trained to make a text's vector from the mean of its tokens, whatever follows that."""
    poolings = (
        module["path"] for module in read_json(folder / MODULES_FILE, list) if module["type"].endswith(".Pooling")
    )
    stated = read_json(folder / next(poolings, "1_Pooling") / "config.json")
    return bool(stated) and _pooling_modes(stated) in (["mean"], ["mean_sqrt_len_tokens"])


def kept_embedder(folder: Path, config: BertConfig) -> dict[str, object]:
    """The files that keep the model in `folder` the embedder that it is after more pretraining, if it is one."""
    if not (settings := read_embedder(folder)):
        return {}
    length = min(stated_length(folder) or config.usable_positions, config.position_count)
    return describe_embedder(settings | {"max_length": length}, config.hidden_size)


def read_activation(folder: Path, config: Settings) -> str | None:
    """The function that a cross-encoder applies to its logits, if its files name one. `config` is its config.json."""
    model = read_json(folder / _MODEL_FILE) if (folder / MODULES_FILE).is_file() else {}
    if is_saved := model.get("model_type") == "CrossEncoder":
        if list(modules := _read_modules(folder)) != _EMBEDDER_MODULES[:1]:
            raise InputError(f"{folder / MODULES_FILE}: a cross-encoder of {listing(modules)} is not supported")
        if (model.get("prompts") or {}).get(name := model.get("default_prompt_name")):
            raise InputError(
                f'{folder / _MODEL_FILE}: default_prompt_name "{name}" is not supported in a cross-encoder'
            )
    path = (
        (is_saved and model.get("activation_fn"))
        or (has_dense_head(folder) and read_json(folder / _HEAD_CONFIG).get("activation_function"))
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if not path:
        return "sigmoid" if is_saved and len(config.get("id2label", ())) == 1 else None
    if not path.startswith("torch.") or (name := path.rpartition(".")[2].lower()) not in _ACTIVATION_CLASSES:
        raise InputError(f'{folder}: activation_fn "{path}" is not supported')
    return name


def describe_activation(name: str) -> Settings:
    """For config.json. Without it, sentence-transformers applies a sigmoid to one logit, and nothing to more."""
    return {"sentence_transformers": {"activation_fn": _ACTIVATION_CLASSES[name]}}


def _read_modules(folder: Path) -> dict[str, Path]:
    """Each module's folder, in their order."""
    if not (listed := read_json(file := folder / MODULES_FILE, list)):
        return {}
    kinds = [module["type"] for module in listed]
    kinds = [kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind in kinds]
    known = _HEAD_MODULES if kinds == _HEAD_MODULES and (folder / STAMP).is_file() else _EMBEDDER_MODULES
    if others := [kind for at, kind in enumerate(kinds) if kind not in known or kind in kinds[:at]]:
        raise InputError(f"{file}: these modules are not supported: {listing(others)}")
    modules = {kind: folder / module["path"] for kind, module in zip(kinds, listed, strict=True)}
    if modules.get("Transformer", folder) != folder:
        raise InputError(f"{file}: a Transformer in a folder of its own is not supported; save the model again")
    task, output, name = _OUTPUTS["SentenceTransformer" if "Pooling" in modules else "CrossEncoder"]
    text = {"text": {"method": "forward", "method_output_name": output}}
    fixed = {"transformer_task": task, "modality_config": text, "module_output_name": name}
    stated, source = encoding_settings(folder)
    refuse_other_values(stated, dict.fromkeys(stated.keys() - _ENCODING_KEYS) | fixed, source)
    return modules


def _read_pooling(file: Path) -> Settings:
    if not (stated := read_json(file)):
        raise InputError(f"{file} is missing, though {MODULES_FILE} lists it")
    modes = _pooling_modes(stated)
    if len(modes) != 1 or modes[0] not in _POOLING_FLAGS:
        raise InputError(f"{file}: its pooling is [{listing(modes)}], and must be one of: {listing(_POOLING_FLAGS)}")
    return {"pooling": modes[0], "include_prompt": bool(stated.get("include_prompt", True))}


def _pooling_modes(stated: Settings) -> list[str]:
    names = {flag: name for name, flag in _POOLING_FLAGS.items()}
    flagged = [names.get(flag, flag) for flag, is_on in stated.items() if flag.startswith("pooling_mode_") and is_on]
    modes = stated.get("pooling_mode") or flagged or "mean"
    return [modes] if isinstance(modes, str) else modes
