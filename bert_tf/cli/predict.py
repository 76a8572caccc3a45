"""`bert-tf predict`"""

import sys

import orjson
from absl import flags

from bert_tf.cli.commands import typed_flags
from bert_tf.cli.tables import answer_batches, read_table
from bert_tf.tasks.loading import load


def run(values: flags.FlagValues) -> None:
    examples = read_table(values.data, values, labelled=False)
    model = load(values.model, **typed_flags(values, ["max_length"]))
    for answers in answer_batches(model, examples):
        rows = (dict(zip(answers, row, strict=True)) for row in zip(*answers.values(), strict=True))
        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
        sys.stdout.buffer.write(b"".join(orjson.dumps(row, option=options) for row in rows))
