import dataclasses
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import bert_tf
from tests.resources import SAMPLE, TEXTS, TINY, assert_same, new_model, weights_of


def changed(model, seed):
    draw = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        weight.assign_add(draw.normal(0, 0.1, weight.shape))
    return model


def test_it_decodes_the_mean_of_the_logits_whatever_the_order_of_labels(small):
    first = small(bert_tf.TextClassifier, labels=["a", "b", "c"])
    second = changed(small(bert_tf.TextClassifier, layers_deep=2, labels=["c", "a", "b"], max_length=64), 0)
    own = [np.log(model.predict(TEXTS)["probabilities"]) for model in (first, second)]
    before, ensemble = weights_of(second), bert_tf.Ensemble([first, second])
    expected = scipy.special.softmax((own[0] + own[1][:, [1, 2, 0]]) / 2, axis=1)
    np.testing.assert_allclose(ensemble.predict(TEXTS)["probabilities"], expected, atol=1e-5)
    assert ensemble.task.max_length == 64 and first.members() == [first]
    np.testing.assert_array_equal(weights_of(second), before)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["saved_model", "tflite"])
def test_an_ensemble_of_question_answerers_exports_as_one(small, tmp_path, form):
    members = [changed(small(bert_tf.QuestionAnswerer, no_answer_threshold=float(seed)), seed) for seed in (1, 3)]
    rows, ensemble = [("Who?", text * 9) for text in TEXTS], bert_tf.Ensemble(members)
    exported = bert_tf.load(ensemble.export(tmp_path / "out", format=form))
    assert_same(exported.predict(rows), ensemble.predict(rows))
    assert exported.task.no_answer_threshold == 2
    assert not np.allclose(ensemble.predict(rows)["score"], members[0].predict(rows)["score"])


@pytest.mark.slow
def test_the_commands_and_the_export_agree(command, trained_folder):
    changed(bert_tf.load(trained_folder), 0).save_pretrained("other")
    both = f"--model {trained_folder} --model other"
    command(f"export {both} --out export")
    expected, found, alone = (
        command(f"predict {each} --data {SAMPLE}") for each in (both, "--model export", "--model other")
    )
    for row, other in zip(found, expected, strict=True):
        assert_same(row, other)
    assert [row["score"] for row in alone] != pytest.approx([row["score"] for row in found], abs=0.01)
    assert_same(*(command(f"evaluate {each} --data {SAMPLE}")[0] for each in (both, "--model export")))


def test_members_that_do_not_match_are_refused(small, tiny_tokenizer):
    first = small(bert_tf.TextClassifier, labels=["a", "b"], pairs=False)
    cased = bert_tf.Tokenizer(
        tiny_tokenizer.vocabulary, dataclasses.replace(tiny_tokenizer.config, do_lower_case=False)
    )
    for members, message in [
        ([first, small(bert_tf.TextClassifier, labels=["a", "c"])], "same labels, but model 1 has a, b"),
        ([first, small(bert_tf.TextRegressor)], "same task"),
        ([first, small(bert_tf.TextClassifier, labels=["a", "b"], pairs=True)], "model 2 reads pairs"),
        ([first, new_model(bert_tf.TextClassifier, first.encoder, cased, labels=["a", "b"])], "one vocabulary"),
        ([small(bert_tf.TextEmbedder)] * 2, "has no ensembles"),
        ([first], "two or more"),
    ]:
        with pytest.raises(bert_tf.InputError, match=message):
            bert_tf.Ensemble(members)


def test_added_and_removed_classes_keep_what_the_head_knows(trained, trained_folder, sample):
    kept = trained.labels[:0:-1]
    model = bert_tf.TextClassifier.from_pretrained(trained_folder, labels=["new", *map(str.upper, kept)])
    old, new = (each.predict(sample[0])["probabilities"] for each in (trained, model))
    np.testing.assert_allclose(
        new[:, 1:] / new[:, 1:].sum(1, keepdims=True), old[:, :0:-1] / old[:, 1:].sum(1, keepdims=True), atol=1e-5
    )
    assert new.argmax(1).all()


@pytest.mark.slow
def test_seeds_keep_the_best_run_and_resume_after_the_last_that_ended(command, monkeypatch):
    flags = f"--model {TINY} --train {SAMPLE} --dev {SAMPLE} --max_steps 4 --learning_rate 1e-3 --precision float32"
    flags += " --nofit_head --nocalibrate"  # A fitted head makes the seeds tie.
    fit, seeds = bert_tf.TextClassifier.fit, []

    def interrupted(self, *arguments, **options):
        seeds.append(options["seed"])
        if seeds == [5, 6]:
            raise KeyboardInterrupt
        return fit(self, *arguments, **options)

    monkeypatch.setattr(bert_tf.TextClassifier, "fit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        command(line := f"finetune {flags} --seed 5 --seeds 2 --out best")
    with pytest.raises(bert_tf.InputError, match="batch_size was None, now 3"):
        command(f"{line} --batch_size 3")
    [summary] = command(line)
    scores = summary["seeds"]["scores"]
    assert seeds == [5, 6, 6] and scores[0] != scores[1] and not list(Path("best/checkpoints").iterdir())
    assert (summary["seed"], summary["accuracy"]) == (5 + np.argmax(scores), max(scores))
    assert [summary["seeds"][name] for name in ("mean", "deviation")] == pytest.approx(
        [np.mean(scores), np.std(scores, ddof=1)]
    )
    command(f"finetune {flags} --seed {summary['seed']} --out alone")
    np.testing.assert_array_equal(*(weights_of(bert_tf.load(name)) for name in ("best", "alone")))
