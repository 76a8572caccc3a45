"""`bert-tf prepare`"""

import json

from absl import flags

from bert_tf.cli.corpora import given_tokenizer, new_tokenizer, raw_corpus
from bert_tf.errors import InputError
from bert_tf.pretraining.preparation import claimed, prepare


def run(values: flags.FlagValues) -> None:
    if values.parts > 1 and not values.vocab:
        raise InputError("--parts needs --vocab, so that the machines share one vocabulary")
    corpus = raw_corpus(values)
    with claimed(values.out, corpus, values.part, values.parts):  # Before the vocabulary, which may take long.
        tokenizer = given_tokenizer(values) or new_tokenizer(corpus, values.vocab_size, values)
        counts = prepare(corpus, values.out, tokenizer, values.part, values.parts)
    print(json.dumps(counts))
