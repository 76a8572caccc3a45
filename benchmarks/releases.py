"""This checkout beside another installation of bert-tf, on each kind of work. It shows what a change has slowed."""

import atexit
import contextlib
import functools
import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from absl import flags
from contender import Job, Predictor, training_result
from harness import DATA, Case, Worker, alternate, print_table, ratio_with_range, rounds

import bert_tf

_OTHER = flags.DEFINE_string("other", None, "The Python of the other installation.")
_MODEL = flags.DEFINE_string("model", "sentence-transformers/all-MiniLM-L6-v2", "A small one shows overhead best.")
_ONLY = flags.DEFINE_string("only", "", "Run only the rows whose names have these words.")

EXPORTS = ("saved_model float32", "saved_model bfloat16", "saved_model int8", "tflite int8")
TASKS = {
    "TokenTagger": {"labels": ["O", "B-X", "I-X"]},
    "MultiLabelClassifier": {"labels": ["a", "b"]},
    **{name: {} for name in ("TextRegressor", "QuestionAnswerer", "MultipleChoice", "TextEmbedder")},
    **{name: {} for name in ("FeatureExtractor", "MaskFiller")},
}
ROWS = {
    "QuestionAnswerer": lambda text: ("What is it about?", text),
    "MultipleChoice": lambda text: (text, ["Yes.", "No."]),
    "MaskFiller": lambda text: f"It [MASK] {text}",
}


class Release:
    """Uses only what the manual shows, so that any release can run it. A job's `work` is a method with arguments."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._work, self._stack = folder, "", contextlib.ExitStack()
        atexit.register(self._stack.close)

    def run(self, job: Job) -> Job:
        if job["work"] != self._work:
            self._stack.close()
            self._work, self._model, (method, *arguments) = job["work"], job["model"], job["work"].split()
            self._run = getattr(self, method)(*arguments)
        return self._run(job)

    def serve(self, form: str, precision: str) -> Callable[[Job], Job]:
        from bert_tf.serving import Client
        from servers import PATH, Server

        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "export")
        self._classifier().export(folder, precision, (self._folder / "dev.txt").read_text().splitlines(), None, 1, form)
        client = Client(f"http://127.0.0.1:{self._stack.enter_context(Server(folder)).rest_port}{PATH}")
        return Predictor({"": lambda texts: client.predict(texts)["probabilities"]}).run

    def predict(self, name: str) -> Callable[[Job], Job]:
        model = getattr(bert_tf, name).from_pretrained(self._model, **TASKS[name])
        return Predictor(
            {"": lambda texts: [[] for _ in model.predict_rows(list(map(ROWS.get(name, str), texts)))]}
        ).run

    def tokenize(self) -> Callable[[Job], Job]:
        import tensorflow as tf

        run = tf.function(self._classifier().tokenizer.tokenize, [tf.TensorSpec([None], tf.string)])
        return Predictor({"": lambda texts: run(tf.constant(texts))["length"].numpy()[:, None]}).run

    def train(self, way: str) -> Callable[[Job], Job]:
        import keras

        model, corpus = self._classifier(), (self._folder / "corpus.txt", self._folder / "dev.txt")

        def run(job: Job) -> Job:
            ends, texts = [], list(itertools.chain(*job["batches"]))
            clock = [
                keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: ends.append(time.perf_counter()))
            ]
            if way == "pretrain":
                pretrainer = bert_tf.Pretrainer.from_scratch(model.tokenizer, size="mini", xla=False, short_length=128)
                settings = {"max_steps": len(job["batches"]), "evaluation_steps": 1000, "batch_size": 16}
                pretrainer.fit(*corpus, callbacks=clock, verbose=False, **settings)
            else:
                train = model.fit if way == "fit" else functools.partial(bert_tf.distill, model, 2)
                train(texts, [0, 1] * (len(texts) // 2), epochs=1, shuffle=False, verbose=0, callbacks=clock)
            return training_result(ends, job, way)

        return run

    def _classifier(self) -> "bert_tf.TextClassifier":
        return bert_tf.TextClassifier.from_pretrained(self._model, labels=["0", "1"], max_length=512)


def measure(workers: dict[str, Worker], sentences: list[str], passages: list[str]) -> Iterator[list[str]]:
    batch, single = Case("32 sentences", 32, 6), Case("One sentence", 1, 80)
    plan = [
        *((f"serve {kind}", case) for kind in EXPORTS for case in (batch, single, Case("8 passages", 8, 1, True))),
        *((f"predict {name}", Case("32 sentences", 32, 3)) for name in TASKS),
        ("tokenize", Case("32 sentences", 32, 500)),
        *((f"train {way}", Case("Steps", 32, 10)) for way in ("fit", "distill", "pretrain")),
    ]
    for work, case in (row for row in plan if _ONLY.value in row[0]):
        count = rounds(3 if work.startswith("train") else 6)
        jobs = [case.job(passages if case.is_long else sentences, number) for number in range(count + 1)]
        results = alternate(workers, [job | {"work": work, "model": _MODEL.value} for job in jobs])
        yield [work, case.title, ratio_with_range(*(done[1:] for done in results.values()))]


def main() -> None:
    import texts

    if not _OTHER.value:
        sys.exit("give --other, the Python of another installation")
    sentences = texts.sentences(Path(DATA.value))["SMS"]
    passages = texts.passages(Path(DATA.value), bert_tf.Tokenizer.from_pretrained(_MODEL.value))["IMDB"]
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        folder = Path(temporary)
        (folder / "corpus.txt").write_text("\n\n".join(passages))
        (folder / "dev.txt").write_text("\n".join(sentences[-64:]))
        pythons = {"this": sys.executable, "other": _OTHER.value}
        workers = {name: stack.enter_context(Worker(pythons[name], "releases", "Release", folder)) for name in pythons}
        print_table(["Work", "Requests", "Our speed over the other's"], measure(workers, sentences, passages))
