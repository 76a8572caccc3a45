"""`bert-tf prepare`"""

import json

from absl import flags

from bert_tf.cli.corpora import raw_corpus, tokenizer_for
from bert_tf.errors import InputError
from bert_tf.pretraining.preparation import prepare


def run(values: flags.FlagValues) -> None:
    if values.parts > 1 and not values.vocab:
        raise InputError("--parts needs --vocab, so that the machines share one vocabulary")
    corpus = raw_corpus(values.corpus, values)
    tokenizer = tokenizer_for(corpus, values.vocab_size, values)
    print(json.dumps(prepare(corpus, values.out, tokenizer, values.part, values.parts)))
