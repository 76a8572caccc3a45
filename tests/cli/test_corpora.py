"""`vocab`, `prepare` and `pretrain`, on corpora and flags that could go wrong without a word."""

import json
import logging
import os
import shutil
import struct
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import bert_tf
from bert_tf import storage
from bert_tf.pretraining import preparation
from bert_tf.pretraining.batches import SplitCorpus
from bert_tf.pretraining.prepared import PreparedCorpus
from bert_tf.pretraining.recipe import resolved
from tests.resources import TINY

CASES = Path(__file__).parents[1] / "cases" / "corpora"


@pytest.fixture
def command(command):
    """These commands print one JSON line."""
    return lambda line: command(line)[0]


@pytest.fixture
def pretrain(command, size_file):
    quick = f"--size {size_file} --max_steps 2 --batch_size 4 --noxla --precision float32"
    return lambda flags: command(f"pretrain {quick} {flags}")


@pytest.fixture
def sharded(corpus_file, corpus, tmp_path, monkeypatch):
    """A prepared corpus of six shards, with two documents in each."""
    monkeypatch.setattr(preparation, "SHARD_CHARACTERS", 600)
    bert_tf.prepare(corpus_file, folder := tmp_path / "sharded", corpus.tokenizer)
    return folder


def pieces(tokenizer, text):
    return [tokenizer.vocabulary[token] for token in tokenizer([text])["token_ids"][0, 1:-1]]


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def as_of_release_050(folder):
    stamp, shards = (json.loads((folder / name).read_text()) for name in ("corpus.json", "part-00000.json"))
    for values, name in ((stamp, "reading"), *((shard, "sha256") for shard in shards)):
        del values[name]
    (folder / "corpus.json").write_text(json.dumps(stamp))
    (folder / "part-00000.json").write_text(json.dumps(shards))


def keep_first_record(shard):
    (length,) = struct.unpack("<Q", shard.read_bytes()[:8])
    assert length + 16 < shard.stat().st_size
    os.truncate(shard, length + 16)


# Vocabularies.


@pytest.mark.parametrize(("name", "flags"), [("long_word.txt", ""), ("thai_footer.txt", "--cased")])
def test_words_too_long_for_a_token_are_left_out(command, name, flags):
    command(f"vocab --corpus {CASES / name} --out words {flags}")
    first_word = (CASES / name).read_text().split()[0]
    assert "[UNK]" not in pieces(tokenizer := bert_tf.Tokenizer.from_pretrained("words"), first_word)
    assert max(map(len, tokenizer.vocabulary)) <= 100


def test_a_word_of_few_characters_but_many_bytes_does_not_become_a_token(tmp_path):
    (tmp_path / "a.txt").write_text(f"{(word := ''.join(chr(0xE01 + n * n % 43) for n in range(95)))}\n" * 5)
    assert "".join(pieces(bert_tf.learn_vocabulary(tmp_path), word)).replace("##", "") == word


@pytest.mark.parametrize("out", ["words", "words.txt"])
def test_a_learnt_vocabulary_keeps_the_marks_that_words_are_spelt_with(command, out):
    command(f"vocab --corpus {CASES}/marks.txt --out {out}")
    words = (CASES / "marks.txt").read_text().split("\n\n")[0].split()
    assert pieces(bert_tf.Tokenizer.from_pretrained(out), " ".join(words).upper()) == words


def test_marks_are_stripped_on_request_and_where_the_corpus_has_none(corpus):
    assert pieces(bert_tf.learn_vocabulary(CASES / "marks.txt", strip_accents=True), "schön má") == ["schon", "ma"]
    assert pieces(corpus.tokenizer, "café") == pieces(corpus.tokenizer, "cafe")


def test_a_cased_vocabulary_stays_cased_in_a_file_of_tokens(command):
    command(f"vocab --corpus {CASES}/ru.txt --out ru.txt --cased")
    command(f"prepare --corpus {CASES}/ru.txt --vocab ru.txt --out shards")
    assert pieces(PreparedCorpus("shards").tokenizer, "Иван новую") == ["Иван", "новую"]


@pytest.mark.parametrize("line", [f"prepare --vocab {TINY}", f"pretrain --model {TINY}"])
def test_text_that_the_vocabulary_cannot_spell_is_refused_and_the_remedy_works(command, line):
    with pytest.raises(bert_tf.InputError, match=r"100% of the tokens of .*thai.txt are \[UNK\].*Learn a vocabulary"):
        command(f"{line} --out out --corpus {CASES}/thai.txt")
    assert not [file for file in Path().glob("out/**/*") if file.is_file()]
    if line.startswith("prepare"):
        assert command(f"prepare --out out --corpus {CASES}/thai.txt")["documents"] == 20


