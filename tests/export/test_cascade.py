"""A student that passes its least sure rows on to a teacher."""

import numpy as np
import pytest
from bert_tf.export.cascade import choose_threshold, row_losses

import bert_tf
from tests.resources import CASED, SAMPLE, TEXTS, Server, assert_same, slow

TAGS = ["O", "B-PER", "I-PER"]


def simulated(random, count):
    """The student is right as often as it is sure, and the teacher on 95% of the rows."""
    confidence = 1 - random.beta(0.4, 4, count)
    return confidence, (random.random(count) < 0.95) * 1.0 - (random.random(count) < confidence)


@pytest.mark.parametrize("count", [300, 3000])
def test_the_bound_holds_on_unseen_rows_and_is_not_idle(count):
    random = np.random.default_rng(0)
    (unseen, unseen_losses), losses = simulated(random, 400_000), []
    for _ in range(200):
        confidence, kept = simulated(random, count)
        chosen = choose_threshold(confidence, kept / count, np.zeros(count), 0.02)
        assert chosen.share == np.mean(confidence < chosen.threshold)
        losses.append(np.mean(unseen_losses * (unseen >= chosen.threshold)))
    assert np.mean(np.array(losses) <= 0.02) >= 0.88
    assert np.median(losses) > (0.005 if count > 1000 else -0.02)


def test_too_few_rows_for_the_bound_are_refused():
    with pytest.raises(bert_tf.InputError, match="50 rows cannot show a loss"):
        choose_threshold(np.linspace(0.5, 1, 50), np.zeros(50), np.zeros(50), 0.01)


def test_the_rows_losses_add_up_to_that_of_f1():
    gold = [{1, 2}, {3}, set(), {4}] * 50
    found = [{1}, {3, 5}, {6}, {4}, *gold[4:]]
    assert row_losses(gold, gold, found).sum() == pytest.approx(1 - 2 * 199 / (200 + 201), rel=0.01)


def assert_each_row_has_one_models_answer(export, student, teacher, x):
    """Returns which model that is."""
    rows, own = list(export.predict_rows(x)), {"student": student.predict_rows(x), "teacher": teacher.predict_rows(x)}
    for row, alone, *theirs in zip(rows, export.predict_rows(x, 1), *own.values(), strict=True):
        assert_same(row, alone)
        assert_same({name: row[name] for name in row if name != "answered_by"}, theirs[row["answered_by"] == "teacher"])
    assert {len(values) for values in export.predict([]).values()} == {0}
    return np.array([row["answered_by"] for row in rows])


@pytest.mark.parametrize("form", ["saved_model", *slow("tflite")])
def test_the_command_passes_on_the_least_sure_rows_and_the_server_answers_alike(
    trained, trained_folder, sample, command, form
):
    student = trained.merged_copy()
    for layer in student.encoder.dense_layers():
        layer.kernel.assign(layer.kernel * 0.3)
    student.save_pretrained("student")
    bert_tf.TextClassifier.from_pretrained(trained_folder, labels=trained.labels[::-1]).save_pretrained("teacher")
    [printed] = command(
        f"export --model student --fallback teacher --data {SAMPLE} --max_loss 0.05 --format {form} --out o"
    )
    export = bert_tf.load("o")
    passed = assert_each_row_has_one_models_answer(export, student, trained, sample[0]) == "teacher"
    assert (passed == (student.predict(sample[0])["score"] < printed["fallback_threshold"])).all()
    assert 0 < passed.mean() == printed["passed_on"] < 1
    best, found, least = (each.score(*sample)["accuracy"] for each in (trained, export, student))
    assert best - found == pytest.approx(printed["measured"]["loss"]) and least < best - 0.05 <= found
    with Server(printed["path"] if form == "tflite" else "o") as server:
        answers = server.predict(inputs={"text": sample[0]})[1]["outputs"]
    assert_same(answers, export.predict(sample[0]))


@pytest.mark.parametrize("form", ["tflite", *slow("saved_model")])
def test_a_taggers_teacher_may_have_another_vocabulary_and_the_rows_no_labels(small, sample, tmp_path, form):
    student, tokenizer = small(bert_tf.TokenTagger, labels=TAGS), bert_tf.Tokenizer.from_pretrained(CASED)
    teacher = bert_tf.TokenTagger(bert_tf.BertEncoder(student.encoder.config, pooler=False), tokenizer, student.task)
    export = bert_tf.load(student.export(tmp_path, "float32", sample[0], None, 0.4, form, fallback=teacher))
    texts = [*sample[0][::4], *TEXTS]
    for x in (texts, [text.split() for text in texts]):
        assert set(assert_each_row_has_one_models_answer(export, student, teacher, x)) == {"student", "teacher"}
    assert "confidence" not in student.predict(TEXTS)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["a", "c"], {"x": TEXTS}, "a model and its fallback need the same labels"),
        (["a", "b"], {}, "give --data"),
        (["a", "b"], {"x": TEXTS, "format": "mediapipe"}, "has no fallback"),
    ],
)
def test_a_fallback_that_does_not_fit_is_refused(small, tmp_path, labels, options, message):
    student, teacher = (small(bert_tf.TextClassifier, labels=each) for each in (["a", "b"], labels))
    with pytest.raises(bert_tf.InputError, match=message):
        student.export(tmp_path / "out", fallback=teacher, **options)
    assert not list(tmp_path.iterdir())
