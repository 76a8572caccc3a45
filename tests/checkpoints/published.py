"""Small models as other libraries save them, and edits to their files."""

import json

import torch
import transformers

WORDS = "the red kettle is on sale how long does delivery take query passage cafe"
# Cased, and with every letter, so that any text has ids that depend on the tokenizer's settings.
LETTERS = [*"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZé"]
TOKENS = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *".,:?好"),
    *(LETTERS + [f"##{letter}" for letter in LETTERS] + WORDS.split()),
]
TEXTS = ["How long does Delivery take?", "The Red Kettle is on sale", "", "Café, 好好. " * 30]


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def write_peer_model(folder, head="Model", **config):
    """A small random model, as transformers saves it."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(**{"vocab_size": len(TOKENS), "initializer_range": 0.3} | sizes | config)
    getattr(transformers, f"Bert{head}")(config).save_pretrained(folder)
    transformers.BertTokenizer({token: index for index, token in enumerate(TOKENS)}).save_pretrained(folder)
    return folder