def test_a_notable_share_of_unknown_tokens_is_reported(pretrainer, corpus, tmp_path, caplog):
    (tmp_path / "a.txt").write_text("a a a ข้าว\n\n" * 50)
    bert_tf.prepare(tmp_path / "a.txt", tmp_path / "shards", corpus.tokenizer)
    pretrainer().evaluate(tmp_path / "shards")
    assert [line[:17] for line in caplog.messages if "[UNK]" in line] == ["25% of the tokens"] * 2


# What is held out, and where the output goes.


@pytest.mark.slow
def test_dev_inside_the_corpus_is_left_out_of_the_training_and_the_vocabulary(pretrain, corpus_file, caplog):
    Path("texts").mkdir()
    shutil.copy(corpus_file, "texts")
    Path("texts/dev.txt").write_text("The zyzzyva ate my order. It was a late zyzzyva.\n\n" * 20)
    with caplog.at_level(logging.INFO, "bert_tf"):
        pretrain("--corpus texts --dev ./texts/dev.txt --out out --max_length 32")
    assert "The corpus has 12 documents" in caplog.text
    assert "zyzzyva" not in bert_tf.Tokenizer.from_pretrained("out").vocabulary
    with pytest.raises(bert_tf.InputError, match="none is left to train on"):
        pretrain("--corpus texts --dev texts/*.txt --out again")


def test_documents_that_dev_has_too_are_left_out_of_a_prepared_corpus(sharded, corpus, corpus_file, tmp_path):
    (tmp_path / "dev.txt").write_text("\n\n".join(corpus_file.read_text().split("\n\n")[1:4]))
    bert_tf.prepare(tmp_path / "dev.txt", tmp_path / "dev", corpus.tokenizer)
    split = SplitCorpus(PreparedCorpus(sharded), dev := PreparedCorpus(tmp_path / "dev"))
    assert np.unique(split.training().documents).tolist() == [0, *range(4, 12)]
    assert len(split.training().tokens) == split.sizes.sum() == corpus.tokens - dev.tokens
    with pytest.raises(bert_tf.InputError, match="too little is left"):
        SplitCorpus(PreparedCorpus(sharded), corpus)


@pytest.mark.parametrize("name", ["vocab", "prepare", "pretrain"])
@pytest.mark.parametrize("corpus", ["data", "data/*", "data/**/*.txt", "d*", "link"])
def test_an_output_that_the_corpus_would_take_in_is_refused_at_the_start(command, name, corpus):
    Path("data").mkdir()
    Path("data/a.txt").write_text("Some text.")
    Path("link").symlink_to("data")
    with pytest.raises(bert_tf.InputError, match="--out is inside the corpus"):
        command(f"{name} --corpus {corpus} --out data/run")
    assert list(contents("data")) == ["a.txt"]


@pytest.mark.parametrize("name", ["vocab", "prepare", "pretrain"])
def test_an_output_that_is_in_use_or_another_programs_is_refused(command, corpus_file, name):
    held, done = threading.Event(), threading.Event()

    def hold():
        with storage.locked("out"):
            held.set()
            done.wait()

    (other := threading.Thread(target=hold)).start()
    held.wait()
    try:
        with pytest.raises(bert_tf.InputError, match="another run is writing"):
            command(f"{name} --corpus {corpus_file} --out out")
    finally:
        done.set()
        other.join()
    Path("out").mkdir()
    Path("out/config.json").write_text("{}")
    with pytest.raises(bert_tf.InputError, match="another program's files"):
        command(f"{name} --corpus {corpus_file} --out out")


# Prepared corpora.


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("damage", ["token added", "case changed", "records lost", "shards swapped", "list cut"])
def test_a_damaged_corpus_is_refused_before_the_first_step_and_prepare_mends_it(
    pretrain, sharded, corpus, corpus_file, is_old, damage
):
    checksum, (*_, other, shard) = PreparedCorpus(sharded).checksum, sorted(sharded.glob("*.tfrecord"))
    if is_old:
        as_of_release_050(sharded)
    if damage == "token added":
        (shard := sharded / "vocab.txt").write_text("extra\n" + shard.read_text())
    elif damage == "case changed":
        (shard := sharded / "tokenizer_config.json").write_text(shard.read_text().replace("true", "false", 1))
    elif damage == "records lost":
        keep_first_record(shard := other)
    elif damage == "shards swapped":
        shutil.copy(other, shard)
    else:
        os.truncate(shard := sharded / "part-00000.json", 50)
    with pytest.raises(bert_tf.InputError, match=shard.name):
        pretrain(f"--corpus {sharded} --out out")
    assert not Path("out/logs").exists()
    bert_tf.prepare(corpus_file, sharded, corpus.tokenizer)
    (mended := PreparedCorpus(sharded)).verify()
    assert mended.checksum == checksum


