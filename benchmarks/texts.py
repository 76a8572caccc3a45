"""The benchmark's data sets, in file order. Speed was tuned on SST-2, which therefore is not among them."""

import random
from pathlib import Path

from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source


def column(file: Path) -> list[str]:
    return [example.texts[0] for example in read_examples("classify", Source(file))]


def for_calibration(file: Path) -> list[str]:
    """The longer of a training file's texts, since most of SST-2's are short phrases."""
    return sorted(random.Random(0).sample(column(file), 1500), key=len)[-300:]


def sentences(data: Path) -> dict[str, list[str]]:
    news = read_examples("tag", Source(data / "conll2003/eng.testb"), True)
    return {
        "Banking77": column(data / "banking77/test.csv"),
        "SMS": column(data / "sms_spam/spam.csv"),
        "CoNLL": [" ".join(example.texts) for example in news],
    }


def passages(data: Path, tokenizer: object, shortest: int = 100) -> dict[str, list[str]]:
    """Of up to 512 tokens."""
    questions = read_examples("qa", Source(data / "squad/dev-v1.1.json"), True)
    found = {
        "IMDB": column(data / "imdb/imdb_small.csv"),
        "SQuAD": list(dict.fromkeys(example.texts[1] for example in questions)),
        "WikiText": (data / "wikitext-2-raw/wiki.test.raw").read_text().splitlines(),
    }
    lengths = {name: tokenizer.tokenize(texts[:1000])["length"].numpy() for name, texts in found.items()}
    return {name: [found[name][row] for row, n in enumerate(lengths[name]) if shortest <= n <= 512] for name in found}
