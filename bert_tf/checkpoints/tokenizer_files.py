"""The JSON files in which transformers describes a tokenizer: which of them counts, and what in them we refuse."""

from pathlib import Path

import tokenizers

from bert_tf.checkpoints.stated import refuse_other_values
from bert_tf.errors import InputError, listing
from bert_tf.formats import Settings, read_json
from bert_tf.tokenization.limits import MAX_WORD_CHARACTERS

SPECIAL_TOKENS = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
# These classes build BERT's tokenizer from tokenizer_config.json, and take only the tokens from tokenizer.json.
_BERT_CLASSES = tuple(f"{name}Tokenizer" for name in ("Bert", "DistilBert", "Electra", "MobileBert", "SqueezeBert"))
# These run tokenizer.json as it is.
_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
_NORMALIZER_KEYS = {
    "lowercase": "do_lower_case",
    "strip_accents": "strip_accents",
    "handle_chinese_chars": "tokenize_chinese_chars",
}
_FIXED = {
    "do_basic_tokenize": True,
    "never_split": None,
    "truncation_side": "right",
    "padding_side": "right",
    "word_tokenizer_type": "basic",
    "subword_tokenizer_type": "wordpiece",
    "auto_map": None,
    "fast_tokenizer_files": None,
}
_PARTS = {"model": "WordPiece", "normalizer": "BertNormalizer", "pre_tokenizer": "BertPreTokenizer"}
_FIXED_IN_PARTS: dict[str, Settings] = {"truncation": {"direction": "Right"}, "padding": {"direction": "Right"}}
_FIXED_IN_GENERIC_PARTS: dict[str, Settings] = {
    "model": {"continuing_subword_prefix": "##", "max_input_chars_per_word": MAX_WORD_CHARACTERS},
    "normalizer": {"clean_text": True},
}


class TokenizerFiles:
    """Opening them refuses any tokenizer that would give other ids than ours."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.config_file, self._pipeline_file = folder / "tokenizer_config.json", folder / "tokenizer.json"
        self.config, self.pipeline = read_json(self.config_file), read_json(self._pipeline_file)
        self.model_config = read_json(folder / "config.json") or read_json(folder / "bert_config.json")
        # transformers reads this older file only where tokenizer_config.json does not list the added tokens.
        is_listed = "added_tokens_decoder" in self.config
        self._special = self.config | ({} if is_listed else read_json(folder / "special_tokens_map.json"))
        name = self.config.get("tokenizer_class") or self.model_config.get("tokenizer_class") or _BERT_CLASSES[0]
        self._class = name.removesuffix("Fast")
        self._is_generic = bool(self.pipeline) and self._class in _GENERIC_CLASSES
        if self.pipeline:
            self._check_pipeline()
        if not self._is_generic and self._class not in _BERT_CLASSES:
            raise InputError(f'{folder}: tokenizer_class "{name}" is not supported; BERT uses BertTokenizer')
        refuse_other_values(self.config, _FIXED, self.config_file)

    def settings(self) -> Settings:
        """The fields of `TokenizerConfig` that the files state."""
        normalizer = self.pipeline.get("normalizer", {})
        piped = {ours: normalizer[theirs] for theirs, ours in _NORMALIZER_KEYS.items() if theirs in normalizer}
        stated = {name: self.config[name] for name in _NORMALIZER_KEYS.values() if name in self.config}
        stated = {name: value for name, value in stated.items() if value is not None or name == "strip_accents"}
        special = {name: _content(self._special[name]) for name in SPECIAL_TOKENS if self._special.get(name)}
        if not self._is_generic:
            return piped | stated | special
        return stated | piped | special | {"unk_token": self.pipeline["model"].get("unk_token")} | self._template()[0]

    @property
    def gives_segments(self) -> bool:
        """Whether transformers tells the model which tokens are of a pair's second text."""
        if names := self.config.get("model_input_names"):
            is_passed = "token_type_ids" in names
        else:
            is_passed = self._class not in ("DistilBertTokenizer", "TokenizersBackend")
        return is_passed and (not self._is_generic or self._template()[1])

    def tokens_by_id(self) -> dict[int, str]:
        ids = self.pipeline["model"].get("vocab") if self.pipeline else {}
        if not isinstance(ids, dict):
            raise InputError(f"{self._pipeline_file} is damaged: its model has no vocab")
        return {index: token for token, index in ids.items()}

    def check_added_tokens(self, tokens: list[str], special: set[str]) -> None:
        """Only the special tokens may be listed as added, each with the id that it has in the vocabulary."""
        numbered = [
            *((token["content"], token["id"]) for token in self.pipeline.get("added_tokens", [])),
            *((token["content"], int(at)) for at, token in self.config.get("added_tokens_decoder", {}).items()),
            *read_json(self._folder / "added_tokens.json").items(),
        ]
        added = {token for token, _ in numbered}
        for key in ("additional_special_tokens", "extra_special_tokens"):
            listed = self._special.get(key) or []
            added.update(map(_content, listed.values() if isinstance(listed, dict) else listed))
        if added := added - special:
            raise InputError(f"{self._folder}: added tokens are not supported: {listing(sorted(added))}")
        for token, index in numbered:
            if token in tokens and tokens[index : index + 1] != [token]:
                raise InputError(
                    f"{self._folder}: {token} has the id {tokens.index(token)} in the vocabulary, but {index} in the"
                    " tokenizer's settings; restore the vocabulary that the model was trained with"
                )

    def _check_pipeline(self) -> None:
        for part, kind in _PARTS.items():
            # Old files leave out the model's type.
            found = (self.pipeline.get(part) or {"type": None}).get("type", kind)
            if found != kind:
                raise InputError(f'{self._pipeline_file}: {part} "{found}" is not supported; BERT uses {kind}')
        for part, fixed in (_FIXED_IN_PARTS | (_FIXED_IN_GENERIC_PARTS if self._is_generic else {})).items():
            values = {f"{part}.{key}": value for key, value in (self.pipeline.get(part) or {}).items()}
            refuse_other_values(values, {f"{part}.{key}": value for key, value in fixed.items()}, self._pipeline_file)

    def _template(self) -> tuple[Settings, bool]:
        """The tokens that tokenizer.json puts around texts, and whether a second text gets its own segment."""
        pipeline = tokenizers.Tokenizer.from_file(str(self._pipeline_file))
        pipeline.no_padding()
        pipeline.no_truncation()
        single, pair = pipeline.encode("."), pipeline.encode(".", ".")
        is_bert = (
            single.special_tokens_mask == [1, 0, 1]
            and single.type_ids == [0] * 3
            and pair.ids == single.ids + single.ids[1:]
            and pair.type_ids in ([0] * 5, [0, 0, 0, 1, 1])
        )
        if not is_bert:
            raise InputError(
                f"{self._pipeline_file}: this post_processor is not supported, as it makes a pair into"
                f" {' '.join(pair.tokens)}, of segments {pair.type_ids}; BERT has [CLS] . [SEP] . [SEP]"
            )
        first, _, last = map(pipeline.id_to_token, single.ids)
        return {"cls_token": first, "sep_token": last}, any(pair.type_ids)


def _content(token: str | Settings) -> str:
    return token["content"] if isinstance(token, dict) else token
