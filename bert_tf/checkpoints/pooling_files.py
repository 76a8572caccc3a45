"""The files in which sentence-transformers describes how a model's tokens become one embedding."""

from pathlib import Path
from typing import Any

from bert_tf.errors import InputError, listing
from bert_tf.formats import read_json

POOLINGS = {
    "mean": "pooling_mode_mean_tokens",
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
}


def read_pooling(folder: Path) -> dict[str, Any]:
    """Return `pooling`, `normalize` and `max_length`, as far as the folder states them."""
    if not (listed := read_json(folder / "modules.json", list)):
        return {}
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise InputError(f"{folder / 'modules.json'}: these modules are not supported: {listing(sorted(others))}")
    stated = read_json(folder / modules.get("Pooling", "1_Pooling") / "config.json")
    names = {flag: name for name, flag in POOLINGS.items()}
    modes = stated.get("pooling_mode") or [
        names.get(flag, flag) for flag, is_on in stated.items() if flag.startswith("pooling_mode_") and is_on
    ]
    modes = [modes] if isinstance(modes, str) else modes
    if len(modes) != 1 or modes[0] not in POOLINGS:
        raise InputError(f"{folder}: its pooling is [{listing(modes)}], and must be one of: {listing(POOLINGS)}")
    length = read_json(folder / "sentence_bert_config.json").get("max_seq_length")
    length = length or read_json(folder / "tokenizer_config.json").get("model_max_length")
    return {"pooling": modes[0], "normalize": "Normalize" in modules} | ({"max_length": length} if length else {})


def describe_pooling(pooling: str, normalize: bool, max_length: int, size: int) -> dict[str, Any]:
    """The JSON files, by name."""
    modules = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if normalize else {})
    return {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(modules.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": size}
        | {flag: name == pooling for name, flag in POOLINGS.items()},
        "sentence_bert_config.json": {"max_seq_length": max_length, "do_lower_case": False},
    }
