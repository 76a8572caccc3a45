"""A `tokenizer.json`: its parts, and which of them we refuse. Nothing here imports TensorFlow."""

import functools
import hashlib
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple, Self

import tokenizers

from bert_tf.errors import InputError, listing
from bert_tf.settings import Settings, refuse_other_values
from bert_tf.tokenization.characters import WHITESPACE
from bert_tf.tokenization.template import Template
from bert_tf.tokenization.words import Trimming

CONTINUATION = "##"  # Marks a WordPiece that does not start a word.
WORD_CHARACTERS = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}" + "\u200c\u200d"  # No `single_word` token may touch one.
MOST_ADDED_TOKENS = 20_000

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
# GPT-2's character for each byte.
BYTE_ALPHABET = "".join(chr(byte if byte in _PRINTABLE else 256 + _UNPRINTABLE.index(byte)) for byte in range(256))
_UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]

_NORMALIZERS = (
    *("BertNormalizer", "Lowercase", "StripAccents", "Nmt", "NFC", "NFD", "NFKC", "NFKD"),
    *("Precompiled", "Replace", "Strip"),
)
# The regular expressions of published normalizers, as RE2 must be given them.
_EXPRESSIONS = {" {2,}": " {2,}", r"\s+": f"[{WHITESPACE}]+", r"\s{2,}|[\n\r\t]": f"[{WHITESPACE}]{{2,}}|[\n\r\t]"}
# For each model, the pre-tokenizers that may come before it.
_PRE_TOKENIZERS = {
    "WordPiece": [["BertPreTokenizer"]],
    "BPE": [["ByteLevel"]],
    "Unigram": [["Metaspace"], ["WhitespaceSplit", "Metaspace"]],
}
# By a part's type, the settings of which we implement one value.
_FIXED: dict[str, Settings] = {
    "BPE": {"dropout": 0, "continuing_subword_prefix": "", "end_of_word_suffix": "", "ignore_merges": False},
    "Unigram": {"byte_fallback": False},
    "ByteLevel": {"use_regex": True},
    "Metaspace": {"split": True},
}
_LISTS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "post_processor": "processors"}


class AddedToken(NamedTuple):
    id: int
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False  # It is looked for after the normalizer, and not before.
    special: bool = False


def re2_pattern(described: Settings) -> str:
    """For the `pattern` of a part."""
    if "Regex" in described:
        return _EXPRESSIONS[described["Regex"]]
    return re.sub("[^A-Za-z0-9]", lambda found: f"\\x{{{ord(found[0]):x}}}", described["String"])


def bare_tokenizer(**parts: Settings | None) -> tokenizers.Tokenizer:
    """These parts around a model to which every text is one token."""
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    return tokenizers.Tokenizer.from_str(json.dumps({"model": model, **parts}, ensure_ascii=False))


def read_template(processor: tokenizers.processors.PostProcessor | None, pad: int, source: Path | str) -> Template:
    """From what it does to one text and to two."""
    tokenizer = bare_tokenizer()
    tokenizer.post_processor = processor
    single, pair = tokenizer.encode("?"), tokenizer.encode("?", "?")
    places = [at for at, is_special in enumerate(pair.special_tokens_mask) if not is_special]
    if len(places) == 2:
        first, second = places
        start, middle, end = (
            tuple(pair.ids[at]) for at in (slice(first), slice(first + 1, second), slice(second + 1, None))
        )
        last = pair.type_ids[-1] if pair.type_ids[-1] != pair.type_ids[second] else None
        template = Template(start, middle, end, pad, pair.type_ids[second], last)
        rows = [(each.ids, each.type_ids) for each in (single, pair)]
        if middle and end and template.second_segment < 2 and rows == [template.row([0]), template.row([0], [0])]:
            return template
    raise InputError(
        f"{source}: this post_processor is not supported, as it makes a pair into {' '.join(pair.tokens)}, of segments"
        f" {pair.type_ids}; BERT has [CLS] ? [SEP] ? [SEP]"
    )


