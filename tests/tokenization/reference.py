"""Hugging Face `tokenizers` as the oracle, and texts to compare on."""

import functools
import json

import tokenizers
from huggingface_hub import hf_hub_download

import bert_tf
from tests.resources import shared

ours = functools.cache(bert_tf.Tokenizer.from_pretrained)


def load_reference(name):
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.encode_special_tokens = True  # split_special_tokens, in transformers
    return tokenizer


reference = functools.cache(load_reference)


def assert_same_tokens(tokenizer, expected_from, texts):
    found = {key: values.numpy() for key, values in tokenizer.tokenize(texts).items()}
    for row, expected in enumerate(expected_from.encode_batch(texts)):
        ids, start, end = (found[key][row, : found["length"][row]].tolist() for key in ("token_ids", "start", "end"))
        assert ids == expected.ids, ascii(texts[row])
        assert list(zip(start, end, strict=True)) == expected.offsets, ascii(texts[row])


@functools.cache
def shared_text():
    def strings(value):
        if isinstance(value, str):
            yield value
        elif isinstance(value, list | dict):
            for child in value.values() if isinstance(value, dict) else value:
                yield from strings(child)

    lines = set()
    for path in shared("data").rglob("*"):
        if path.is_file():
            content = path.read_text("latin-1" if path.name == "spam.csv" else "utf-8")
            lines.update(strings(json.loads(content)) if path.suffix == ".json" else content.split("\n"))
    return sorted(lines, key=lambda line: (len(line), line))
