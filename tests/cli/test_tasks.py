"""Each task from a user's file to its results. The commands run in this process, which saves TensorFlow's start-up."""

import csv
import json

import pytest

import bert_tf
from tests.resources import SAMPLE, TINY

SQUAD = {
    "data": [
        {
            "paragraphs": [
                {
                    "context": "Ada went to Paris.",
                    "qas": [
                        {"id": "a", "question": "Who went?", "answers": [{"text": "Ada", "answer_start": 0}]},
                        {"id": "b", "question": "Why not?", "answers": [], "is_impossible": True},
                    ],
                }
            ]
        }
    ]
}
FILES = {
    "tag": (
        "a.txt",
        "-DOCSTART- O\n\nAda I-PER\nleft O\n\nBob I-PER\nBob B-PER\nran O\n",
        "f1",
        {"tags": ["B-PER", "O"]},
    ),
    "qa": ("a.json", json.dumps(SQUAD), "exact_match", {"id": "a", "answer": "Ada", "start": 0, "end": 3}),
    "choice": (
        "a.csv",
        "context,ending0,ending1,label\nDogs,read,bark,1\nCats,purr,drive,0\n",
        "accuracy",
        {"choice": 1},
    ),
    "multi_label": (
        "a.jsonl",
        '{"text": "Late", "labels": ["a"]}\n{"text": "Bad", "labels": ["b", "a"]}',
        "f1",
        {"labels": ["a"]},
    ),
    "regress": ("a.tsv", "text\tscore\nLate\t1.5\nGood\t4.5\n", "spearman", {"truncated": False}),
}


@pytest.mark.slow_except("tag")
@pytest.mark.parametrize("task", FILES)
def test_the_file_settles_the_task_and_all_commands_agree(command, tmp_path, task):
    name, content, metric, first_row = FILES[task]
    (tmp_path / name).write_text(content)
    [trained] = command(
        f"finetune --model {TINY} --train {name} --dev {name} --out run --epochs 30 --learning_rate 1e-3"
    )
    [scored] = command(f"evaluate --model run --data {name} --mistakes wrong.csv")
    assert scored == {key: pytest.approx(trained[key], rel=1e-3) for key in scored}
    assert (scored[metric], scored["examples"]) == (pytest.approx(1), 2)
    first, _ = command(f"predict --model run --data {name}")
    assert first_row.items() <= first.items()
    assert json.loads((tmp_path / "run/bert_tf.json").read_text())["task"] == task
    if task == "tag":
        assert command(f"evaluate --model run --data {name} --raw_text")[0]["f1"] == 1
        assert command(f"evaluate --model run --data {name} --document_context")[0]["examples"] == 1


@pytest.mark.slow
def test_any_model_embeds_fills_masks_and_gives_features(command, tmp_path):
    (tmp_path / "texts.txt").write_text("Paris is the [MASK] of France.\nHello, world\n")
    options = f"predict --model {TINY} --data texts.txt"
    assert [len(row["tokens"]) for row in command(f"{options} --task fill-mask --top_k 2")] == [1, 0]
    assert [len(row["embedding"]) for row in command(f"{options} --task embed --layers 1,2")] == [256, 256]
    assert command(f"{options} --task features")[1]["words"] == ["Hello", ",", "world"]


@pytest.mark.slow
def test_glue_scores_both_dev_sets_and_writes_a_submission(command, tmp_path):
    (tmp_path / "MNLI").mkdir()
    rows = [
        '0\t" It rains\tIt is wet\tentailment',
        "1\tIt rains\tIt is dry\tcontradiction",
        '2\tA cat "\tIt naps\tneutral',
    ]
    for name, count in (("train", 3), ("dev_matched", 2), ("dev_mismatched", 1), ("test_matched", 3)):
        (tmp_path / f"MNLI/{name}.tsv").write_text(
            "\n".join(["index\tsentence1\tsentence2\tgold_label", *rows[:count]])
        )
    options = "--epochs 25 --learning_rate 1e-2 --keep_best accuracy --lora_rank 4 --adapter_out adapter"
    [trained] = command(f"finetune --model {TINY} --task MNLI --train MNLI --dev MNLI --out run {options}")
    assert (trained["examples"], trained["accuracy"], trained["dev_mismatched"]["examples"]) == (2, 1, 1)
    assert trained["best_epoch"] < 25
    command("predict --model adapter --task mnli --data MNLI --submission MNLI-m.tsv")
    lines = (tmp_path / "MNLI-m.tsv").read_text().splitlines()
    assert (lines[:3], len(lines)) == (["index\tprediction", "0\tentailment", "1\tcontradiction"], 4)
    with pytest.raises(bert_tf.InputError, match="are not this task's: entailment, not_entailment"):
        command("predict --model run --task rte --data MNLI --submission RTE.tsv")


def test_evaluate_shows_classes_confusions_and_the_worst_mistakes(command, trained, trained_folder, tmp_path):
    texts = [
        "=1+1 I think my parcel got lost in transit.",
        "Can I sign in with Google instead?",
        "My parcel still hasn't arrived.",
    ]
    (tmp_path / "dev.csv").write_text("text,label\n" + "".join(f"{text},account\n" for text in texts))
    command(f"evaluate --model {trained_folder} --data dev.csv --mistakes wrong.csv --confusion_matrix matrix.png")
    assert ["account", "1.000", "0.333", "0.500", "3"] in map(str.split, command.stderr.splitlines())
    assert (tmp_path / "matrix.png").read_bytes().startswith(b"\x89PNG")
    rows = list(csv.DictReader((tmp_path / "wrong.csv").read_text("utf-8-sig").splitlines()))
    assert {row["line"]: row["text"] for row in rows} == {"2": f"'{texts[0]}", "4": texts[2]}
    assert [float(row["severity"]) for row in rows] == pytest.approx(
        sorted(trained.predict(texts[::2])["score"])[::-1], abs=1e-4
    )


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("question,context,answer\nWho,Ada ran,Ada\nWho,Bob ran,Eve\n", "", 'a.csv line 3: the answer "Eve" is not in'),
        (
            "context,ending0,ending1,label\nA,b,c,0\nD,e,f,2\n",
            "",
            r'a.csv line 3: label "2" is not the index \(0 to 1\)',
        ),
        ('tokens,tags\n"[""a""]",[0]\n"[""b""]",[1]\n', "", "the tags are numbers; name them"),
        ("text,label\nA b,x\nC d,y\n", "--keep_best f1", "keep_best needs data"),
        ("text,label\nA b,x\nC d,y\n", "--normalize", 'the task "classify" has no setting normalize'),
        ("text,label\nA b,x\nC d,y\n", f"--dev {SAMPLE}", 'line 2: label ".*" is not one of: x, y'),
    ],
)
def test_a_mistake_stops_finetune_before_it_trains(command, tmp_path, content, options, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(bert_tf.InputError, match=message):
        command(f"finetune --model {TINY} --train a.csv --out run {options}")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_an_embedder_is_measured_on_the_texts_of_a_classifiers_file(command, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nA fine film,1\nA dull one,0\nNot bad,1\n")
    [printed] = command(f"export --model {TINY} --task embed --format tflite --precision int8 --data a.csv --out lite")
    assert (printed["measured"]["metric"], printed["measured"]["examples"]) == ("agreement", 3)
