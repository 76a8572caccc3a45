"""What transformers' files say of a tokenizer, and what in them we refuse. Nothing here imports TensorFlow."""

import functools
from pathlib import Path

import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from bert_tf.errors import InputError
from bert_tf.schema.limits import MAX_WORD_CHARACTERS
from bert_tf.settings import Settings, read_json, refuse_other_values
from bert_tf.tokenization.pipeline import CONTINUATION, AddedToken, read_template
from bert_tf.tokenization.template import Template

PIPELINE_FILE = "tokenizer.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"
# For each role, the tokens that have it where no file says so.
SPECIAL_TOKENS = {f"{role}_token": (f"[{role.upper()}]", f"<{role}>") for role in ("pad", "unk", "cls", "sep", "mask")}
# These classes build BERT's tokenizer from tokenizer_config.json, and take only the tokens from tokenizer.json.
_BERT_CLASSES = ("Bert", "DistilBert", "Electra", "MobileBert", "SqueezeBert")
# These do what their tokenizer.json says.
_PIPELINE_CLASSES = (
    *("PreTrained", "TokenizersBackend", "Roberta", "XLMRoberta", "Camembert", "MPNet", "Albert", "DebertaV2", "XLNet"),
)
_WITHOUT_SEGMENTS = ("DistilBert", "TokenizersBackend")
_WITHOUT_SEGMENTS_SINCE_5 = ("Albert", "XLNet")  # So a model that release 5 fine-tuned has seen none.
_NORMALIZER_KEYS = {
    "lowercase": "do_lower_case",
    "strip_accents": "strip_accents",
    "handle_chinese_chars": "tokenize_chinese_chars",
}
_FIXED = {
    "do_basic_tokenize": True,
    "never_split": None,
    "truncation_side": "right",
    "word_tokenizer_type": "basic",
    "subword_tokenizer_type": "wordpiece",
    "auto_map": None,
    "fast_tokenizer_files": None,
}
_BERT_PARTS = {"model": "WordPiece", "normalizer": "BertNormalizer", "pre_tokenizer": "BertPreTokenizer"}
_FIXED_IN_GENERIC_PARTS: dict[str, Settings] = {
    "model": {"continuing_subword_prefix": CONTINUATION, "max_input_chars_per_word": MAX_WORD_CHARACTERS},
    "normalizer": {"clean_text": True},
}


