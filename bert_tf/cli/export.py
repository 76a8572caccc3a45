"""`bert-tf export`"""

import json
from pathlib import Path

from absl import flags

from bert_tf.cli.commands import typed_flags
from bert_tf.tasks.loading import load_trainable


def run(values: flags.FlagValues) -> None:
    model = load_trainable(values.model, **typed_flags(values, ["max_length", "pairs"]))
    folder = model.export(Path(values.out))
    print(json.dumps({"path": str(folder), "version": int(folder.name)}))
