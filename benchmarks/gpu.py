"""Writes our train steps as StableHLO, with real batches, for gpu_run.py to time on a machine without TensorFlow."""

import itertools
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from absl import flags
from harness import DATA, ROOT
from pretraining import VOCABULARY, batches, unpacked

import bert_tf
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source

FINE_TUNING = {"sst2": "glue/SST-2/train.tsv", "mrpc": "glue/MRPC/train.tsv"}
PRETRAINING = {"pretrain128": (256, 128), "pretrain512": (64, 512)}  # Rows and length.
_RUN_STEPS = 10_000
_MOST_STORED_VALUES = 10_000  # A larger weight is drawn again with its deviation, so that the folder stays small.

_OUT = flags.DEFINE_string("gpu_folder", str(ROOT / "runs" / "gpu"), "Where to write.")
_CASES = flags.DEFINE_list("gpu_cases", [*FINE_TUNING, *PRETRAINING], "Which cases to write.")


def prepare_step(model: object, recipe: object, first_batch: tuple) -> None:
    """As `fit` does before its first step."""
    from bert_tf.training.optimizer import RecipeOptimizer

    model.compile(jit_compile=True)
    model.start_run(recipe, {}, None)
    model.optimizer = RecipeOptimizer(recipe, _RUN_STEPS)
    model.optimizer.build(model.trainable_weights)
    model.build_metrics(first_batch)


def write_steps(model: object, steps: list[tuple], folder: Path, most_values: int = _MOST_STORED_VALUES) -> None:
    """A program for each shape. It takes a batch and the variables, and returns the logs and the changed variables."""
    import tensorflow as tf

    folder.mkdir(parents=True, exist_ok=True)
    function = tf.function(model.train_step, jit_compile=True, autograph=False)
    variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
    by_handle = {id(each.value.handle): each for each in variables}
    programs, arrays, order = {}, {}, []
    for number, batch in enumerate(steps):
        flat = [values.numpy() for values in tf.nest.flatten(batch)]
        arrays |= {f"batch/{number}/{place}": values for place, values in enumerate(flat)}
        if (shapes := str([values.shape for values in flat])) not in programs:
            programs[shapes] = f"step-{len(programs)}.mlir"
            (folder / programs[shapes]).write_text(_portable(function.experimental_get_compiler_ir(batch)("stablehlo")))
        order.append(programs[shapes])
    traced = function.get_concrete_function(steps[0])
    state = [by_handle[id(handle)].numpy() for handle in traced.captured_inputs]
    arrays |= {f"state/{place}": values for place, values in enumerate(state) if values.size <= most_values}
    np.savez_compressed(folder / "arrays.npz", **arrays)
    description = {
        "programs": order,
        "inputs": len(flat),
        "logs": sorted(traced.structured_outputs),
        "state": [[values.shape, float(values.std())] for values in state],
        "tokens": [int(np.sum(batch[0]["padding_mask"])) for batch in steps],
    }
    (folder / "steps.json").write_text(json.dumps(description))


def _portable(program: str) -> str:
    """Without the two ops that TensorFlow leaves in XLA's own dialect."""
    return re.sub(r"mhlo\.erf (\S+) : (\S+)", r"chlo.erf \1 : \2 -> \2", program).replace(
        "mhlo.copy", "stablehlo.convert"
    )


def fine_tuning_steps(model: object, x: list, y: list, batch_size: int) -> Iterator[tuple]:
    from bert_tf.tasks.fitting import for_step
    from bert_tf.training.feeding import calls

    model.compile(jit_compile=True)
    dataset = for_step(model, model.token_batches(model.predictor.labelled(x, y), batch_size, 0).repeat())
    return (batch for [(batch, _)] in calls(model, dataset.skip, range(_RUN_STEPS), 0, itertools.repeat(1)))


def write_fine_tuning(file: str, folder: Path) -> list[list[dict]]:
    """Returns the same batches as transformers takes them."""
    x, y = zip(
        *((each.texts, each.label) for each in read_examples("classify", Source(Path(DATA.value, file)))), strict=True
    )
    model = bert_tf.TextClassifier.from_pretrained(VOCABULARY, labels=["0", "1"])
    steps = list(itertools.islice(fine_tuning_steps(model, list(x), list(y), 32), 100))
    prepare_step(model, bert_tf.Recipe(precision="bfloat16"), steps[0])
    write_steps(model, steps, folder)
    return [
        [
            {"input_ids": ids[mask].tolist(), "token_type_ids": segments[mask].tolist(), "labels": int(label)}
            for ids, segments, mask, label in zip(
                *(features[name].numpy() for name in ("token_ids", "segment_ids", "padding_mask")), labels, strict=True
            )
        ]
        for features, labels in steps
    ]


def write_pretraining(corpus: Path, rows: int, length: int, folder: Path) -> list[list[dict]]:
    """Returns the same examples as transformers takes them, in batches of as many rows."""
    settings = {"batch_size": rows, "short_length": length, "max_length": length, "precision": "bfloat16"}
    model = bert_tf.Pretrainer.from_scratch(bert_tf.Tokenizer.from_pretrained(VOCABULARY), "base", **settings)
    steps = list(batches(corpus, **settings).take(10))
    prepare_step(model, model.recipe, steps[0])
    write_steps(model, steps, folder)
    numbers = ([{name: values.numpy() for name, values in part.items()} for part in batch] for batch in steps)
    examples = [example for batch in numbers for example in unpacked(*batch)]
    return [list(batch) for batch in itertools.batched(examples, rows, strict=False) if len(batch) == rows]


def main() -> None:
    with tempfile.TemporaryDirectory() as corpus:
        if set(_CASES.value) & set(PRETRAINING):
            bert_tf.prepare(Path(DATA.value, "wikipedia-en"), corpus, bert_tf.Tokenizer.from_pretrained(VOCABULARY))
        for name in _CASES.value:
            folder = Path(_OUT.value, name)
            if name in FINE_TUNING:
                examples = write_fine_tuning(FINE_TUNING[name], folder)
            else:
                examples = write_pretraining(Path(corpus), *PRETRAINING[name], folder)
            (folder / "examples.json").write_text(json.dumps(examples, separators=(",", ":")))
    print(f"On the GPU's machine, run: python benchmarks/gpu_run.py {_OUT.value}/*")
