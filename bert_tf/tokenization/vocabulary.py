"""A tokenizer's files: its vocabulary, its settings, and what in them we refuse. Nothing here imports TensorFlow."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import normalizers

from bert_tf.errors import InputError, listing, log
from bert_tf.schema.limits import MAX_WORD_CHARACTERS
from bert_tf.settings import Settings, count_in, fill_settings, read_json, refuse_other_values, write_json

CONTINUATION = "##"  # Marks a WordPiece that does not start a word.
NOTABLE_SHARE, REFUSED_SHARE = 0.02, 0.5
_OTHER_MODEL = "Start from a model for its language, such as google-bert/bert-base-multilingual-cased"
_COUNT = "token_count"  # In tokenizer_config.json: how many tokens vocab.txt had when it was saved.
_PADDING_STEPS = (8, 16, 32, 64, 128)  # An embedding table may be padded to a multiple of one of these.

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
    "model": {"continuing_subword_prefix": CONTINUATION, "max_input_chars_per_word": MAX_WORD_CHARACTERS},
    "normalizer": {"clean_text": True},
}

MODULES_FILE = "modules.json"
ENCODING_FILE = "sentence_bert_config.json"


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


def read_vocabulary(path: Path, rows: int | None = None) -> tuple[list[str], TokenizerConfig]:
    """Return the tokens by id, and the settings, of a folder or of a file with a token on each line.

    They must fit an embedding table of `rows` rows, or else the `vocab_size` of the folder's model, if it has one.
    """
    if path.is_file() and path.name != "vocab.txt":  # The files beside it describe some other vocabulary.
        tokens = _read_tokens(path)
        return tokens, _checked(TokenizerConfig(**_shown_settings(tokens)), tokens, path)
    folder = path.parent if path.is_file() else path
    files = TokenizerFiles(folder)
    tokens = _agreed_tokens(folder / "vocab.txt", files)
    values = files.settings()
    if "do_lower_case" not in values:
        # Google's checkpoints state nothing, and like transformers they strip marks whenever they lower the case.
        values = _shown_settings(tokens) | ({"strip_accents": None} if files.model_config else {}) | values
    config = fill_settings(TokenizerConfig, values, source=files.config_file)
    if encoding_settings(folder)[0].get("do_lower_case") and not config.do_lower_case:
        config = dataclasses.replace(config, do_lower_case=True, strip_accents=config.strips_accents)
    files.check_added_tokens(tokens, {getattr(config, name) for name in SPECIAL_TOKENS})
    if rows := rows or count_in(files.model_config, "vocab_size", folder / "config.json"):
        _check_size(folder, files, len(tokens), rows)
    return tokens, _checked(config, tokens, folder)


def write_tokens(file: Path, tokens: Sequence[str]) -> None:
    file.write_text("\n".join(tokens) + "\n", encoding="utf-8", newline="\n")


def write_vocabulary(
    folder: Path,
    tokens: Sequence[str],
    config: TokenizerConfig,
    tokenizer_class: str = "BertTokenizer",
    max_length: int = 512,
) -> None:
    write_tokens(folder / "vocab.txt", tokens)
    # With these two, transformers gives the ids that the model was trained on.
    matching = {"model_max_length": max_length, "split_special_tokens": True}
    values = {"tokenizer_class": tokenizer_class, **dataclasses.asdict(config), **matching}
    write_json(folder / "tokenizer_config.json", values | {_COUNT: len(tokens)})


def _read_tokens(file: Path) -> list[str]:
    try:
        # Not splitlines(): some vocabularies have tokens such as U+2028.
        return file.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is damaged or incomplete, as it is not UTF-8: {error}") from error


def _agreed_tokens(file: Path, files: TokenizerFiles) -> list[str]:
    """transformers prefers `tokenizer.json`, and from release 5 on saves it in place of `vocab.txt`."""
    numbered = files.tokens_by_id()
    if not file.is_file():
        if not numbered:
            raise InputError(f"{file.parent} has neither vocab.txt nor tokenizer.json")
        return [numbered.get(index, "") for index in range(max(numbered) + 1)]
    tokens = _read_tokens(file)
    if numbered:
        # tokenizer.json has trimmed tokens, and a gap where a token is repeated later.
        ours, theirs = (
            {token.rstrip(): index for index, token in pairs} for pairs in (enumerate(tokens), sorted(numbered.items()))
        )
        if differing := ours.items() ^ theirs.items():
            index = min(index for _, index in differing)
            found = [repr(each[index]) if index in each else "nothing" for each in (dict(enumerate(tokens)), numbered)]
            raise InputError(
                f"{file} has {found[0]} on line {index + 1}, where tokenizer.json has {found[1]};"
                " restore the file that was changed, or delete it"
            )
    return tokens


def _check_size(folder: Path, files: TokenizerFiles, count: int, rows: int) -> None:
    """A lost line shifts the id of every later token, so rows without a token need a witness or a round number."""
    saved = count_in(files.config, _COUNT, files.config_file)
    is_download = folder.parent.parent.name.startswith("models--")  # As its authors published it.
    # One spare row is far likelier a lost line than padding.
    is_padded = rows - count > 1 and any(rows == count + -count % step for step in _PADDING_STEPS)
    is_witnessed = count == saved if saved else is_download or is_padded or bool(files.pipeline)
    if count == rows or (count < rows and is_witnessed):
        return
    remedy = f'. If the model was trained with spare rows, put "{_COUNT}": {count} into tokenizer_config.json'
    raise InputError(
        f"{folder}: the vocabulary has {count} tokens, but the model's vocab_size is {rows};"
        f" restore the vocabulary that it was trained with{remedy if count < rows and not saved else ''}"
    )


def _checked(config: TokenizerConfig, tokens: list[str], source: Path) -> TokenizerConfig:
    needed = (config.pad_token, config.unk_token, config.cls_token, config.sep_token)
    if missing := [token for token in needed if token not in tokens]:
        raise InputError(f"{source}: the vocabulary lacks the special token {listing(missing)}")
    return config


def _shown_settings(tokens: list[str]) -> Settings:
    """A vocabulary holds no token that its own normalizer would have changed."""
    words = [token.removeprefix(CONTINUATION) for token in tokens if token[:1] + token[-1:] not in ("[]", "<>")]

    def survived(change: Callable[[str], str]) -> bool:
        """A learnt vocabulary has each of its letters as a token. A few words may have been added later."""
        changed = [word for word in words if change(word) != word]
        return any(len(word) == 1 for word in changed) or len(changed) > len(words) / 100

    if survived(str.lower):
        return {"do_lower_case": False}
    strip = normalizers.BertNormalizer(False, False, strip_accents=True, lowercase=False).normalize_str
    keeps_marks = survived(lambda word: word if word.isascii() else strip(word))
    return {"do_lower_case": True} | ({"strip_accents": False} if keeps_marks else {})


def encoding_settings(folder: Path) -> tuple[Settings, Path]:
    """How sentence-transformers feeds the encoder, and the file that says so. Old releases named it after the model."""
    files = [folder / ENCODING_FILE, *sorted(folder.glob("sentence_*_config.json"))]
    file = next(filter(Path.is_file, files), files[0])
    return read_json(file) if (folder / MODULES_FILE).is_file() else {}, file


def stated_length(folder: Path) -> int | None:
    """The length at which sentence-transformers, or else transformers, cuts this model's texts."""
    (encoding, encoding_file), file = encoding_settings(folder), folder / "tokenizer_config.json"
    tokenizer = read_json(file)
    return (
        count_in(encoding, "max_seq_length", encoding_file)
        or count_in(tokenizer, "model_max_length", file)
        or count_in(tokenizer, "max_len", file)
    )


def check_unknown(unknown: int | np.integer, tokens: int | np.integer, text: str, remedy: str = _OTHER_MODEL) -> None:
    """Report a notable share of `[UNK]`, and refuse text that is mostly that.

    `tokens` counts the text's own, without `[CLS]`, `[SEP]` and padding. `text` names it, as in "the training text".
    A model cannot tell one `[UNK]` from another, yet its loss falls and it guesses masked ones perfectly.
    """
    share = unknown / max(int(tokens), 1)
    found = f"{share:.0%} of the tokens of {text} are [UNK] ({unknown:,} of {tokens:,})"
    if share > REFUSED_SHARE:
        raise InputError(f"{found}: the vocabulary cannot spell it, so the model would learn nothing. {remedy}")
    if share >= NOTABLE_SHARE:
        log.warning("%s: the vocabulary lacks some of its characters. If they matter: %s.", found, remedy)
