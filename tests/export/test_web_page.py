"""`demo/web`, in Chromium."""

import itertools
import shutil
import subprocess
import sys

import pytest

import bert_tf
from tests.resources import ROOT, TINY
from tests.serving.playground import MARKUP

BUILD = [sys.executable, ROOT / "demo/web/build.py"]
LENGTH = 32
ODD = [
    MARKUP,
    "Café naïve ÉCOLE",
    "Zoe\u0308 Straße",
    "👩‍👩‍👧 ❤️ 🇫🇷",
    "北京 and 서울",
    "ΟΔΟΣ İstanbul",
    "</textarea> &amp; [SEP]",
]
ODD += ["a\u200bb\u00a0c\u00add", "x" * 120, "مَرْحَبًا\n\tAda", "Ada went to Paris, as usual. " * 12]
SHOWN = """() => ({
    label: document.querySelector("strong").textContent,
    score: Number(document.querySelector("data").value),
    entities: [...document.querySelectorAll("mark")].map((mark) => [...mark.children].map((each) => each.textContent)),
    elements: document.querySelectorAll("img, b").length,
    fits: document.documentElement.scrollWidth <= innerWidth,
})"""


@pytest.mark.skipif(not shutil.which("npm"), reason="npm is not on the PATH")
def test_the_page_shows_pythons_labels_and_entities(page, trained, sample, tmp_path):
    """The tagger's head is random, so that every way in which tags can follow each other occurs."""
    tagger = bert_tf.TokenTagger.from_pretrained(TINY, labels=["O", "B-<b>A", "I-<b>A", "I-B", "E-B", "S-B"])
    models = [
        model.export(tmp_path / model.task.name, format="tflite", fixed_length=LENGTH) for model in (trained, tagger)
    ]
    copies = [model.merged_copy() for model in (trained, tagger)]
    for copy in copies:
        copy.max_length = LENGTH
    odd = itertools.cycle([*ODD, "", "", ""])
    texts = ["", *(f"{text[:20]}{next(odd)}{text[20:]}" for text in sample[0][:99])]

    requests, arguments = [], [f"--model={folder}" for folder in models]
    page.on("request", lambda request: requests.append(request.url))
    with subprocess.Popen([*BUILD, *arguments, "--port=0", f"--out={tmp_path}/page"], stdout=subprocess.PIPE) as server:
        try:
            page.goto(address := server.stdout.readline().decode().strip())
            assert page.wait_for_selector("#status:not([data-state=loading])").get_attribute("data-state") == "ready"
        finally:
            server.kill()
    assert address.startswith("http://127.0.0.1:") and all(url.startswith(address) for url in requests)
    for text, labelled, tagged in zip(texts, *(copy.predict_rows(texts) for copy in copies), strict=True):
        page.fill("#text", text)
        page.keyboard.press("Control+Enter")
        assert page.wait_for_selector("#status:not([data-state=running])").get_attribute("data-state") == "done"
        assert page.evaluate(SHOWN) == {
            "label": labelled["label"],
            "score": pytest.approx(labelled["score"], abs=1e-3),
            "entities": list(map(list, zip(tagged["entity"], tagged["type"], strict=True))),
            "elements": 0,
            "fits": True,
        }, text


def test_a_model_folder_is_refused_with_the_way_to_export_it(trained_folder, tmp_path):
    built = subprocess.run(
        [*BUILD, f"--model={trained_folder}", f"--out={tmp_path}/page"], capture_output=True, text=True
    )
    assert built.returncode == 1 and "--fixed_length 128" in built.stderr and not list(tmp_path.iterdir())
