"""A model's vocabulary and tokenizer settings on disk."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from tokenizers import normalizers

from bert_tf.checkpoints.stated import count_in, encoding_settings
from bert_tf.checkpoints.tokenizer_files import SPECIAL_TOKENS, TokenizerFiles
from bert_tf.errors import InputError, listing
from bert_tf.formats import write_json
from bert_tf.settings import fill_settings

_TOKENIZER_CLASSES = {"bert": "BertTokenizer", "distilbert": "DistilBertTokenizer"}
_COUNT = "token_count"  # In tokenizer_config.json: how many tokens vocab.txt had when it was saved.
_PADDING_STEPS = (8, 16, 32, 64, 128)  # An embedding table may be padded to a multiple of one of these.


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
    folder: Path, tokens: Sequence[str], config: TokenizerConfig, model_type: str = "bert", max_length: int = 512
) -> None:
    write_tokens(folder / "vocab.txt", tokens)
    # With these two, transformers gives the ids that the model was trained on.
    matching = {"model_max_length": max_length, "split_special_tokens": True}
    values = {"tokenizer_class": _TOKENIZER_CLASSES[model_type], **dataclasses.asdict(config), **matching}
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


def _shown_settings(tokens: list[str]) -> dict[str, bool]:
    """A vocabulary holds no token that its own normalizer would have changed."""
    words = [token.removeprefix("##") for token in tokens if token[:1] + token[-1:] not in ("[]", "<>")]

    def survived(change: Callable[[str], str]) -> bool:
        """A learnt vocabulary has each of its letters as a token. A few words may have been added later."""
        changed = [word for word in words if change(word) != word]
        return any(len(word) == 1 for word in changed) or len(changed) > len(words) / 100

    if survived(str.lower):
        return {"do_lower_case": False}
    strip = normalizers.BertNormalizer(False, False, strip_accents=True, lowercase=False).normalize_str
    keeps_marks = survived(lambda word: word if word.isascii() else strip(word))
    return {"do_lower_case": True} | ({"strip_accents": False} if keeps_marks else {})