class Pipeline:
    """The JSON is as `tokenizers` writes it today, whatever release wrote the file."""

    def __init__(self, serialized: str) -> None:
        self.parts: Settings = json.loads(serialized)
        self.model: Settings = self.parts["model"]

    @classmethod
    def of(cls, tokenizer: tokenizers.Tokenizer) -> Self:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return cls(tokenizer.to_str())

    def template(self, pad: int) -> Template:
        return read_template(bare_tokenizer(post_processor=self.parts["post_processor"]).post_processor, pad, "")

    def serialized(self) -> str:
        return json.dumps(self.parts, ensure_ascii=False)

    def digest(self) -> str:
        """Of what decides a text's pieces. A score's last digit may change each time `tokenizers` reads it."""
        scores = [round(score, 4) for _, score in self.model["vocab"]] if self.model["type"] == "Unigram" else None
        words = [{key: step[key] for key in step if key != "trim_offsets"} for step in self.steps("pre_tokenizer")]
        added = [token for token in self.added_tokens if not token.special]
        parts = [self.steps("normalizer"), words, added, self.model.get("merges"), scores]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def steps(self, part: str) -> list[Settings]:
        """Those of "normalizer", "pre_tokenizer" or "post_processor"."""

        def flat(step: Settings) -> list[Settings]:
            return [inner for each in step[_LISTS[part]] for inner in flat(each)] if _LISTS[part] in step else [step]

        return flat(self.parts[part]) if self.parts[part] else []

    def check(self, source: Path | str) -> None:
        if (kind := self.model["type"]) not in _PRE_TOKENIZERS:
            raise InputError(f'{source}: model "{kind}" is not supported; use one of: {listing(_PRE_TOKENIZERS)}')
        if (found := [step["type"] for step in self.steps("pre_tokenizer")]) not in _PRE_TOKENIZERS[kind]:
            wanted = " or ".join(map(" with ".join, _PRE_TOKENIZERS[kind]))
            raise InputError(f'{source}: pre_tokenizer "{listing(found)}" is not supported; {kind} needs {wanted}')
        for step in self.steps("normalizer"):
            if step["type"] not in _NORMALIZERS:
                raise InputError(f'{source}: normalizer "{step["type"]}" is not supported')
            if (expression := step.get("pattern", {}).get("Regex")) not in (None, *_EXPRESSIONS):
                raise InputError(f'{source}: normalizer "Replace" is not supported with the pattern {expression!r}')
        for step in (self.model, *self.steps("pre_tokenizer")):
            refuse_other_values(step, _FIXED.get(step["type"], {}), Path(source))
            if step.get("prepend_scheme") == "first":
                raise InputError(f"{source}: prepend_scheme='first' is not supported")
        if kind == "BPE" and any(BYTE_ALPHABET[byte] not in self.model["vocab"] for byte in _UTF8_BYTES):
            raise InputError(f"{source}: a byte-level BPE model that lacks a token for some bytes is not supported")
        if kind == "Unigram" and self.model["unk_id"] is None:
            raise InputError(f"{source}: a Unigram model without unk_id is not supported")
        if (count := len(self.added_tokens)) > MOST_ADDED_TOKENS:
            raise InputError(f"{source}: {count:,} added tokens are past the limit of {MOST_ADDED_TOKENS:,}")

    @property
    def added_tokens(self) -> list[AddedToken]:
        return [AddedToken(**token) for token in self.parts["added_tokens"]]

    @functools.cached_property
    def model_tokens(self) -> list[str]:
        """By id, without the added ones."""
        vocabulary = self.model["vocab"]
        if not isinstance(vocabulary, dict):
            return [piece for piece, _ in vocabulary]
        return _by_id([], ((id, token) for token, id in vocabulary.items()))

    @property
    def tokens(self) -> list[str]:
        return _by_id(self.model_tokens, ((token.id, token.content) for token in self.added_tokens))

    def keep_as_text(self, special: Collection[str]) -> None:
        """These added tokens are not looked for in a text, and all others are."""
        for token in self.parts["added_tokens"]:
            token["special"] = token["content"] in special

    def trimming(self) -> Trimming | None:
        trimmer = next((step for step in self.steps("post_processor") if step.get("trim_offsets")), None)
        return (
            Trimming(self.tokens, trimmer["add_prefix_space"])
            if trimmer and self.model["type"] != "WordPiece"
            else None
        )

    def splitter(self, special: Collection[str]) -> tokenizers.Tokenizer:
        """Without the template. To it the `special` tokens are text, even where a Unigram model has them as pieces."""
        parts = self.parts | {"post_processor": None}
        if self.model["type"] == "Unigram":
            # No word has a space. They are renamed, since dropping one would move the ids of the others.
            pieces = [(f" {piece}" if piece in special else piece, score) for piece, score in self.model["vocab"]]
            added = [
                each | {"content": f" {each['content']}"} if each["special"] else each
                for each in self.parts["added_tokens"]
            ]
            parts |= {"model": self.model | {"vocab": pieces}, "added_tokens": added}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(parts, ensure_ascii=False))
        tokenizer.encode_special_tokens = True
        return tokenizer


def _by_id(tokens: list[str], numbered: Iterable[tuple[int, str]]) -> list[str]:
    found = dict(enumerate(tokens)) | dict(numbered)
    return [found.get(id, "") for id in range(max(found, default=-1) + 1)]
