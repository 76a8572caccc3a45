import gzip
import json

import numpy as np
import pytest
import tensorflow as tf
import tokenizers

import bert_tf
from bert_tf.pretraining import preparation
from bert_tf.pretraining.preparation import split_sentences
from bert_tf.pretraining.prepared import PreparedCorpus, Text, read_shard
from bert_tf.readers import corpus as corpus_module
from bert_tf.readers.corpus import RawCorpus

DOCUMENTS = [["Café au lait", "It is hot. Dr. Who drinks it!"], ["Tea", "It is not. So there."]]
PLAIN = "\n\n".join(map("\n".join, DOCUMENTS))
JSON_LINES = "".join(
    json.dumps({"id": "1", "title": "x", "Text": "\ud83d\n\n".join(lines)}) + "\n\n" for lines in DOCUMENTS
)
EXTRACTED = "".join(f'<doc id="1" title="x">\n{title}\n\n{body}\n\n</doc>\n' for title, body in DOCUMENTS)


def whole_text(folder):
    return Text.join([read_shard(f"{folder}/{shard.name}") for shard in PreparedCorpus(folder).shards])


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(preparation, "SHARD_CHARACTERS", 1000)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", PLAIN.encode()),
        ("a.txt", ("\n \n" + PLAIN.replace("\n\n", "\n\n\n")).replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.txt", PLAIN.encode("utf-16")),
        ("a.TXT.GZ", gzip.compress(PLAIN.encode("cp1252"))),
        ("wiki_00", EXTRACTED.encode()),
        ("wiki_00", JSON_LINES.encode()),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode())),
        ("a.json", JSON_LINES.encode("utf-8-sig")),
    ],
    ids=range(8),
)
def test_every_form_of_a_corpus_gives_the_same_documents(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "README.md").write_text("Not text to learn from.")
    expected = [(number, line) for number, lines in enumerate(DOCUMENTS) for line in lines]
    for path in (tmp_path, f"file://{tmp_path}/{name}", tmp_path / f"{name[0]}*"):
        assert list(RawCorpus.find(path).paragraphs()) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "there is no text"),
        ("a.txt.gz", gzip.compress(PLAIN.encode())[:-9], "damaged or incomplete"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not a whole JSON value"),
    ],
    ids=range(3),
)
def test_a_bad_corpus_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(bert_tf.InputError, match=message):
        list(RawCorpus.find(tmp_path).paragraphs())


@pytest.mark.parametrize("spaces", range(20))
def test_a_long_line_is_read_in_pieces_that_keep_its_words_and_its_document(tmp_path, monkeypatch, spaces):
    monkeypatch.setattr(corpus_module, "_LINE_CHARACTERS", 20)
    words = [f"w{number}" for number in range(100)]
    (tmp_path / "a.txt").write_text("x" * spaces + " " + " ".join(words) + "\nnext\n\nother")
    found = list(RawCorpus.find(tmp_path).paragraphs())
    assert max(len(text) for _, text in found) <= 20
    assert " ".join(text for number, text in found if number == 0).split()[-101:] == [*words, "next"]
    assert found[-1] == (1, "other")


def test_sentences_end_at_full_stops_but_not_at_abbreviations():
    sentences = ["Mr. J. Doe paid $3.50 in the U.S. today. ", 'He said "why?" ', "好。", "Fine"]
    assert split_sentences("".join(sentences)) == sentences


def test_a_learnt_vocabulary_is_repeatable_and_its_ids_are_those_of_tokenizers(corpus_file, corpus, tmp_path):
    again = bert_tf.learn_vocabulary(corpus_file, 300)
    assert again.vocabulary == corpus.tokenizer.vocabulary
    assert len(set(again.vocabulary)) == 300
    again.save_pretrained(file := str(tmp_path / "tokens.txt"))
    assert bert_tf.Tokenizer.from_pretrained(file).vocabulary == again.vocabulary
    expected = tokenizers.BertWordPieceTokenizer(file).encode(corpus_file.read_text(), add_special_tokens=False).ids
    assert whole_text(corpus.folder).tokens.tolist() == expected
    assert again.unk_id not in expected
    assert corpus.documents == 12


def test_a_cut_short_preparation_is_finished_without_redoing_shards(corpus_file, corpus, tmp_path, small_shards):
    counts = bert_tf.prepare(corpus_file, tmp_path, corpus.tokenizer)
    first, *_, last = sorted(tmp_path.glob("*.tfrecord"))
    written = first.stat().st_mtime_ns
    last.unlink()
    (tmp_path / "part-00000.json").unlink()
    with pytest.raises(bert_tf.InputError, match="is unfinished"):
        PreparedCorpus(tmp_path)
    assert bert_tf.prepare(corpus_file, tmp_path, corpus.tokenizer) == counts
    assert first.stat().st_mtime_ns == written
    np.testing.assert_equal(whole_text(tmp_path), whole_text(corpus.folder))

    first.write_bytes(first.read_bytes()[:-9])
    with pytest.raises(bert_tf.InputError, match=f"{first.name} is missing or damaged"):
        whole_text(tmp_path)


def test_machines_share_a_corpus_in_object_storage(corpus, small_shards):
    for name in "abc":
        with tf.io.gfile.GFile(f"ram://text/{name}.txt", "w") as file:
            file.write(f"{name} order. " * 600)  # One document, of several shards.
    paths = [f"ram://text/{name}.txt" for name in "abc"]
    bert_tf.prepare(paths, "ram://prepared", corpus.tokenizer, part=1, parts=2)
    with pytest.raises(bert_tf.InputError, match="again for part 0"):
        PreparedCorpus("ram://prepared")
    bert_tf.prepare(paths, "ram://prepared", corpus.tokenizer, part=0, parts=2)
    text = whole_text("ram://prepared")
    assert (len(text.tokens), len(text.lengths), len(set(text.documents))) == (5400, 1800, 3)


def test_a_folder_with_other_content_is_not_prepared_into(corpus_file, corpus, tiny_tokenizer):
    with pytest.raises(bert_tf.InputError, match="prepared with other vocabulary"):
        bert_tf.prepare(corpus_file, corpus.folder, tiny_tokenizer)
    with pytest.raises(bert_tf.InputError, match="already exists"):
        bert_tf.prepare(corpus_file, corpus_file.parent, tiny_tokenizer)
