"""Trains an embedder on SQuAD's questions and passages, beside sentence-transformers with the same settings."""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from absl import flags
from contender import UNTIMED_STEPS, Job
from harness import DATA, Worker, alternate, print_table, ratio_with_range, rounds

BATCH_SIZE, MAX_LENGTH, DEV_QUESTIONS = 32, 256, 2000

_MODEL = flags.DEFINE_string("model", "google/bert_uncased_L-2_H-128_A-2", "The encoder.")
_STEPS = flags.DEFINE_integer("steps", 150, "Of a run, which starts from the pretrained model.")
_RATE = flags.DEFINE_float("learning_rate", 3e-4, "The peak.")
_SCORES = flags.DEFINE_bool("scores", True, "Whether to score each run's model.")


class Ours:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def run(self, job: Job) -> Job:
        import bert_tf

        model, ends = bert_tf.TextEmbedder.from_pretrained(job["model"], max_length=MAX_LENGTH), []
        import keras

        clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: ends.append(time.perf_counter()))
        settings = {"batch_size": BATCH_SIZE, "learning_rate": job["rate"], "precision": "float32"}
        model.fit(job["rows"], epochs=1, shuffle=False, callbacks=[clock], verbose=0, **settings)
        model.save_pretrained(self._folder / "ours")
        return {"seconds": ends[-1] - ends[UNTIMED_STEPS - 1]}


class SentenceTransformers:
    """A bare loop with fused AdamW, and our schedule, decay and clipping."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def run(self, job: Job) -> Job:
        import torch
        import transformers
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

        model, ends = SentenceTransformer(job["model"], device="cpu").train(), []
        model.max_seq_length, loss, steps = (
            MAX_LENGTH,
            MultipleNegativesRankingLoss(model),
            len(job["rows"]) // BATCH_SIZE,
        )
        groups = [
            {
                "params": [each for each in model.parameters() if (each.ndim > 1) == decays],
                "weight_decay": 0.01 * decays,
            }
            for decays in (True, False)
        ]
        optimizer = torch.optim.AdamW(groups, job["rate"], eps=1e-6, fused=True)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, round(steps / 10), steps)
        for start in range(0, len(job["rows"]), BATCH_SIZE):
            rows = job["rows"][start : start + BATCH_SIZE]
            loss([model.preprocess([row[name] for row in rows]) for name in ("query", "positive")], None).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            ends.append(time.perf_counter())
        model.save(str(self._folder / "theirs"))
        return {"seconds": ends[-1] - ends[UNTIMED_STEPS - 1]}


def questions(name: str, count: int, seed: int) -> list[dict[str, str]]:
    articles = json.loads(Path(DATA.value, "squad", name).read_text())["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    rows = [
        {"query": each["question"], "positive": paragraph["context"]}
        for paragraph in paragraphs
        for each in paragraph["qas"]
    ]
    return random.Random(seed).sample(rows, count)


def main() -> None:
    import bert_tf

    def scored(name: str | Path) -> str:
        found = bert_tf.TextEmbedder.from_pretrained(name, max_length=MAX_LENGTH).score(dev) if _SCORES.value else {}
        return ", ".join(f"{metric} {found[metric]:.3f}" for metric in ("mrr", "ndcg_at_10") if found)

    dev, results, rows = questions("dev-v1.1.json", DEV_QUESTIONS, 0), {"ours": [], "theirs": []}, []
    with (
        tempfile.TemporaryDirectory() as folder,
        Worker(sys.executable, "retrieval", "Ours", Path(folder)) as ours,
        Worker(sys.executable, "retrieval", "SentenceTransformers", Path(folder)) as theirs,
    ):
        for seed in range(rounds(2)):
            training = questions("train-v1.1-part.json", _STEPS.value * BATCH_SIZE, seed)
            workers = dict([("ours", ours), ("theirs", theirs)][:: -1 if seed % 2 else 1])
            for name, done in alternate(
                workers, [{"model": _MODEL.value, "rate": _RATE.value, "rows": training}]
            ).items():
                results[name] += done
            rows.append(
                [seed, *(f"{results[name][-1]['seconds']:.1f} s; {scored(Path(folder, name))}" for name in results)]
            )
    print_table(["Draw", "Ours", "sentence-transformers"], rows)
    print(f"\nBefore training: {scored(_MODEL.value)}. Our speed over its: {ratio_with_range(*results.values())}")
