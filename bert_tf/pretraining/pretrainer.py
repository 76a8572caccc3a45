"""The Keras model that pretrains an encoder."""

import contextlib
import dataclasses
import itertools
import math
from pathlib import Path
from typing import Any, Self

import keras
import tensorflow as tf
from absl import logging

from bert_tf.checkpoints import names
from bert_tf.checkpoints.config_file import format_config
from bert_tf.checkpoints.encoder import BertEncoder
from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.checkpoints.saving import stored_tensors, write_folder
from bert_tf.data.batching import IGNORED, Features, own_errors
from bert_tf.errors import InputError, listing
from bert_tf.modeling.config import BertConfig
from bert_tf.modeling.dropout import Dropout
from bert_tf.modeling.layers import set_policy
from bert_tf.pretraining.batches import Shutoff, scoring_batches, training_batches, unigram_scores
from bert_tf.pretraining.objectives import OBJECTIVES
from bert_tf.pretraining.preparation import UNKNOWN_REMEDY, Corpus, located, opened, without_dev
from bert_tf.pretraining.prepared import PreparedCorpus
from bert_tf.pretraining.progress import HeldOutScores, Progress
from bert_tf.pretraining.recipe import PretrainingRecipe, RecipeSource, resolved
from bert_tf.pretraining.shards import Text
from bert_tf.pretraining.stream import SplitCorpus, sample
from bert_tf.readers.corpus import RawCorpus
from bert_tf.tokenization.tokenizer import Tokenizer
from bert_tf.tokenization.unknown import check_unknown
from bert_tf.training.checkpoints import Checkpoints
from bert_tf.training.model import Plan, SteppedModel
from bert_tf.training.strategies import is_chief

SCORED_TOKENS = 100_000
CHECKPOINT_FILES = [f"step-00000001/{name}" for name in ("state.json", "vocab.txt", "model.safetensors")]
_REPORTS, _MOST_STEPS_BETWEEN_REPORTS, _EVALUATIONS = 100, 100, 10


