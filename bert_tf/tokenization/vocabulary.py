"""A tokenizer's vocabulary and settings, read from a folder and written to one. Nothing here imports TensorFlow."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import normalizers

from bert_tf.errors import InputError, listing, log, quoted
from bert_tf.schema.limits import MAX_WORD_CHARACTERS
from bert_tf.settings import Settings, count_in, fill_settings, read_json, write_json
from bert_tf.tokenization.pipeline import CONTINUATION, AddedToken, Pipeline
from bert_tf.tokenization.template import Template
from bert_tf.tokenization.tokenizer_files import GENERIC_CLASS, PIPELINE_FILE, SPECIAL_TOKENS, TokenizerFiles

NOTABLE_SHARE, REFUSED_SHARE = 0.02, 0.5
_OTHER_MODEL = "Start from a model for its language, such as google-bert/bert-base-multilingual-cased"
_COUNT = "token_count"  # In tokenizer_config.json: how many tokens vocab.txt had when it was saved.
_PADDING_STEPS = (8, 16, 32, 64, 128)  # An embedding table may be padded to a multiple of one of these.
FIRST_SETTINGS = ("do_lower_case", "strip_accents", "tokenize_chinese_chars", *SPECIAL_TOKENS)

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
    # A `tokenizer.json`, for any tokenizer but BERT's without added tokens. It replaces the first three settings.
    pipeline: str | None = dataclasses.field(default=None, repr=False)
    gives_segments: bool = True  # If not, the pipeline's segment ids are all taken as 0.

    @property
    def strips_accents(self) -> bool:
        return self.do_lower_case if self.strip_accents is None else self.strip_accents

    @property
    def special_tokens(self) -> set[str]:
        """Typed in a text, they stay text."""
        return {getattr(self, name) for name in SPECIAL_TOKENS}

    def template(self, ids: Mapping[str, int], pipeline: Pipeline | None) -> Template:
        """`pipeline` is this one's, parsed."""
        if pipeline is None:
            separator = (ids[self.sep_token],)
            return Template((ids[self.cls_token],), separator, separator, ids[self.pad_token])
        found = pipeline.template(ids[self.pad_token])
        return found if self.gives_segments else dataclasses.replace(found, second_segment=0, last_segment=None)


type Vocabulary = tuple[list[str], TokenizerConfig]  # The tokens are by id.


def read_vocabulary(path: Path, rows: int | None = None) -> Vocabulary:
    """That of a folder, or of a file with a token on each line.

    It must fit an embedding table of `rows` rows, or else the `vocab_size` of the folder's model, if it has one.
    """
    if path.is_file() and path.name not in ("vocab.txt", PIPELINE_FILE):  # The files beside it describe another.
        tokens = _read_tokens(path)
        return tokens, _checked(TokenizerConfig(**_shown_settings(tokens)), tokens, path)
    return vocabulary_of(TokenizerFiles(path.parent if path.is_file() else path), rows)


def vocabulary_of(files: TokenizerFiles, rows: int | None = None) -> Vocabulary:
    is_lowered = bool(encoding_settings(files.folder)[0].get("do_lower_case"))  # By sentence-transformers.
    tokens, config = (_read_word_piece if files.is_word_piece else _read_pipeline)(files, is_lowered)
    if rows := rows or count_in(files.model_config, "vocab_size", files.folder / "config.json"):
        _check_size(files.folder, files, len(tokens), rows)
    return tokens, _checked(config, tokens, files.folder)


def _read_word_piece(files: TokenizerFiles, is_lowered: bool) -> Vocabulary:
    tokens, values = _agreed_tokens(files.folder / "vocab.txt", files), files.word_piece_settings()
    if "do_lower_case" not in values:
        # Google's checkpoints state nothing, and like transformers they strip marks whenever they lower the case.
        values = _shown_settings(tokens) | ({"strip_accents": None} if files.model_config else {}) | values
    config = fill_settings(TokenizerConfig, values, source=files.config_file)
    if is_lowered and not config.do_lower_case:
        config = dataclasses.replace(config, do_lower_case=True, strip_accents=config.strips_accents)
    added, template = files.added_tokens(), files.template
    is_bert = not template or (len(template.start) == len(template.end) == 1 and template.middle == template.end)
    if is_bert and all(token.content in config.special_tokens and token.content in tokens for token in added):
        _check_ids(added, tokens, files.folder)
        return tokens, config
    tokenizer = library_tokenizer(tokens, _checked(config, tokens, files.folder))
    if template:
        tokenizer.post_processor = files.tokenizer.post_processor
    return _piped(tokenizer, added, dataclasses.replace(config, gives_segments=files.gives_segments), files.folder)


def _read_pipeline(files: TokenizerFiles, is_lowered: bool) -> Vocabulary:
    tokenizer = files.tokenizer
    if is_lowered:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])])
    values = {"do_lower_case": False, "gives_segments": files.gives_segments} | files.special_tokens()
    config = fill_settings(TokenizerConfig, values, source=files.config_file)
    return _piped(tokenizer, files.added_tokens(), config, files.pipeline_file)


def _piped(
    tokenizer: tokenizers.Tokenizer, added: Sequence[AddedToken], config: TokenizerConfig, source: Path | str
) -> Vocabulary:
    options = [{name: value for name, value in token._asdict().items() if name != "id"} for token in added]
    tokenizer.add_tokens([tokenizers.AddedToken(**each) for each in options])
    pipeline = Pipeline.of(tokenizer)
    pipeline.check(source)
    pipeline.keep_as_text(config.special_tokens)
    _check_ids(added, tokens := pipeline.tokens, source)
    return tokens, dataclasses.replace(config, pipeline=pipeline.serialized())


