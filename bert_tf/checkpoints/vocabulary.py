"""A model's vocabulary and tokenizer settings on disk."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bert_tf.errors import InputError, listing
from bert_tf.formats import read_json, write_json
from bert_tf.settings import fill_settings

_TOKENIZER_CLASSES = {"bert": "BertTokenizer", "distilbert": "DistilBertTokenizer"}
_NORMALIZER_KEYS = {
    "lowercase": "do_lower_case",
    "strip_accents": "strip_accents",
    "handle_chinese_chars": "tokenize_chinese_chars",
}


@dataclasses.dataclass(frozen=True)
class TokenizerConfig:
    """Named as in `tokenizer_config.json`."""

    do_lower_case: bool = True
    strip_accents: bool | None = None  # None follows do_lower_case
    tokenize_chinese_chars: bool = True
    pad_token: str = "[PAD]"
    unk_token: str = "[UNK]"
    cls_token: str = "[CLS]"
    sep_token: str = "[SEP]"
    mask_token: str = "[MASK]"

    @property
    def strips_accents(self) -> bool:
        return self.do_lower_case if self.strip_accents is None else self.strip_accents


def read_vocabulary(folder: Path, file_name: str = "vocab.txt") -> tuple[list[str], TokenizerConfig]:
    """Return the tokens by id, and the settings. transformers 5 saves `tokenizer.json` in place of `vocab.txt`."""
    stated, pipeline = read_json(folder / "tokenizer_config.json"), read_json(folder / "tokenizer.json")
    _refuse_other_tokenizers(folder, stated, pipeline)
    if (file := folder / file_name).is_file():
        # Not splitlines(): some vocabularies have tokens such as U+2028.
        tokens = file.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    elif pipeline:
        ids = pipeline["model"]["vocab"]
        by_id = {index: token for token, index in ids.items()}
        tokens = [by_id.get(index, "") for index in range(max(by_id) + 1)]
    else:
        raise InputError(f"{folder} has neither vocab.txt nor tokenizer.json")

    # Google's checkpoints state no case setting, but only a cased vocabulary has capitalized words.
    values: dict[str, Any] = {
        "do_lower_case": not any(token.isascii() and token.isalpha() and token.istitle() for token in tokens)
    }
    normalizer = pipeline.get("normalizer") or {}
    values |= {ours: normalizer[theirs] for theirs, ours in _NORMALIZER_KEYS.items() if theirs in normalizer}
    for field in dataclasses.fields(TokenizerConfig):
        if (value := stated.get(field.name)) is not None:
            values[field.name] = value["content"] if isinstance(value, dict) else value
    config = fill_settings(TokenizerConfig, values, source=folder / "tokenizer_config.json")

    declared = [*pipeline.get("added_tokens", []), *stated.get("added_tokens_decoder", {}).values()]
    added = {token["content"] for token in declared} | set(read_json(folder / "added_tokens.json"))
    if added := added - set(dataclasses.astuple(config)):
        raise InputError(f"{folder}: added tokens are not supported: {listing(sorted(added))}")
    return tokens, config


def write_tokens(file: Path, tokens: Sequence[str]) -> None:
    file.write_text("\n".join(tokens) + "\n", encoding="utf-8", newline="\n")


def write_vocabulary(
    folder: Path, tokens: Sequence[str], config: TokenizerConfig, model_type: str = "bert", max_length: int = 512
) -> None:
    write_tokens(folder / "vocab.txt", tokens)
    # With these two, transformers gives the ids that the model was trained on.
    matching = {"model_max_length": max_length, "split_special_tokens": True}
    values = {"tokenizer_class": _TOKENIZER_CLASSES[model_type], **dataclasses.asdict(config), **matching}
    write_json(folder / "tokenizer_config.json", values)


def _refuse_other_tokenizers(folder: Path, stated: dict[str, Any], pipeline: dict[str, Any]) -> None:
    if pipeline:
        expected = {"model": "WordPiece", "normalizer": "BertNormalizer", "pre_tokenizer": "BertPreTokenizer"}
        for part, kind in expected.items():
            # Old files leave out the model's type.
            found = (pipeline.get(part) or {"type": None}).get("type", kind)
            if found != kind:
                raise InputError(f'{folder / "tokenizer.json"}: {part} "{found}" is not supported; BERT uses {kind}')
    elif (name := stated.get("tokenizer_class")) and name.removesuffix("Fast") not in _TOKENIZER_CLASSES.values():
        raise InputError(f'{folder}: tokenizer_class "{name}" is not supported; BERT uses BertTokenizer')
    for key, supported in (("do_basic_tokenize", True), ("never_split", []), ("truncation_side", "right")):
        if stated.get(key) not in (None, supported):
            raise InputError(f"{folder / 'tokenizer_config.json'}: {key}={stated[key]!r} is not supported")
