"""The Keras model that pretrains an encoder."""

import contextlib
import dataclasses
import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from bert_tf.checkpoints.architectures import DISCRIMINATOR, POOLER
from bert_tf.checkpoints.encoder import (
    BertEncoder,
    as_arrays,
    encoder_weights,
    pooler_weights,
    restore,
    stored_tensors,
    write_folder,
)
from bert_tf.checkpoints.families import BERT, ELECTRA, family_of, format_config
from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.checkpoints.sentence_transformers import kept_embedder
from bert_tf.errors import InputError, listing, log
from bert_tf.internals import forget, unlocked
from bert_tf.modeling.config import BertConfig
from bert_tf.modeling.heads import Weights
from bert_tf.modeling.layers import set_policy
from bert_tf.pretraining.batches import (
    Mixture,
    Shutoff,
    SplitCorpus,
    sample,
    scoring_batches,
    training_batches,
    unigram_scores,
)
from bert_tf.pretraining.objectives import OBJECTIVE_TYPES, AnchoredLoss, PretrainingLoss
from bert_tf.pretraining.planning import CorpusProfile, Start, log_plan, settled, step_cost
from bert_tf.pretraining.preparation import UNKNOWN_REMEDY, Corpus, Weighted, located, opened, weighted, without_dev
from bert_tf.pretraining.prepared import PreparedCorpus, Text
from bert_tf.pretraining.progress import HeldOutScores, Outcome, Progress
from bert_tf.pretraining.recipe import PretrainingRecipe, RecipeSource, resolved
from bert_tf.readers.corpus import RawCorpus
from bert_tf.schema.metrics import Scores
from bert_tf.settings import Setting, Settings
from bert_tf.tokenization.tokenizer import Features, Tokenizer
from bert_tf.tokenization.vocabulary import ENCODING_FILE, check_unknown
from bert_tf.training.batching import Batch, own_errors
from bert_tf.training.recipe import StepRecipe
from bert_tf.training.resume import Checkpoints
from bert_tf.training.strategies import is_chief, on_this_host
from bert_tf.training.trainer import Plan, Trainer

SCORED_TOKENS = 100_000
_FEWEST_SCORED, _READ_FOR_EACH_SCORED = 10_000, 100
CHECKPOINT_FILES = [f"step-00000001/{name}" for name in ("state.json", "vocab.txt", "model.safetensors")]
_REPORTS, _MOST_STEPS_BETWEEN_REPORTS, _EVALUATIONS = 100, 100, 10