class Pretrainer(SteppedModel):
    """An encoder, its tokenizer, and the heads of its recipe's objective.

    >>> model = bert_tf.Pretrainer.from_pretrained("google/bert_uncased_L-2_H-128_A-2", mask_unit="word")
    >>> model.recipe.pair_task
    'next'
    """

    def __init__(self, encoder: BertEncoder, tokenizer: Tokenizer, recipe: PretrainingRecipe) -> None:
        super().__init__(dtype="float32")
        config = encoder.config
        if tokenizer.mask_id is None or len(tokenizer.vocabulary) > config.vocab_size:
            raise InputError(
                f"the vocabulary needs {tokenizer.config.mask_token}, and at most {config.vocab_size} tokens"
            )
        if recipe.pair_task != "none" and (encoder.pooler is None or config.type_vocab_size < 2):
            raise InputError('this encoder cannot tell two sentences apart; use sentence_task "none"')
        if config.is_decoder != (recipe.objective == "left_to_right"):
            raise InputError('the objective "left_to_right" and an encoder with is_decoder go together')
        if encoder.pooler is not None:
            encoder.pooler.trainable = recipe.pair_task != "none"
        self.encoder, self.tokenizer, self.recipe = encoder, tokenizer, recipe
        self.objective = OBJECTIVES[recipe.objective](encoder, recipe)
        kinds = [f"{name}_{kind}" for name in self.objective.target_names for kind in ("loss", "accuracy")]
        self.means, self.tokens = {name: keras.metrics.Mean(name) for name in kinds}, keras.metrics.Sum("tokens")
        set_policy(self, "float32")
        self.built = self.objective.built = True

    @classmethod
    def from_scratch(cls, tokenizer: Tokenizer, recipe: RecipeSource = "laptop", **changes: Any) -> Self:
        """A model of the recipe's `size`, with random weights. Any field of the recipe may be given by name."""
        recipe = resolved(recipe, changes)
        _check_vocab_size(changes, tokenizer)
        return cls(BertEncoder(new_config(recipe, changes, len(tokenizer.vocabulary))), tokenizer, recipe)

    @classmethod
    def from_pretrained(cls, name_or_folder: str | Path, recipe: RecipeSource = "domain", **changes: Any) -> Self:
        """Go on from a pretrained model. It keeps its objective unless another is given, and the heads that it has."""
        checkpoint, recipe = Checkpoint(name_or_folder), resolved(recipe, changes)
        if changes.get("size"):
            raise InputError(f"size is for a new model, but {name_or_folder} has its own")
        is_bert = checkpoint.config.model_type == "bert"
        if not changes.get("objective") and (recipe.objective, recipe.sentence_task) == ("masked", None):
            stored = "left_to_right" if checkpoint.config.is_decoder else checkpoint.settings.get("objective", "masked")
            pairs = checkpoint.settings.get("sentence_task", None if is_bert else "none")
            recipe = dataclasses.replace(recipe, objective=stored, sentence_task=pairs)
        recipe.within(checkpoint.config.max_position_embeddings, _given(changes))
        checkpoint.config = dataclasses.replace(checkpoint.config, is_decoder=recipe.objective == "left_to_right")
        encoder = BertEncoder.from_checkpoint(checkpoint, pooler=is_bert)
        model = cls(encoder, Tokenizer.from_pretrained(checkpoint.folder), recipe)
        _check_vocab_size(changes, model.tokenizer)
        for head, weights in model.objective.heads().items():
            if any(name in checkpoint.tensors for name in weights):
                checkpoint.restore(weights)
            else:
                logging.warning("%s has no %s head, so a new one starts from random weights.", checkpoint.name, head)
        return model

    def fit(
        self,
        corpus: Corpus,
        dev: Corpus | None = None,
        *,
        checkpoint_folder: str | Path | None = None,
        log_folder: str | Path | None = None,
        callbacks: Any = None,
        verbose: Any = True,
        **changes: Any,
    ) -> keras.callbacks.History:
        """Run the recipe on files of text or a prepared corpus. `dev`, or else a little of it, is held out.

        With `checkpoint_folder` it saves checkpoints there, and the same call resumes from the newest. `log_folder` is
        for TensorBoard. Callbacks and the history get an epoch for each report.
        """
        recipe = self._changed_recipe(changes)
        seed = self._start(recipe, changes, checkpoint_folder)
        corpus, dev = located(corpus), None if dev is None else located(dev)
        for source, folder in itertools.product((corpus, dev), filter(None, (checkpoint_folder, log_folder))):
            if isinstance(source, RawCorpus):
                source.check_output(folder, CHECKPOINT_FILES)
        with contextlib.ExitStack() as stack:
            prepared = stack.enter_context(opened(without_dev(corpus, dev), self.tokenizer))
            prepared.verify()
            prepared.log_summary()
            text = SplitCorpus(prepared, None if dev is None else stack.enter_context(opened(dev, self.tokenizer)))
            if recipe.pair_task == "next":
                text.warn_of_one_document()
            held_out = text.held_out()
            self._check_unknown(corpus, text.training())
            self._check_unknown(dev, held_out)
            scored = scoring_batches(held_out, self.tokenizer, recipe, SCORED_TOKENS)
            baseline = unigram_scores(scored, text.training(), len(self.tokenizer.vocabulary), self._token_target)

            steps = recipe.max_steps
            evaluation_steps = recipe.evaluation_steps or math.ceil(steps / _EVALUATIONS)
            plan = Plan(steps, min(math.ceil(steps / _REPORTS), _MOST_STEPS_BETWEEN_REPORTS, evaluation_steps))
            is_writer = is_chief(self.strategy)
            own_callbacks = [
                HeldOutScores(lambda: self._score(scored) | baseline, evaluation_steps, steps),
                Progress(steps, bool(verbose) and is_writer, str(log_folder) if log_folder and is_writer else None),
            ]

            def save(folder: str) -> None:
                self._note_positions(recipe)
                self.save_pretrained(folder)

            checkpoints = None
            if checkpoint_folder:
                sizes = {
                    name: value for name, value in vars(self.encoder.config).items() if name != "trained_positions"
                }
                own = {"model": self.encoder.origin, "sizes": sizes, "has_dev": dev is not None}
                settings = recipe.deciding() | own | {"seed": seed, "the corpus's checksum": prepared.checksum}
                checkpoints = Checkpoints(checkpoint_folder, recipe.checkpoint_steps, settings, save)
            stack.callback(self._note_positions, recipe)
            logging.info("Training for %s.", ", then ".join(map(str, recipe.phases())))
            with own_errors(), Shutoff() as shutoff:
                return self._run(
                    lambda step: training_batches(text, self.tokenizer, recipe, seed, step, shutoff),
                    recipe,
                    plan,
                    checkpoints,
                    [*own_callbacks, *keras.tree.flatten(callbacks or [])],
                    verbose=0,
                )

    def evaluate(self, corpus: Corpus, most_tokens: int = SCORED_TOKENS, **changes: Any) -> dict[str, float]:
        """The objective's losses and accuracies, and `perplexity`, on the same sample of the corpus every time."""
        recipe = self._changed_recipe(changes)
        self._start(recipe, {}, None)
        with opened(source := located(corpus), self.tokenizer) as prepared:
            text = sample(prepared)
        self._check_unknown(source, text)
        return self._score(scoring_batches(text, self.tokenizer, recipe, most_tokens))

    def save_pretrained(self, folder: str | Path) -> None:
        """Write a model folder, for fine-tuning or for more pretraining. transformers reads it too."""
        config, recipe = self.encoder.config, self.recipe
        settings = {"objective": recipe.objective, "sentence_task": recipe.pair_task}
        write_folder(
            folder,
            stored_tensors(self.named_weights(), config.model_type),
            self.tokenizer,
            {"config.json": format_config(config, self.objective.transformers_head)},
            settings | {"max_length": config.usable_positions},
        )

    # For the step.

    def compile(self, optimizer: Any = None, **kwargs: Any) -> None:
        """The losses and metrics are the objective's."""
        super().compile(optimizer=optimizer, **kwargs)

    def named_weights(self) -> dict[str, keras.Variable]:
        heads = self.objective.heads().values()
        return names.encoder_weights(self.encoder) | {name: head[name] for head in heads for name in head}

    def loss_totals(self, batch: tuple[Any, ...]) -> Features:
        return {name: tf.reduce_sum(tf.cast(targets != IGNORED, tf.float32)) for name, targets in batch[1].items()}

    def loss_share(
        self, part: tuple[Any, ...], real: tf.Tensor | None, totals: Features, dropout: Dropout
    ) -> tuple[tf.Tensor, Features]:
        """The outputs are each row's summed loss, right guesses and targets, `[batch, 3]`, for each kind of target."""
        loss, outputs = tf.zeros([]), {}
        guesses = self.forward(lambda: self.objective.guesses(self.encoder, part[0], part[1], dropout), dropout)
        for name, (logits, classes) in guesses.items():
            counted = tf.cast(classes != IGNORED, tf.float32) * (1.0 if real is None else real[:, None])
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(classes, 0), tf.cast(logits, tf.float32))
            # Searching the vocabulary for the best guess would slow a small model's step.
            is_skipped = dropout.in_training and name == self._token_target
            right = tf.zeros_like(classes) if is_skipped else tf.argmax(logits, -1, tf.int32) == classes
            sums = [tf.reduce_sum(tf.cast(values, tf.float32) * counted, axis=1) for values in (losses, right, 1.0)]
            loss += self.objective.loss_weights.get(name, 1.0) * tf.math.divide_no_nan(
                tf.reduce_sum(sums[0]), totals[name]
            )
            outputs[name] = tf.stack(sums, axis=1)
        return loss, outputs

    def record(self, part: tuple[Any, ...], outputs: Features) -> None:
        for name, sums in outputs.items():
            loss, right, count = tf.unstack(tf.reduce_sum(sums, axis=0), 3)
            for kind, total in (("loss", loss), ("accuracy", right)):
                self.means[f"{name}_{kind}"].update_state(tf.math.divide_no_nan(total, count), count)
        rows = tf.shape(outputs[self._token_target])[0]
        self.tokens.update_state(tf.reduce_sum(tf.cast(part[0]["padding_mask"][:rows], tf.float32)))

    def train_step(self, data: Any) -> Features:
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

    def _note_positions(self, recipe: PretrainingRecipe) -> None:
        """Positions past the longest row so far still have random embeddings. A published model has none such."""
        config, steps = self.encoder.config, int(self.optimizer.iterations.numpy()) if self.optimizer else 0
        lengths = [phase.length for phase in recipe.phases() if phase.steps.start < steps]
        if lengths and (config.trained_positions or self.encoder.origin is None):
            longest = max(config.trained_positions or 0, *lengths)
            self.encoder.config = dataclasses.replace(config, trained_positions=longest)

    def _score(self, batches: tf.data.Dataset) -> dict[str, float]:
        self.make_test_function()
        self.reset_metrics()
        for batch in batches:
            logs = self.test_function.run(batch, batches.element_spec)
        scores = {name: float(logs[name]) for name in self.means}
        return scores | {"perplexity": math.exp(min(scores[f"{self._token_target}_loss"], 700))}

    def _changed_recipe(self, changes: dict[str, Any]) -> PretrainingRecipe:
        recipe = resolved(self.recipe, changes)
        if fixed := [
            name for name in ("size", "objective", "pair_task") if getattr(recipe, name) != getattr(self.recipe, name)
        ]:
            raise InputError(f"{listing(fixed)} must be given when the model is made")
        _check_vocab_size(changes, self.tokenizer)
        return recipe.within(self.encoder.config.max_position_embeddings, _given(changes))


def new_config(recipe: PretrainingRecipe, changes: dict[str, Any], vocab_size: int) -> BertConfig:
    """It has positions for the recipe's longest rows, unless its size states a number of its own."""
    config = BertConfig.from_size(recipe.size, vocab_size=vocab_size, is_decoder=recipe.objective == "left_to_right")
    if config.max_position_embeddings == BertConfig.max_position_embeddings < recipe.max_length:
        config = dataclasses.replace(config, max_position_embeddings=recipe.max_length)
    recipe.within(config.max_position_embeddings, _given(changes))
    return config


def _given(changes: dict[str, Any]) -> list[str]:
    return [name for name, value in changes.items() if value is not None]


def _check_vocab_size(changes: dict[str, Any], tokenizer: Tokenizer) -> None:
    if changes.get("vocab_size") not in (None, size := len(tokenizer.vocabulary)):
        raise InputError(f"vocab_size is for a vocabulary that is yet to be learnt, and the model's has {size} tokens")
