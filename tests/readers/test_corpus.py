import gzip
import io
import logging
import os
import subprocess
import sys
import tarfile
import textwrap
import zipfile
from pathlib import Path

import pytest

from bert_tf.errors import InputError
from bert_tf.readers.corpus import RawCorpus

CASES = Path(__file__).parents[1] / "cases" / "corpora"
HELP_PAGES = [
    ["Cards", "Your card arrives in five days. See tracking."],
    ["Fees are low."],
    ["Refunds take ten days. They go to the same card."],
]
PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


def documents(paths, **settings):
    found = {}
    for number, text in RawCorpus.find(paths, **settings).paragraphs():
        found.setdefault(number, []).append(text)
    return list(found.values())


def help_pages():
    return {file.name: file.read_bytes() for file in sorted((CASES / "help_pages").iterdir())}


def packed(name, files):
    buffer = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for member, content in files.items():
                archive.writestr(member, content)
        return buffer.getvalue()
    compression = {".tgz": "gz", ".gz": "gz", ".xz": "xz", ".bz2": "bz2"}.get(Path(name).suffix, "")
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for member, content in files.items():
            (entry := tarfile.TarInfo(member)).size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def test_a_folder_gives_its_prose_and_names_the_rest_before_any_is_read(tmp_path, caplog):
    others = {"photo.png": PNG, "photo": PNG, "empty.jsonl": b"", "empty.parquet": b"", "blank.csv": b"\n"}
    others |= {"site.css": b"p {}", "map.xml": b"<urlset/>", "scan": b"%PDF-1.7", "README.md": b"About this folder"}
    for name, content in (help_pages() | others).items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "gone.txt").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with caplog.at_level(logging.INFO, "bert_tf"):
        next(RawCorpus.find(tmp_path).paragraphs())
        for name in (*others, "logo.svg", "manual.pdf", "gone.txt", "loop", "pipe"):
            assert any(f"/{name}" in line for line in caplog.messages if line.startswith("Passed over")), name
        assert documents(tmp_path) == HELP_PAGES
    assert "Reading 3 files" in caplog.text and "'Cards'" in caplog.text and "Read 3 documents" in caplog.text


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tgz", "a.tar.xz", "a.tar.bz2", "a.zip", "download"])
def test_an_archive_reads_as_its_folder_does(tmp_path, name, caplog):
    files = {f"./pages/{member}": content for member, content in help_pages().items()}
    files |= {"__MACOSX/._a.txt": b"Not prose", "../b.txt.gz": gzip.compress(b"Packed twice.")}
    (tmp_path / name).write_bytes(packed(name, files))
    assert documents(tmp_path) == [*HELP_PAGES, ["Packed twice."]]
    assert "pages/manual.pdf" in caplog.text


@pytest.mark.parametrize(("name", "kept"), [("a.tar", 1024), ("a.tar", 1100), ("a.tgz", -5), ("a.zip", -30)])
def test_an_archive_that_is_cut_short_is_refused(tmp_path, name, kept):
    (tmp_path / name).write_bytes(packed(name, {"a.txt": b"One.", "b.txt": b"Two."})[:kept])
    with pytest.raises(InputError, match=f"{name} cannot be unpacked"):
        documents(tmp_path)


def test_a_mistake_in_an_archive_is_named_by_its_member(tmp_path):
    (tmp_path / "a.zip").write_bytes(packed("a.zip", {"in/b.jsonl": b'{"text": "One line of it"}\n{"text": '}))
    with pytest.raises(InputError, match=r"a\.zip/in/b\.jsonl line 2"):
        documents(tmp_path)


def test_html_gives_a_paragraph_for_each_block(tmp_path):
    (tmp_path / "page").write_text(
        "<!DOCTYPE html><script>if (a < b) go()</script><nav><a>Home</a></nav><h1>Fish &amp; chips</h1><!-- draft -->"
        "<p>Un<b>beat</b>able,\n  <a href='/x'>truly</a>.<ul><li>One<li>Two</ul><pre><code>ls -l</code></pre>"
    )
    assert documents(tmp_path) == [["Fish & chips", "Unbeatable, truly.", "One", "Two"]]


def test_a_file_is_read_once_however_it_is_named(tmp_path):
    (tmp_path / "texts").mkdir()
    (file := tmp_path / "texts/a.txt").write_text("Once.")
    (tmp_path / "texts/b.txt").symlink_to(file)
    (tmp_path / "texts/c.txt").hardlink_to(file)
    (tmp_path / "other").symlink_to(tmp_path / "texts")
    assert documents([file, f"{tmp_path}/texts/../texts/a.txt", f"file://{file}", tmp_path, f"{tmp_path}/**"]) == [
        ["Once."]
    ]


def test_a_models_files_are_no_text(tmp_path):
    (tmp_path / "run").mkdir()
    for name, text in {"run/vocab.txt": "[PAD]", "run/tokenizer_config.json": "{}", "run/notes.txt": "Mine."}.items():
        (tmp_path / name).write_text(text)
    assert documents(tmp_path) == documents(f"{tmp_path}/*/*.txt") == [["Mine."]]


def test_reading_a_corpus_loads_no_tensorflow():
    code = "import sys; from bert_tf.readers.corpus import RawCorpus; list(RawCorpus.find(sys.argv[1]).texts())"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'tensorflow' not in sys.modules", CASES / "help_pages"], check=True
    )


def test_a_line_is_a_document_unless_the_file_has_blank_lines_or_wrapped_prose(tmp_path):
    tweets = [f"my card {'really ' * (count % 9)}broke on day {count}" for count in range(40)]
    wrapped = textwrap.wrap(". ".join(tweets * 2), 70)
    for lines, expected in [(tweets, 40), (["", *tweets, ""], 40), ([*tweets, "", *tweets], 2), (wrapped, 1)]:
        (tmp_path / "corpus.txt").write_text("\r\n".join(lines))
        assert len(documents(tmp_path / "corpus.txt")) == expected
