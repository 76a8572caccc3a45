"""The time and the peak memory in which ModernBERT answers one text, at several lengths, each in a new process."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from absl import flags
from harness import DATA, print_table

import bert_tf

_MODEL = flags.DEFINE_string("model", "answerdotai/ModernBERT-base", "It must have positions for the longest text.")
_LENGTHS = flags.DEFINE_list("lengths", ["2048", "8192"], "In tokens.")
_FORMATS = flags.DEFINE_list("formats", ["keras", "saved_model", "tflite"], "What answers.")
_ANSWER = """
import json, os, sys, time
import bert_tf
from contender import process_megabytes
model, text = bert_tf.load(sys.argv[1]), sys.stdin.read()
model.predict(["A first text."])
start = time.perf_counter()
model.predict([text])
print(json.dumps([round(time.perf_counter() - start, 1), process_megabytes(os.getpid(), "VmHWM")]))
"""


def measure(folder: Path, text: str) -> list[float]:
    command = [sys.executable, "-c", _ANSWER, folder]
    return json.loads(subprocess.check_output(command, input=text, text=True, cwd=Path(__file__).parent))


def main() -> None:
    model = bert_tf.load(_MODEL.value, "embed", max_length=max(map(int, _LENGTHS.value)))
    text = Path(DATA.value, "wikitext-2-raw/wiki.test.raw").read_text()[: 20 * model.max_length]
    ends = model.tokenizer.tokenize(text)["end"][0].numpy()
    texts = {length: text[: ends[int(length) - 2]] for length in _LENGTHS.value}
    with tempfile.TemporaryDirectory() as temporary:
        model.save_pretrained(Path(temporary, "keras"))
        for name in set(_FORMATS.value) - {"keras"}:
            model.export(Path(temporary, name), format=name)
        rows = (
            [name, length, *measure(Path(temporary, name), texts[length])]
            for name in _FORMATS.value
            for length in texts
        )
        print_table(["Model", "Tokens", "Seconds", "Peak MB"], rows)
