"""Runs the commands behind docs/accuracy.md. A run whose result is in --models is not repeated."""

import itertools
import json
import random
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import texts
from absl import flags
from harness import (
    DATA,
    MODELS,
    ROOT,
)

from bert_tf.readers.entities import find_entities
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source

BASE, CASED = "--model google-bert/bert-base-uncased", "--model google-bert/bert-base-cased"
TINY = "--model google/bert_uncased_L-2_H-128_A-2 --config small_model"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2_STUDENT = "--task sst2 --epochs 2 --batch_size 64 --learning_rate 1e-4"


def published(model: str, data: str) -> list[str]:
    return [f"export --model {model} --out {{out}}", f"evaluate --model {{out}} --data {data}"]


def finetuned(options: str, train: str, dev: str | None = None) -> list[str]:
    return [f"finetune {options} --train {train} --dev {dev or train} --out {{out}}"]


def on_banking77(training: str) -> list[str]:
    """It has no dev file, and the test file must play no part in training."""
    return [f"{training} --train banking77/train.csv --out {{out}}", "evaluate --model {out} --data banking77/test.csv"]


# To train on a few thousand rows, a test file stands in for the training file.
FEW_ROWS = {
    "banking77": ("banking77/test.csv", "banking77/train.csv"),
    "conll": ("conll2003/eng.testb", "conll2003/eng.testa"),
}
# Paths are under --data. The last command's output is the result.
RUNS = {
    "ner": published("dslim/bert-base-NER", "conll2003/eng.testb"),
    "ner_raw": published("dslim/bert-base-NER", "conll2003/eng.testb --raw_text"),
    "distilled_squad": published("distilbert/distilbert-base-cased-distilled-squad", "squad/dev-v1.1.json"),
    "large_xquad": published(
        "google-bert/bert-large-uncased-whole-word-masking-finetuned-squad", "xquad/xquad.en.json"
    ),
    "mnli": finetuned(f"{TINY} --task mnli", "glue/MNLI-relaid"),
    "qnli": finetuned(f"{TINY} --task qnli", "glue/QNLI"),
    "qqp": finetuned(f"{TINY} --task qqp", "glue/QQP-part"),
    "wnli": finetuned(f"{TINY} --task wnli", "glue/WNLI"),
    "squad2": finetuned(TINY, "squad/train-v2.0-part.json", "squad/dev-v2.0-part.json"),
    "swag": finetuned(f"{BASE} --config swag --epochs 1", "{swag}", "swag/val-part.csv"),
    "frozen_ner": [
        "{python} {root}/demo/frozen_ner.py --train conll2003/eng.train --dev conll2003/eng.testa"
        " --model google/bert_uncased_L-2_H-128_A-2 --layers 0,1,2"
    ],
    "cola": finetuned(f"{BASE} --task cola", "glue/CoLA"),
    "mrpc": finetuned(f"{BASE} --task mrpc", "glue/MRPC"),
    "mrpc_lora": finetuned(f"{BASE} --task mrpc --config mrpc_lora", "glue/MRPC"),
    "stsb": finetuned(f"{BASE} --task stsb", "glue/STS-B"),
    "rte": finetuned(f"{BASE} --task rte", "glue/RTE"),
    "conll": finetuned(f"{CASED} --config conll_sentences", "conll2003/eng.train", "conll2003/eng.testa"),
    "conll_documents": finetuned(
        f"{CASED} --config conll --document_context", "conll2003/eng.train", "conll2003/eng.testa"
    ),
    **{
        f"conll_{unit}": [
            f"finetune {TINY} --train {train} --out {{out}}",
            "evaluate --model {out} --data conll2003/eng.testa --raw_text",
        ]
        for unit, train in (("words", "conll2003/eng.train"), ("spans", "{spans}"))
    },
    **{
        f"{name}_ensemble": [
            *(f"finetune {TINY} --seed {seed} --train {train} --dev {dev} --out {{out}}/{seed}" for seed in range(3)),
            f"evaluate --model {{out}}/0 --model {{out}}/1 --model {{out}}/2 --data {dev}",
        ]
        for name, (train, dev) in FEW_ROWS.items()
    },
    "sst2": finetuned(f"{BASE} --task sst2", "glue/SST-2"),
    "sst2_student": [
        f"distill --teacher {{folder}}/sst2 --student {MINILM} {SST2_STUDENT} --train glue/SST-2 --dev glue/SST-2"
        " --unlabelled {reviews} --out {out}"
    ],
    "sst2_alone": finetuned(f"--model {MINILM} {SST2_STUDENT}", "glue/SST-2"),
    "squad": [
        f"finetune {BASE} --config squad_one_pass --train squad/train-v1.1-part.json --out {{out}}",
        "evaluate --model {out} --data squad/dev-v1.1.json",
    ],
    "scratch": ["pretrain --corpus wikipedia-en --out {out}"],
    "random": [
        "pretrain --corpus wikipedia-en --vocab {folder}/scratch --max_steps 1 --learning_rate 1e-12 --out {out}"
    ],
    **{
        f"{start}_{name}_{rate}": finetuned(
            f"--model {{folder}}/{start} --config small_model --epochs 10 --learning_rate {rate}", *files
        )
        for name, files in FEW_ROWS.items()
        for rate in ("5e-4", "2e-3")
        for start in ("scratch", "random")
    },
    "banking77": on_banking77(f"finetune {BASE} --config banking77"),
    "banking77_student": on_banking77(f"distill --teacher {{folder}}/banking77 --student {MINILM}"),
    "banking77_outputs": on_banking77(f"distill --teacher {{folder}}/banking77 --student {MINILM} --hidden_weight 0"),
    "banking77_alone": on_banking77(f"finetune --model {MINILM} --config distill"),
}