class Pretrainer(Trainer):
    """An encoder, its tokenizer, and the heads of its recipe's objective.

    >>> model = bert_tf.Pretrainer.from_pretrained("google/bert_uncased_L-2_H-128_A-2", mask_unit="word")
    >>> model.recipe.pair_task
    'next'
    """

    outcome: Outcome | None = None  # Of the last `fit`.
    # Those of a sentence-transformers model, to be kept. As JSON, since Keras would track a dict.
    _embedder_files = "{}"
    _has_new_head = False

    def __init__(self, encoder: BertEncoder, tokenizer: Tokenizer, recipe: PretrainingRecipe) -> None:
        super().__init__(dtype="float32")
        config = encoder.config
        if tokenizer.mask_id is None or len(tokenizer.vocabulary) > config.vocab_size:
            raise InputError(
                f"the vocabulary needs {tokenizer.config.mask_token}, and at most {config.vocab_size} tokens"
            )
        if recipe.pair_task != "none" and (
            encoder.pooler is None or config.type_vocab_size < 2 or not tokenizer.template.second_segment
        ):
            raise InputError('this encoder cannot tell two sentences apart; use sentence_task "none"')
        if config.is_decoder != (recipe.objective == "left_to_right"):
            raise InputError('the objective "left_to_right" and an encoder with is_decoder go together')
        self.encoder, self.tokenizer, self.tokens = encoder, tokenizer, keras.metrics.Sum("tokens")
        self._make_heads(recipe)
        self.built = True

    @classmethod
    def from_scratch(cls, tokenizer: Tokenizer, recipe: RecipeSource = "scratch", **changes: Setting) -> Self:
        """A model of the recipe's `size`, with random weights.

        Args:
            tokenizer: Its vocabulary, as `learn_vocabulary` returns it.
            recipe: A `PretrainingRecipe`, a TOML file or a shipped name.
            changes: Any field of `PretrainingRecipe`, such as `size="mini"`.
        """
        recipe = resolved(recipe, changes)
        _check_vocab_size(changes, tokenizer)
        return cls(BertEncoder(new_config(recipe, changes, len(tokenizer.vocabulary))), tokenizer, recipe)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | Path,
        recipe: RecipeSource = "adapt",
        *,
        added_tokens: Sequence[str] = (),
        **changes: Setting,
    ) -> Self:
        """Go on from a pretrained model. It keeps its objective unless another is given, and the heads that it has.

        Args:
            name_or_folder: A Hub name, a model folder, or a folder with Google's TF1 checkpoint.
            recipe: A `PretrainingRecipe`, a TOML file or a shipped name.
            added_tokens: Words or markers to add to the vocabulary, each as one token.
            changes: Any field of `PretrainingRecipe` but `size`, such as `mask_unit="word"`.
        """
        checkpoint, recipe = Checkpoint(name_or_folder, added_tokens=added_tokens), resolved(recipe, changes)
        if changes.get("size"):
            raise InputError(f"size is for a new model, but {name_or_folder} has its own")
        family = family_of(checkpoint.config)
        if not changes.get("objective") and (recipe.objective, recipe.sentence_task) == ("masked", None):
            stored = "left_to_right" if checkpoint.config.is_decoder else checkpoint.settings.get("objective", "masked")
            pairs = checkpoint.settings.get("sentence_task", None if family.pretrains_pooler else "none")
            recipe = dataclasses.replace(recipe, objective=stored, sentence_task=pairs)
        recipe.within(checkpoint.config.position_count, _given(changes))
        checkpoint.config = dataclasses.replace(checkpoint.config, is_decoder=recipe.objective == "left_to_right")
        pooler = family.has_pooler and (
            family.pretrains_pooler or recipe.pair_task != "none" or checkpoint.has_layer(POOLER)
        )
        encoder = BertEncoder.from_checkpoint(checkpoint, pooler)
        model = cls(encoder, Tokenizer(*checkpoint.vocabulary), recipe)
        _check_vocab_size(changes, model.tokenizer)
        model._embedder_files = json.dumps(kept_embedder(checkpoint.folder, checkpoint.config))
        for head, weights in model.objective.heads().items():
            if any(name in checkpoint.tensors for name in weights):
                restore(checkpoint, weights)
            else:
                model._has_new_head |= any(each is model.objective.tokens.bias for each in weights.values())
                log.warning("%s has no %s head, so a new one starts from random weights.", checkpoint.name, head)
        return model

    @on_this_host
    def fit(
        self,
        corpus: Corpus | Weighted,
        dev: Corpus | None = None,
        *,
        checkpoint_folder: str | Path | None = None,
        log_folder: str | Path | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        verbose: bool = True,
        **changes: Setting,
    ) -> keras.callbacks.History:
        """Run the recipe. Afterwards, `outcome` has the held-out scores `before` and `after` it.

        Args:
            corpus: Files, folders or patterns of text; or a prepared corpus. A dict gives each of several a weight.
            dev: The same, to be scored and left out of the training. By default, a little of the corpus.
            checkpoint_folder: Checkpoints are saved there, and the same call resumes from the newest.
            log_folder: For TensorBoard.
            callbacks: Keras callbacks. They and the history get an epoch for each report.
            verbose: Whether to show the progress on stderr.
            changes: Fields of `PretrainingRecipe` for this run, such as `max_steps=1000`.
        """
        recipe = self._changed_recipe(changes)
        stored = Checkpoints(checkpoint_folder, 1, {}).stored_settings() if checkpoint_folder else {}
        # A run that release 0.5.0 began goes on with the rows and the settings that it had.
        if at_ends := stored.get("holds_out_ends", bool(stored)):
            recipe, stored = dataclasses.replace(recipe, keep_best=False), {"anchor_weight": 0.0} | stored
        with contextlib.ExitStack() as stack:
            text = self._opened(corpus, dev, [checkpoint_folder, log_folder], at_ends, stack)
            profile = CorpusProfile(text, self.tokenizer)
            recipe, done = self._planned(recipe, profile, stored)
            seed = self.start_run(recipe, changes, checkpoint_folder)
            rows_seed = seed + done  # An extended run must not repeat its rows and masks.
            scores, steps = self._held_out_scores(recipe, profile, dev is not None), recipe.max_steps
            plan = Plan(steps, min(math.ceil(steps / _REPORTS), _MOST_STEPS_BETWEEN_REPORTS, scores.every))
            costs = {phase: step_cost(phase, self.encoder.config) for phase in recipe.phases()}
            is_writer = is_chief(self.strategy)
            progress = Progress(
                costs, scores, bool(verbose) and is_writer, str(log_folder) if log_folder and is_writer else None
            )
            own = {"seed": seed, "has_dev": dev is not None, "holds_out_ends": at_ends}
            own["the corpus's checksum"] = text.checksum
            try:
                with own_errors(), Shutoff() as shutoff:
                    history = self.run_steps(
                        AnchoredLoss(self, recipe.anchor_weight) if recipe.anchor_weight else self.step_loss(),
                        lambda step: training_batches(text, self.tokenizer, recipe, rows_seed, step, shutoff),
                        recipe,
                        plan,
                        self._checkpoints(checkpoint_folder, recipe, own) if checkpoint_folder else None,
                        [scores, progress, *keras.tree.flatten(callbacks or [])],
                        verbose=0,
                    )
            except BaseException:
                self.encoder.config = self._with_trained_positions(recipe, self._steps_taken)
                raise
        kept_step = scores.step if recipe.keep_best else self._steps_taken
        self.encoder.config = self._with_trained_positions(recipe, kept_step)
        self.outcome = Outcome(scores.before, scores.scores, kept_step)
        self.outcome.log()
        data = {"tokens": profile.tokens, "fingerprint": text.checksum}
        self.record_run(
            "pretrain",
            dataclasses.replace(recipe, sentence_task=recipe.pair_task),
            data,
            scores.scores,
            scores.curves(),
        )
        return history

    @on_this_host
    def evaluate(self, corpus: Corpus, most_tokens: int = SCORED_TOKENS, **changes: Setting) -> Scores:
        """The objective's losses and accuracies, and `perplexity`, on the same sample of the corpus every time.

        Args:
            corpus: As for `fit`.
            most_tokens: The size of the sample.
            changes: Fields of `PretrainingRecipe`, such as `batch_size=8`.
        """
        recipe = self._changed_recipe(changes)
        if "batch_size" in recipe.chosen:
            recipe = dataclasses.replace(recipe, batch_size=StepRecipe.batch_size, accumulation_steps=1)
        self.start_run(recipe, {}, None)
        with opened(source := located(corpus), self.tokenizer) as prepared:
            text = sample(prepared)
        self._check_unknown(source, text)
        return self._score(scoring_batches([(text, most_tokens)], self.tokenizer, recipe))

    def save_pretrained(self, folder: str | Path) -> None:
        """Write a model folder, for fine-tuning or for more pretraining. transformers reads it too."""
        config, recipe, head = self.encoder.config, self.recipe, self.objective.transformers_head
        if head == DISCRIMINATOR and family_of(config) is BERT and self.encoder.origin is None:
            config = dataclasses.replace(config, model_type=ELECTRA.model_type)  # They differ only in their heads.
        untrained = {} if family_of(config).has_pooler else pooler_weights(self.encoder)
        weights = {name: weight for name, weight in self.named_weights().items() if name not in untrained}
        settings, embedder = (
            {"objective": recipe.objective, "sentence_task": recipe.pair_task},
            json.loads(self._embedder_files),
        )
        length = embedder.get(ENCODING_FILE, {}).get("max_seq_length", config.usable_positions)
        write_folder(
            folder,
            stored_tensors(as_arrays(weights), config, head),
            self.tokenizer,
            {"config.json": format_config(config, head)} | embedder,
            settings | {"max_length": length},
            self.provenance,
        )

    # For the step.

    def compile(self, optimizer: keras.Optimizer | str | None = None, **kwargs: object) -> None:
        """The losses and metrics are the objective's."""
        super().compile(optimizer=optimizer, **kwargs)

    def named_weights(self) -> Weights:
        heads = self.objective.heads().values()
        return encoder_weights(self.encoder) | {name: head[name] for head in heads for name in head}

    def step_loss(self) -> PretrainingLoss:
        return PretrainingLoss(self)

    def train_step(self, data: Batch) -> Features:
        return {name: value for name, value in super().train_step(data).items() if name != self._unscored}

    def build_metrics(self, batch: Any) -> None:
        """They are all built with the model."""

    @property
    def _token_target(self) -> str:
        return self.objective.target_names[0]

    @property
    def _unscored(self) -> str:
        return f"{self._token_target}_accuracy"

    def _check_unknown(self, corpus: RawCorpus | PreparedCorpus | None, text: Text) -> None:
        """Files of text were checked as they were prepared."""
        if isinstance(corpus, PreparedCorpus):
            unknown = (text.tokens == self.tokenizer.unk_id).sum()
            check_unknown(unknown, len(text.tokens), f"a sample of {corpus.folder}", UNKNOWN_REMEDY)

    @property
    def _steps_taken(self) -> int:
        return int(self.optimizer.iterations.numpy()) if self.optimizer else 0

    def _planned(
        self, recipe: PretrainingRecipe, profile: CorpusProfile, stored: Settings
    ) -> tuple[PretrainingRecipe, int]:
        """Settle the recipe and the heads. It also returns the steps that the model has had on this corpus."""
        same = profile.corpus.checksum, recipe.objective
        before = [
            run
            for run in self.provenance.runs
            if (run["data"].get("fingerprint"), run["settings"].get("objective")) == same
        ]
        if (done := sum(run["steps"] for run in before)) and not stored:
            log.info("The model was trained on this corpus for %d steps, and that run is extended.", done)
        start = Start(self.encoder.config, self.encoder.origin is not None, self._embedder_files != "{}")
        recipe = settled(recipe, profile, start, stored or (before[-1]["settings"] if before else {}))
        self._take_sentence_task(recipe)
        self._start_new_head(profile)
        for part in profile.corpus.parts if recipe.pair_task == "next" else ():
            part.warn_of_one_document()
        return recipe, done

    def _held_out_scores(self, recipe: PretrainingRecipe, profile: CorpusProfile, has_dev: bool) -> HeldOutScores:
        """It shows the plan too. Scoring gets a small part of the run's time."""
        shares = [1.0] if has_dev else profile.corpus.shares
        most = min(max(profile.tokens_read(recipe) / _READ_FOR_EACH_SCORED, _FEWEST_SCORED), SCORED_TOKENS)
        texts = [(part.held_out(), most * share) for part, share in zip(profile.corpus.parts, shares, strict=False)]
        log_plan(recipe, profile, sum(len(text.tokens) for text, _ in texts))
        scored = scoring_batches(texts, self.tokenizer, recipe)
        baseline = unigram_scores(scored, profile.text, len(self.tokenizer.vocabulary), self._token_target)
        every = recipe.evaluation_steps or math.ceil(recipe.max_steps / _EVALUATIONS)
        return HeldOutScores(lambda: self._score(scored) | baseline, every, recipe)

    def _make_heads(self, recipe: PretrainingRecipe) -> None:
        self.encoder.train_pooler(recipe.pair_task != "none")
        self.recipe, self.objective = recipe, OBJECTIVE_TYPES[recipe.objective](self.encoder, recipe)
        kinds = [f"{name}_{kind}" for name in self.objective.target_names for kind in ("loss", "accuracy")]
        self.means = {name: keras.metrics.Mean(name) for name in kinds}
        set_policy(self, "float32")
        self.objective.built = True

    def _take_sentence_task(self, recipe: PretrainingRecipe) -> None:
        """A corpus without paragraphs takes the sentence head away."""
        if recipe.pair_task == self.recipe.pair_task:
            return
        weights = self.named_weights()
        forget(self, [self.objective, *self.means.values()])
        with unlocked(self), self.strategy.scope():
            self._make_heads(resolved(self.recipe, {"sentence_task": recipe.pair_task}))
        for head in self.objective.heads().values():
            for name in head.keys() & weights.keys():
                head[name].assign(weights[name])

    def _start_new_head(self, profile: CorpusProfile) -> None:
        """From the tokens' frequencies, or a trained encoder would first be bent to learn those."""
        if self._has_new_head:
            counts = np.bincount(profile.text.tokens, minlength=self.encoder.config.vocab_size) + 0.1
            self.objective.tokens.bias.assign(np.log(counts / counts.mean()))
            self._has_new_head = False

    def _opened(
        self,
        corpus: Corpus | Weighted,
        dev: Corpus | None,
        outputs: Sequence[str | Path | None],
        at_ends: bool,
        stack: contextlib.ExitStack,
    ) -> Mixture:
        sources, weights = zip(*weighted(corpus), strict=True)
        dev = None if dev is None else located(dev)
        for source, folder in itertools.product((*sources, dev), filter(None, outputs)):
            if isinstance(source, RawCorpus):
                source.check_output(folder, CHECKPOINT_FILES)
        scored, parts = None if dev is None else stack.enter_context(opened(dev, self.tokenizer, at_ends)), []
        for source in sources:
            prepared = stack.enter_context(opened(without_dev(source, dev), self.tokenizer, at_ends))
            prepared.verify()
            parts.append(SplitCorpus(prepared, scored, at_ends))
            self._check_unknown(source, parts[-1].training())
        self._check_unknown(dev, parts[0].held_out())
        return Mixture(parts, weights)

    def _checkpoints(self, folder: str | Path, recipe: PretrainingRecipe, own: Settings) -> Checkpoints:
        config = self.encoder.config

        def save(staged: str) -> None:
            self.encoder.config = self._with_trained_positions(recipe, self._steps_taken)
            self.save_pretrained(staged)
            self.encoder.config = config  # The run may yet end with an earlier model.

        sizes = {name: value for name, value in config.stated().items() if name != "trained_positions"}
        settings = recipe.deciding() | {"model": self.encoder.origin, "sizes": sizes} | own
        return Checkpoints(folder, recipe.checkpoint_steps, settings, save)

    def _with_trained_positions(self, recipe: PretrainingRecipe, steps: int) -> BertConfig:
        """Positions past the longest row so far still have random embeddings. A published model has none such."""
        config, lengths = self.encoder.config, [phase.length for phase in recipe.phases() if phase.steps.start < steps]
        if lengths and (config.trained_positions or self.encoder.origin is None):
            return dataclasses.replace(config, trained_positions=max(config.trained_positions or 0, *lengths))
        return config

    def _score(self, batches: tf.data.Dataset) -> Scores:
        self.make_test_function()
        assert self.test_function
        self.reset_metrics()
        for batch in batches:
            logs = self.test_function.run(batch, batches.element_spec)
        scores = {name: float(logs[name]) for name in self.means}
        return scores | {"perplexity": math.exp(min(scores[f"{self._token_target}_loss"], 700))}

    def _changed_recipe(self, changes: Settings) -> PretrainingRecipe:
        recipe = resolved(self.recipe, changes)
        if fixed := [
            name for name in ("size", "objective", "pair_task") if getattr(recipe, name) != getattr(self.recipe, name)
        ]:
            raise InputError(f"{listing(fixed)} must be given when the model is made")
        _check_vocab_size(changes, self.tokenizer)
        return recipe.within(self.encoder.config.position_count, _given(changes))


def new_config(recipe: PretrainingRecipe, changes: Settings, vocab_size: int) -> BertConfig:
    """It has positions for the recipe's longest rows, unless its size states a number of its own."""
    config = BertConfig.from_size(recipe.size, vocab_size=vocab_size, is_decoder=recipe.objective == "left_to_right")
    if config.max_position_embeddings == BertConfig.max_position_embeddings < recipe.max_length:
        config = dataclasses.replace(config, max_position_embeddings=recipe.max_length + config.first_position)
    recipe.within(config.position_count, _given(changes))
    return config


def _given(changes: Settings) -> list[str]:
    return [name for name, value in changes.items() if value is not None]


def _check_vocab_size(changes: Settings, tokenizer: Tokenizer) -> None:
    if changes.get("vocab_size") not in (None, size := len(tokenizer.vocabulary)):
        raise InputError(f"vocab_size is for a vocabulary that is yet to be learnt, and the model's has {size} tokens")