def test_a_shard_that_lost_records_before_its_part_was_finished_is_written_again(sharded, corpus, corpus_file):
    (sharded / "part-00000.json").unlink()
    keep_first_record(min(sharded.glob("*.tfrecord")))
    assert bert_tf.prepare(corpus_file, sharded, corpus.tokenizer)["tokens"] == corpus.tokens


@pytest.mark.slow
def test_a_process_exits_when_a_shard_fails_while_batches_are_being_made(corpus, size_file):
    script = f"""
import sys, time, bert_tf
from bert_tf.cli.main import main
from bert_tf.pretraining.batches import RowStream

def take(*_):
    time.sleep(1)
    raise bert_tf.InputError("the shard is damaged")

RowStream.take = take
sys.argv[1:] = "pretrain --corpus {corpus.folder} --size {size_file} --out ram://out --noxla --batch_size 512".split()
main()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "bert-tf: the shard is damaged")


@pytest.mark.parametrize("is_old", [False, True])
def test_a_finished_corpus_is_never_replaced_by_another(command, is_old):
    shutil.copy(CASES / "qa.csv", "qa.csv")
    line = f"prepare --corpus qa.csv --vocab {TINY} --out shards"
    counts = command(f"{line} --text_column question")
    assert command(f"{line} --text_column question") == counts
    if is_old:
        as_of_release_050(Path("shards"))
    before = {name: content for name, content in contents("shards").items() if name != "corpus.json"}
    with pytest.raises(bert_tf.InputError, match="was prepared with other text"):
        command(f"{line} --text_column answer")
    Path("qa.csv").write_text(Path("qa.csv").read_text().replace("card", "cart"))
    with pytest.raises(bert_tf.InputError, match="was prepared with other text"):
        command(f"{line} --text_column question")
    assert before.items() <= contents("shards").items() and len(contents("shards")) == len(before) + 1


# Settings.


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cased", "--cased is for a vocabulary that is yet to be learnt"),
        ("--vocab_size 500", "has vocab_size=300"),
        ("--text_column body", "--text_column is for files of text"),
        ("--short_length 256", "short_length 256 is over max_length 128"),
        ("--max_length 32 --long_batch_size 2", "long_batch_size has no effect"),
        ("--objective left_to_right --mask_unit word", "masks nothing; leave out mask_unit"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused(pretrain, corpus, flags, message):
    with pytest.raises(bert_tf.InputError, match=message):
        pretrain(f"--corpus {corpus.folder} --out out {flags}")


@pytest.mark.slow
def test_rows_over_512_give_a_new_model_the_positions_and_are_refused_for_one_without(pretrain, command, corpus):
    pretrain(f"--corpus {corpus.folder} --out out --max_length 2048 --long_fraction 0.5 --vocab_size 300")
    assert bert_tf.BertEncoder.from_pretrained("out").config.usable_positions == 2048
    with pytest.raises(bert_tf.InputError, match="max_length is 2048, but the model has 512 positions"):
        command(f"pretrain --model {TINY} --corpus {corpus.folder} --out more --max_length 2048")
    with pytest.raises(bert_tf.InputError, match="the model has 512 positions"):
        bert_tf.Pretrainer.from_pretrained(TINY).fit(corpus, max_length=513)


@pytest.mark.parametrize(
    ("changes", "rows"), [({}, 256), ({"batch_size": 8}, 8), ({"batch_size": 8, "long_batch_size": 2}, 2)]
)
def test_the_long_steps_follow_the_batch_size(changes, rows):
    assert resolved("base", changes).phases()[-1].batch_size == rows


@pytest.mark.slow
def test_no_task_reads_positions_that_pretraining_did_not_reach(pretrainer, corpus, tmp_path):
    model = pretrainer(short_length=16, max_steps=4, long_fraction=0.5, checkpoint_steps=2)
    model.fit(corpus, checkpoint_folder=tmp_path / "steps", verbose=False)
    model.save_pretrained(tmp_path / "model")
    for folder, length in (("steps/step-00000002", 16), ("model", 32)):
        assert bert_tf.TextClassifier.from_pretrained(tmp_path / folder, labels=["a", "b"]).max_length == length
        assert json.loads((tmp_path / folder / "tokenizer_config.json").read_text())["model_max_length"] == length
    for kind in (bert_tf.TextEmbedder, bert_tf.QuestionAnswerer, bert_tf.MaskFiller):
        assert kind.from_pretrained(tmp_path / "model").max_length == 32