class TokenizerFiles:
    """Opening them refuses any tokenizer that would give other ids than ours."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config_file, self.pipeline_file = folder / "tokenizer_config.json", folder / PIPELINE_FILE
        self.config, self.pipeline = read_json(self.config_file), read_json(self.pipeline_file)
        self.model_config = read_json(folder / "config.json") or read_json(folder / "bert_config.json")
        # transformers reads this older file only where tokenizer_config.json does not list the added tokens.
        is_listed = "added_tokens_decoder" in self.config
        self._special = self.config | ({} if is_listed else read_json(folder / "special_tokens_map.json"))
        name = self.config.get("tokenizer_class") or self.model_config.get("tokenizer_class") or self._shown_class()
        self._class = name.removesuffix("Fast").removesuffix("Tokenizer")
        if self._class not in (*_BERT_CLASSES, *_PIPELINE_CLASSES):
            raise InputError(f'{folder}: tokenizer_class "{name}" is not supported')
        self._is_generic = self._class in _PIPELINE_CLASSES
        self.is_word_piece = not self._is_generic or self._model_type == "WordPiece"
        if self.is_word_piece and self.pipeline:
            self._check_word_piece()
        # A row that starts with its text, as XLNet's does, is padded on the left only so that it ends in `[CLS]`.
        sides = {"truncation": "Right"} | ({"padding": "Right"} if self.is_word_piece else {})
        for part, side in sides.items():
            direction = {f"{part}.direction": (self.pipeline.get(part) or {}).get("direction")}
            refuse_other_values(direction, dict.fromkeys(direction, side), self.pipeline_file)
        refuse_other_values(self.config, _FIXED | {f"{part}_side": "right" for part in sides}, self.config_file)

    def word_piece_settings(self) -> Settings:
        """The fields of `TokenizerConfig` that the files state."""
        normalizer = self.pipeline.get("normalizer", {})
        piped = {ours: normalizer[theirs] for theirs, ours in _NORMALIZER_KEYS.items() if theirs in normalizer}
        stated = {name: self.config[name] for name in _NORMALIZER_KEYS.values() if name in self.config}
        stated = {name: value for name, value in stated.items() if value is not None or name == "strip_accents"}
        return (stated | piped if self._is_generic else piped | stated) | self.special_tokens()

    def special_tokens(self) -> Settings:
        """By their roles, as far as the files tell."""
        stated = {name: _content(self._special[name]) for name in SPECIAL_TOKENS if self._special.get(name)}
        if not self.template:
            return stated
        added = {token.content for token in self.tokenizer.get_added_tokens_decoder().values()}
        found = {name: token for name, usual in SPECIAL_TOKENS.items() for token in usual if token in added} | stated
        summary = (self.template.start or self.template.end[-1:])[0]
        ids = {"cls_token": summary, "sep_token": self.template.middle[-1]}
        found |= {name: self.tokenizer.id_to_token(id) or "" for name, id in ids.items()}
        model = self.pipeline.get("model", {})
        unknown = model.get("unk_token") or (model.get("unk_id") is not None and model["vocab"][model["unk_id"]][0])
        return found | {"unk_token": unknown or found.get("unk_token") or found.get("pad_token", "")}

    @functools.cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        """That of `tokenizer.json`, or of the older files that some models have in its place."""
        if self.pipeline:
            try:
                tokenizer = tokenizers.Tokenizer.from_file(str(self.pipeline_file))
            except Exception as error:  # The library raises no narrower class.
                raise InputError(f"{self.pipeline_file} is damaged or not supported: {error}") from error
        elif self._class in _OLDER_FILES and (self.folder / _OLDER_FILES[self._class][0]).is_file():
            tokenizer = _OLDER_FILES[self._class][1](self.folder, self.config)
        else:
            raise InputError(
                f"{self.folder} lacks {PIPELINE_FILE}; load the tokenizer in transformers, and call save_pretrained()"
            )
        if self._class == "Roberta" and (adds := self.config.get("add_prefix_space")) is not None:
            for part in (tokenizer.pre_tokenizer, tokenizer.post_processor):
                if hasattr(part, "add_prefix_space"):
                    part.add_prefix_space = adds
        return tokenizer

    @functools.cached_property
    def template(self) -> Template | None:
        """None where the class has BERT's, whatever the files say."""
        if not self._is_generic:
            return None
        return read_template(self.tokenizer.post_processor, 0, self.pipeline_file)

    @property
    def gives_segments(self) -> bool:
        """Whether the model has been told which tokens are of a pair's second text."""
        if names := self.config.get("model_input_names"):
            is_passed = "token_type_ids" in names
        else:
            is_passed = self._class not in _WITHOUT_SEGMENTS + _WITHOUT_SEGMENTS_SINCE_5 * ("backend" in self.config)
        return is_passed and (not self.template or self.template.second_segment > 0)

    def tokens_by_id(self) -> dict[int, str]:
        ids = self.pipeline["model"].get("vocab") if self.pipeline else {}
        if not isinstance(ids, dict):
            raise InputError(f"{self.pipeline_file} is damaged: its model has no vocab")
        return {index: token for token, index in ids.items()}

    def added_tokens(self) -> list[AddedToken]:
        """From all the files that list any, in the order of their ids. One that has no id yet has -1."""
        special = list[str]()
        for key in ("additional_special_tokens", "extra_special_tokens"):
            listed = self._special.get(key) or []
            special += map(_content, listed.values() if isinstance(listed, dict) else listed)
        numbered = read_json(self.folder / "added_tokens.json").items()
        described = [
            *({"content": content, "id": -1} for content in special),
            *({"content": content, "id": id, "normalized": content not in special} for content, id in numbered),
            *self.pipeline.get("added_tokens", []),
            *(token | {"id": int(id)} for id, token in self.config.get("added_tokens_decoder", {}).items()),
        ]
        found = {each["content"]: {key: each[key] for key in AddedToken._fields if key in each} for each in described}
        return sorted((AddedToken(**each) for each in found.values()), key=lambda token: (token.id < 0, token.id))

    @property
    def _model_type(self) -> str | None:
        """Old files leave it out."""
        model = self.pipeline.get("model") or {}
        return model.get("type") or ("WordPiece" if "max_input_chars_per_word" in model else None)

    def _shown_class(self) -> str:
        if not self.pipeline:
            return next((name for name, (file, _) in _OLDER_FILES.items() if (self.folder / file).is_file()), "Bert")
        processor = (self.pipeline.get("post_processor") or {}).get("type")
        return "Bert" if self._model_type == "WordPiece" and processor != "RobertaProcessing" else "PreTrained"

    def _check_word_piece(self) -> None:
        for part, kind in _BERT_PARTS.items():
            if (found := (self.pipeline.get(part) or {"type": None}).get("type", kind)) != kind:
                raise InputError(f'{self.pipeline_file}: {part} "{found}" is not supported; BERT uses {kind}')
        for part, fixed in _FIXED_IN_GENERIC_PARTS.items() if self._is_generic else ():
            values = {f"{part}.{key}": value for key, value in self.pipeline[part].items()}
            refuse_other_values(values, {f"{part}.{key}": value for key, value in fixed.items()}, self.pipeline_file)


def _content(token: str | Settings) -> str:
    return token["content"] if isinstance(token, dict) else token


def _of_merges(folder: Path, config: Settings) -> tokenizers.Tokenizer:
    """RoBERTa's."""
    try:
        model = tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    except Exception as error:
        raise InputError(f"{folder}: vocab.json or merges.txt is missing or damaged: {error}") from error
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    ids = tokenizer.get_vocab()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", ids["</s>"]), ("<s>", ids["<s>"]), True, False)
    return tokenizer


def _of_sentencepiece(folder: Path, config: Settings) -> tokenizers.Tokenizer:
    """DeBERTa's, whose published checkpoints have no other."""
    from bert_tf.tokenization.sentencepiece_model import read_unigram  # protobuf takes long to load.

    refuse_other_values(config, {"split_by_punct": False}, folder / "tokenizer_config.json")
    model, characters = read_unigram(folder / "spm.model")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"])
    steps: list[normalizers.Normalizer] = [normalizers.Lowercase()] * bool(config.get("do_lower_case"))
    steps += [normalizers.Precompiled(characters)] if characters else []
    spaces = [normalizers.Strip(left=False), normalizers.Replace(tokenizers.Regex(" {2,}"), " ")]
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps + spaces), pre_tokenizers.Metaspace()
    ids = tokenizer.get_vocab()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
    return tokenizer


_OLDER_FILES = {"Roberta": ("merges.txt", _of_merges), "DebertaV2": ("spm.model", _of_sentencepiece)}
