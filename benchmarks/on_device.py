"""Size, accuracy and one sentence's time of SST-2 classifiers in each TFLite precision, in Python and in Chromium."""

import contextlib
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from absl import flags
from harness import DATA, ROOT, alternate, print_table, ratio_with_range, rounds, timed
from playwright.sync_api import sync_playwright

import bert_tf
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source

LENGTH, CALIBRATING_ROWS, ROUND_ROWS, BROWSER_ROWS = 64, 96, 10, 7
TIMED_IN_PAGE = """async (texts) => {
    const [model] = await (await import("./models.js")).models, times = [];
    for (const text of texts) {
        const start = performance.now();
        await model.answer(text);
        times.push(performance.now() - start);
    }
    return times;
}"""

_MODELS = flags.DEFINE_list("classifiers", None, "Folders of models that were fine-tuned on SST-2.", required=True)
_PRECISIONS = flags.DEFINE_list("precisions", ["float32", "float16", "int8", "int4"], "Ratios are to int8, if given.")


@contextlib.contextmanager
def served_page(export: Path) -> Iterator[str]:
    command = [sys.executable, ROOT / "demo/web/build.py", f"--model={export}", f"--out={export}-page", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def browser_milliseconds(export: Path, texts: list[str]) -> float:
    with served_page(export) as address, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(address)
        return statistics.median(page.evaluate(TIMED_IN_PAGE, texts)[2:])


def measure(name: str, folder: Path) -> Iterator[list[str]]:
    data, model = Path(DATA.value) / "glue/SST-2", bert_tf.load(name)
    calibrating = [each.texts for each in read_examples("classify", Source(data / "test.tsv"), False)][
        :CALIBRATING_ROWS
    ]
    dev = list(read_examples("classify", Source(data / "dev.tsv")))
    texts, labels = [each.texts[0] for each in dev], [each.label for each in dev]

    def export(precision: str, length: int | None) -> Path:
        out = folder / f"{precision}-{length}"
        return model.export(out, precision, calibrating, max_loss=1, format="tflite", fixed_length=length)

    exports = {precision: export(precision, None) for precision in _PRECISIONS.value}
    loaded = {precision: bert_tf.LiteModel(path) for precision, path in exports.items()}
    scores = {precision: lite.score(texts, labels)["accuracy"] for precision, lite in loaded.items()}
    workers = {
        precision: timed(lambda job, lite=lite: [lite.predict([text]) for text in job["texts"]])
        for precision, lite in loaded.items()
    }
    times = alternate(workers, [{"texts": texts[at * ROUND_ROWS :][:ROUND_ROWS]} for at in range(rounds(5))])
    for precision, path in exports.items():
        yield [
            *(
                Path(name).name,
                precision,
                f"{(path / 'model.tflite').stat().st_size / 1e6:.1f}",
                f"{scores[precision]:.4f}",
            ),
            f"{statistics.median(each['seconds'] for each in times[precision]) * 1000 / ROUND_ROWS:.1f}",
            ratio_with_range(times[precision], times["int8"]) if "int8" in times else "",
            f"{browser_milliseconds(export(precision, LENGTH), texts[:BROWSER_ROWS]):.0f}",
        ]


def main() -> None:
    header = ["Model", "Precision", "MB", "Accuracy", "Python, ms", "Speed over int8's", "Browser, ms"]
    for name in _MODELS.value:
        with tempfile.TemporaryDirectory() as folder:
            print_table(header, measure(name, Path(folder)))