def _check_ids(added: Sequence[AddedToken], tokens: list[str], source: Path | str) -> None:
    for index, token, *_ in added:
        if index >= 0 and tokens[index : index + 1] != [token]:
            found = f"the id {tokens.index(token)}" if token in tokens else "no id"
            raise InputError(
                f"{source}: {token} has {found} in the vocabulary, but {index} in the tokenizer's settings;"
                " restore the vocabulary that the model was trained with"
            )


def library_tokenizer(tokens: Sequence[str], config: TokenizerConfig) -> tokenizers.Tokenizer:
    """The same tokenizer in Hugging Face `tokenizers`."""
    if config.pipeline:
        return tokenizers.Tokenizer.from_str(config.pipeline)
    ids = {token: index for index, token in enumerate(tokens)}
    model = tokenizers.models.WordPiece(ids, unk_token=config.unk_token, max_input_chars_per_word=MAX_WORD_CHARACTERS)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.tokenize_chinese_chars,
        strip_accents=config.strips_accents,
        lowercase=config.do_lower_case,
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        tokenizers.pre_tokenizers.BertPreTokenizer(),
        tokenizers.decoders.WordPiece(),
    )
    ends = [(token, ids[token]) for token in (config.sep_token, config.cls_token)]
    tokenizer.post_processor = tokenizers.processors.BertProcessing(*ends)
    return tokenizer


def with_new_tokens(vocabulary: Vocabulary, wanted: Sequence[str]) -> tuple[Vocabulary, dict[int, list[int]]]:
    """Add those that are not one piece already. Also returns, by its id, the pieces that each new token had."""
    if isinstance(wanted, str) or not all(isinstance(token, str) and token.strip() for token in wanted):
        raise InputError(f"added_tokens must be a list of texts, none of them blank, not {quoted(wanted)}")
    tokens, config = vocabulary
    tokenizer, added, pieces = library_tokenizer(tokens, config), dict[str, AddedToken](), dict[int, list[int]]()
    tokenizer.encode_special_tokens = True
    has_spaces, passed = not isinstance(tokenizer.model, tokenizers.models.WordPiece), []
    for token in map(str.strip, wanted):
        # As it stands inside a sentence.
        own, before = (tokenizer.encode(text, add_special_tokens=False).ids for text in (f"a {token}", "a"))
        own, read = own[len(before) :], tokenizer.normalizer.normalize_str(token) if tokenizer.normalizer else token
        if token in config.special_tokens or not read.strip():
            raise InputError(f"{token!a:.60} cannot be added, as it is a special token or the tokenizer drops it")
        if (
            read in added
            or tokenizer.token_to_id(token) is not None
            or (len(own) == 1 and tokens[own[0]] != config.unk_token)
        ):
            passed.append(token)
            continue
        # A word is not looked for inside longer ones. Chinese and the like put no space between words.
        is_word = bool(re.fullmatch(r"(?=[\0-\u0dff]+$)\w(.*\w)?", token))
        added[read] = AddedToken(len(tokens) + len(added), token, is_word, lstrip=has_spaces, normalized=True)
        pieces[added[read].id] = own
    known = f" {len(passed):,} are in it already: {listing(passed, 5)}." if passed else ""
    shown = listing([quoted(token.content) for token in added.values()], 5) or "none"
    log.info("Added %d of the %d tokens to the vocabulary: %s.%s", len(added), len(wanted), shown, known)
    return (_piped(tokenizer, list(added.values()), config, "added_tokens") if added else vocabulary), pieces


def write_tokens(file: Path, tokens: Sequence[str]) -> None:
    file.write_text("\n".join(tokens) + "\n", encoding="utf-8", newline="\n")


def write_vocabulary(
    folder: Path,
    tokens: Sequence[str],
    config: TokenizerConfig,
    tokenizer_class: str = "BertTokenizer",
    max_length: int = 512,
    fills_masks: bool = False,
) -> None:
    values = {"tokenizer_class": tokenizer_class, **{name: getattr(config, name) for name in FIRST_SETTINGS}}
    if config.pipeline:
        (folder / PIPELINE_FILE).write_text(config.pipeline, encoding="utf-8")
        template = config.template({config.pad_token: 0}, Pipeline(config.pipeline))
        inputs = ["input_ids", *["token_type_ids"] * template.second_segment, "attention_mask"]
        values |= {"tokenizer_class": GENERIC_CLASS, "model_input_names": inputs}
        values |= {"padding_side": "right" if template.start else "left"}
        values |= {} if config.mask_token in tokens else {"mask_token": None}
    else:
        write_tokens(folder / "vocab.txt", tokens)
    # With these two, transformers gives the ids that the model was trained on. But it must find a typed mask.
    values |= {"model_max_length": max_length, "split_special_tokens": not fills_masks}
    write_json(folder / "tokenizer_config.json", values | {_COUNT: len(tokens)})


def write_for_apps(
    folder: Path, tokens: Sequence[str], config: TokenizerConfig, length: int, is_padded: bool, fills_masks: bool
) -> None:
    """The `tokenizer.json` with which any binding of `tokenizers` gives a flatbuffer's rows."""
    tokenizer = library_tokenizer(tokens, config)
    if fills_masks and not config.pipeline:  # A pipeline has it already.
        tokenizer.add_special_tokens([config.mask_token])
    tokenizer.enable_truncation(length)
    if is_padded:
        tokenizer.enable_padding(length=length, pad_id=tokens.index(config.pad_token), pad_token=config.pad_token)
    tokenizer.save(str(folder / PIPELINE_FILE), pretty=False)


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
    is_witnessed = (
        count == saved if saved else is_download or is_padded or bool(files.pipeline) or not files.is_word_piece
    )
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
