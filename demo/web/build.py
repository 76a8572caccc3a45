"""Builds a static page around fixed-length exports, and serves it on loopback. Run it with `make web`."""

import contextlib
import functools
import http.server
import json
import shutil
import subprocess
import sys
from pathlib import Path

from absl import app, flags

from bert_tf import InputError, storage
from bert_tf.readers.entities import parse_tag
from bert_tf.schema import formats, stored_task
from bert_tf.schema.classify import NO_LABEL
from bert_tf.settings import Settings
from bert_tf.tokenization.python_tokenizer import PythonTokenizer

HERE = Path(__file__).parent
MODULES = HERE / "node_modules"
INDEX = "models.json"

_MODEL = flags.DEFINE_multi_string("model", None, "A fixed-length TFLite folder. Give several to run all.")
_OUT = flags.DEFINE_string("out", "build/web", "The page's folder.")
_PORT = flags.DEFINE_integer("port", 8080, "0 takes a free one.", 0, 65535)
_SERVE = flags.DEFINE_bool("serve", True, "With --noserve, it only builds.")


def page_settings(folder: Path) -> Settings:
    """What `models.js` needs to know of an export."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    if "fixed_length" not in (stored := formats.TFLITE.read(folder)):
        raise InputError(f"{folder} is no fixed-length export; make one with --format tflite --fixed_length 128")
    formats.TFLITE.verify(folder)
    task, tokenizer = stored_task(stored), PythonTokenizer(folder)
    if task.device_output != "probabilities" or task.reads_pairs:
        raise InputError(f'the page classifies and tags single texts, but {folder} is for "{task.name}" or for pairs')
    template = tokenizer.template
    if template.last_segment:
        raise InputError(f"{folder} is an XLNet, whose segment ids the page does not make")
    settings = stored | {"name": folder.resolve().name, "start": template.start, "end": template.end}
    if task.name != "tag":
        thresholds = getattr(task, "label_thresholds", None)
        return settings | {"no_label": NO_LABEL, "thresholds": None if thresholds is None else thresholds.tolist()}
    if not (folder / "vocab.txt").is_file():
        raise InputError(f"the page finds words only with BERT's tokenizer, without added tokens; {folder} has another")
    tags = [
        {
            "type": tag.type,
            "kind": tag.type.casefold(),
            "inside": tag.prefix != "O",
            "opens": tag.opens,
            "closes": tag.closes,
        }
        for tag in map(parse_tag, stored["labels"])
    ]
    return settings | {"tags": tags, **template.word_windows(task.max_length)._asdict()}


def copy_libraries(target: Path) -> None:
    if not (npm := shutil.which("npm")):
        raise InputError("the page's libraries are installed with npm; install Node.js")
    stamp = MODULES / ".package-lock.json"
    if not stamp.is_file() or stamp.stat().st_mtime < (HERE / "package-lock.json").stat().st_mtime:
        subprocess.run(
            [npm, "ci", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=HERE, check=True, stdout=sys.stderr
        )
    target.mkdir()
    for pattern in ("litert_wasm_internal.*", "litert_wasm_compat_internal.*"):
        for file in (MODULES / "@litertjs/core/wasm").glob(pattern):
            shutil.copy(file, target)
    shutil.copy(MODULES / "@huggingface/tokenizers/dist/tokenizers.min.mjs", target / "tokenizers.js")
    shutil.copy(MODULES / "@litertjs/wasm-utils/dist/index.js", target / "wasm-utils.js")
    # An import map would be an inline script, which the page's policy forbids.
    core = (MODULES / "@litertjs/core/dist/index.js").read_text(encoding="utf-8")
    (target / "litert.js").write_text(core.replace('"@litertjs/wasm-utils"', '"./wasm-utils.js"'), encoding="utf-8")


def build(exports: list[Path], out: Path) -> None:
    if out.exists() and not (out / INDEX).is_file() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} holds other files, which would be served with the page; give another --out")
    models = [page_settings(folder) | {"folder": f"model{number}"} for number, folder in enumerate(exports, 1)]
    older = [str(file.relative_to(out)) for file in out.glob("model[0-9]*/*")]
    with storage.replaced(out, INDEX, stale=older) as staged:
        copy_libraries(staged / "lib")
        for name in ("index.html", "page.css", "page.js", "models.js"):
            shutil.copy(HERE / name, staged)
        for folder, model in zip(exports, models, strict=True):
            (staged / model["folder"]).mkdir()
            for name in (formats.MODEL_FILE, "tokenizer.json"):
                shutil.copy(folder / name, staged / model["folder"])
        (staged / INDEX).write_text(json.dumps(models))


class Files(http.server.SimpleHTTPRequestHandler):
    def end_headers(self) -> None:
        self.send_header("Cache-Control", "no-cache")  # Or a browser would pair new labels with the last build's model.
        super().end_headers()

    def log_message(self, *_: object) -> None:
        pass


def serve(folder: Path, port: int) -> None:
    try:
        server = http.server.ThreadingHTTPServer(("127.0.0.1", port), functools.partial(Files, directory=folder))
    except OSError as error:
        raise InputError(f"port {port}: {error.strerror}; give another --port, or 0 for a free one") from error
    with server:
        print(f"http://127.0.0.1:{server.server_port}/", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()


def main(_: list[str]) -> None:
    if not _MODEL.value:
        sys.exit('error: name an export, as in make web ARGS="--model models/phone"')
    try:
        build(list(map(Path, _MODEL.value)), out := Path(_OUT.value))
        print(f"The page is in {out}.", file=sys.stderr)
        if _SERVE.value:
            serve(out, _PORT.value)
    except (InputError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    app.run(main)
