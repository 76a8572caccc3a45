"""`bert-tf vocab`"""

import json

from absl import flags

from bert_tf import storage
from bert_tf.cli.corpora import raw_corpus
from bert_tf.errors import InputError
from bert_tf.pretraining.preparation import learn_vocabulary


def run(values: flags.FlagValues) -> None:
    file = values.out if values.out.endswith(".txt") else storage.join(values.out, "vocab.txt")
    if storage.exists(file):
        raise InputError(f"{file} already exists; give another --out, or delete it")
    tokenizer = learn_vocabulary(raw_corpus(values.corpus, values), values.vocab_size, bool(values.cased))
    tokenizer.save_pretrained(values.out)
    print(json.dumps({"path": file, "vocab_size": len(tokenizer.vocabulary)}))