_RUNS = flags.DEFINE_list("runs", list(RUNS), "Which runs to make, in this order.")
flags.register_validator("runs", lambda names: set(names) <= set(RUNS), f"choose from {', '.join(RUNS)}")


def review_sentences(data: Path) -> list[str]:
    """Unlabelled text like SST-2's: sentences of IMDB reviews."""
    found = re.split(r"<br />|(?<=[.!?]) ", "<br />".join(texts.column(data / "imdb/imdb_small.csv")))
    return random.Random(0).sample([each.strip() for each in found if 5 <= len(each.split()) <= 30], 16_000)


def as_spans(conll: Path) -> Iterator[dict]:
    """Each sentence as doccano would export it."""
    for example in read_examples("tag", Source(conll)):
        starts = list(itertools.accumulate((len(word) + 1 for word in example.texts), initial=0))
        spans = [[starts[first], starts[last + 1] - 1, kind] for kind, first, last in find_entities(example.label)]
        yield {"text": " ".join(example.texts), "label": spans}


def run(name: str, data: Path, folder: Path) -> dict:
    shutil.rmtree(folder / name, ignore_errors=True)  # What an interrupted run left.
    places = {
        "out": folder / name,
        "swag": folder / "swag-train.jsonl",
        "spans": folder / "conll-spans.jsonl",
        "reviews": folder / "reviews.txt",
        "folder": folder,
        "root": ROOT,
        "python": sys.executable,
    }
    if name == "swag":  # The first 91 of these 500 rows are the dev file.
        places["swag"].write_bytes(b"".join((data / "swag/val-500.jsonl").read_bytes().splitlines(True)[91:]))
    if name == "conll_spans":
        places["spans"].write_text("".join(json.dumps(row) + "\n" for row in as_spans(data / "conll2003/eng.train")))
    if name == "sst2_student":
        places["reviews"].write_text("\n".join(review_sentences(data)))
    start = time.monotonic()
    for command in RUNS[name]:
        program = [] if command.startswith("{python}") else [Path(sys.executable).with_name("bert-tf")]
        arguments = [word.format(**places) for word in shlex.split(command)]
        output = subprocess.check_output([*program, *arguments], cwd=data)
        print(name, output.decode().strip(), file=sys.stderr)
    return json.loads(output) | {"minutes": round((time.monotonic() - start) / 60, 1)}


def main() -> None:
    folder = Path(MODELS.value).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    for name in _RUNS.value:
        if not (result := folder / f"{name}.json").is_file():
            result.write_text(json.dumps(run(name, Path(DATA.value), folder)))
        print(name, result.read_text(), flush=True)
