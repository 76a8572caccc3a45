"""Has a release write one of everything that users store, and packs it with that release's own answers.

    PYTHON_OF_THE_RELEASE tests/stored/write.py tests/stored/VERSION.tar.xz

It calls only what the manual shows. The archive's `{ROOT}` stands for the folder that it is unpacked into.
"""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import keras
import numpy as np

import bert_tf

SAMPLE = Path(__file__).resolve().parents[2] / "demo" / "support_messages.csv"
TEXTS = ["Where is my parcel?", "I was charged twice for one order.", "Café: the app won't open"]
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))
# By folder: the class, its settings, and what it is asked.
MODELS = {
    "classify": ("TextClassifier", {"labels": ["a", "b", "c"], "pairs": False}, TEXTS),
    "classify_pairs": ("TextClassifier", {"labels": ["no", "yes"], "pairs": True}, PAIRS),
    "classify_either": ("TextClassifier", {"labels": ["no", "yes"]}, TEXTS),
    "multi_label": ("MultiLabelClassifier", {"labels": ["a", "b", "c"], "threshold": 0.4}, TEXTS),
    "regress": ("TextRegressor", {"pairs": False, "max_length": 12}, TEXTS),
    "tag": ("TokenTagger", {"labels": ["O", "B-X", "I-X"]}, TEXTS),
    "qa": ("QuestionAnswerer", {"no_answer_threshold": 50.0}, PAIRS),
    "choice": ("MultipleChoice", {}, [(text, TEXTS) for text in TEXTS]),
    "embed": ("TextEmbedder", {"pooling": "max", "normalize": True}, TEXTS),
    "features": ("FeatureExtractor", {"layers": "0,1"}, TEXTS),
    "fill_mask": ("MaskFiller", {"top_k": 2}, ["Where is my [MASK]?"]),
}
_STEPS = "--precision float32 --checkpoint_steps 20 --max_steps 200 --batch_size 4 --learning_rate 0.001"
RUNS = {
    "finetune": f"finetune --model base --train train.csv --dev train.csv --keep_best f1 {_STEPS}",
    "distill": f"distill --teacher teacher --student 1 --train train.csv {_STEPS}",
    "pretrain": f"pretrain --corpus corpus.txt --size size.toml --vocab_size 200 --max_length 48 {_STEPS}",
    "pretrain_prepared": f"pretrain --corpus prepared --model base --max_length 48 --short_length 32 {_STEPS}",
}


def command(arguments: str) -> list[str]:
    return [str(Path(sys.executable).with_name("bert-tf")), *arguments.split()]


def plain(answers):
    return {name: np.asarray(values).tolist() for name, values in answers.items()}


def write_models(texts, labels):
    keras.utils.set_random_seed(0)
    tokenizer = bert_tf.learn_vocabulary("corpus.txt", vocab_size=200)
    tokenizer.save_pretrained("vocabulary")
    bert_tf.prepare("corpus.txt", "prepared", tokenizer)
    bert_tf.Pretrainer.from_scratch(tokenizer, "laptop", size="size.toml").save_pretrained("base")
    expected = {}
    for name, (kind, settings, rows) in MODELS.items():
        model = getattr(bert_tf, kind).from_pretrained("base", **settings)
        expected[name] = plain(model.predict(rows))
        model.save_pretrained(f"folders/{name}")
        model.save(f"{name}.keras")
        model.export(f"saved_models/{name}")
        model.export(f"tflite/{name}", format="tflite")

    model = bert_tf.TextClassifier.from_pretrained("base", labels=sorted(set(labels)))
    model.fit(texts, labels, lora_rank=2, learning_rate=1e-2, epochs=2, precision="float32", verbose=0)
    expected["lora"] = plain(model.predict(TEXTS))
    model.save_adapter("adapter")
    model.save("lora.keras")
    model.save_pretrained("teacher")

    tokens = {name: values for name, values in tokenizer(TEXTS).items() if name in ("token_ids", "padding_mask")}
    symbols = {name: keras.Input((None,), dtype=values.dtype, name=name) for name, values in tokens.items()}
    pooled = bert_tf.BertEncoder.from_pretrained("base")(symbols)["pooled_output"]
    own = keras.Model(symbols, keras.layers.Dense(2)(pooled))
    own.save("own.keras")
    Path("expected.json").write_text(json.dumps(expected | {"own": own(tokens).numpy().tolist()}))


def write_runs():
    """Each run twice: to its end, and broken off after a checkpoint."""
    for name, arguments in RUNS.items():
        subprocess.run(command(f"{arguments} --out unbroken/{name}"), check=True)
        process = subprocess.Popen(command(f"{arguments} --out broken/{name}"))
        while process.poll() is None and not list(Path("broken", name).glob("checkpoints/step-*/state.json")):
            time.sleep(0.002)
        process.terminate()
        if process.wait() != 128 + signal.SIGTERM:
            raise RuntimeError(f"{name} was not broken off")


def main(archive: Path) -> None:
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        texts, labels = zip(*(line.rsplit(",", 1) for line in SAMPLE.read_text().splitlines()[1:]), strict=True)
        shutil.copy(SAMPLE, "train.csv")
        Path("corpus.txt").write_text("\n\n".join("\n".join(texts[at : at + 10]) for at in range(0, len(texts), 10)))
        sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
        lines = [f"{key} = {value}\n" for key, value in (sizes | {"initializer_range": 0.3}).items()]
        Path("size.toml").write_text("".join(lines))
        write_models(list(texts), list(labels))
        write_runs()
        for logs in list(Path().glob("*/*/logs")):  # Their names hold the host's.
            shutil.rmtree(logs)
        for file in Path().rglob("*.json"):
            file.write_text(file.read_text().replace(root, "{ROOT}"))
        with tarfile.open(archive, "w:xz", preset=9) as packed:
            packed.add(".")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
