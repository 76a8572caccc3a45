"""`bert-tf vocab`"""

import json
import os

from absl import flags

from bert_tf import formats, storage
from bert_tf.cli.commands import typed_flags
from bert_tf.cli.corpora import new_tokenizer, raw_corpus
from bert_tf.errors import InputError, listing
from bert_tf.pretraining.prepared import VOCABULARY_FILES


def run(values: flags.FlagValues) -> None:
    is_file = values.out.endswith(".txt")
    if is_file and values.cased and typed_flags(values, ["strip_accents"]).get("strip_accents"):
        raise InputError("a file of tokens cannot say that it keeps case and strips accents; give a folder as --out")
    folder, name = os.path.split(values.out) if is_file else (values.out, "vocab.txt")
    corpus = raw_corpus(values)
    corpus.check_output(folder or ".", [name] if is_file else VOCABULARY_FILES)
    with storage.locked(values.out):
        if storage.exists(file := storage.join(folder, name)):
            raise InputError(f"{file} already exists; give another --out, or delete it")
        # In a model's folder, a vocab.txt would be taken for the model's.
        if name == "vocab.txt" and (held := formats.kind_of(folder or ".") or listing(formats.model_files_in(folder))):
            raise InputError(f"{folder or '.'} holds {held}; give another --out")
        storage.check_writable(folder or ".")
        tokenizer = new_tokenizer(corpus, values.vocab_size, values)
        tokenizer.save_pretrained(values.out)
    print(json.dumps({"path": file, "vocab_size": len(tokenizer.vocabulary)}))
