"""`bert-tf evaluate`"""

import json

from absl import flags

from bert_tf.cli.commands import typed_flags
from bert_tf.cli.tables import read_table, score
from bert_tf.tasks.loading import load


def run(values: flags.FlagValues) -> None:
    examples = list(read_table(values.data, values))
    model = load(values.model, **typed_flags(values, ["max_length"]))
    print(json.dumps(score(model, examples, values.data)))
