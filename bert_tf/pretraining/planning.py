"""What a run will do: the settings that follow the corpus, and the plan that is shown before the first step."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from bert_tf.errors import counted, log
from bert_tf.modeling.config import BertConfig
from bert_tf.pretraining.batches import Mixture, one_batch, shuffled_rows
from bert_tf.pretraining.examples import PackedRow
from bert_tf.pretraining.prepared import Text
from bert_tf.pretraining.recipe import Phase, PretrainingRecipe
from bert_tf.settings import Settings
from bert_tf.tokenization.tokenizer import Tokenizer

_SAMPLED_TOKENS = 100_000
_SEVERAL_SENTENCES = 4
_SHOWN_TOKENS = 128


class Start(NamedTuple):
    """The model that a run begins with."""

    config: BertConfig
    is_pretrained: bool
    is_embedder: bool


class Budget(NamedTuple):
    """So many passes over the corpus, within these numbers of steps."""

    passes: int
    fewest_steps: int
    most_steps: int


_NEW_MODEL, _ADAPTATION = Budget(60, 200, 12_000), Budget(12, 50, 1200)


class CorpusProfile:
    """Of large corpora, from samples."""

    def __init__(self, corpus: Mixture, tokenizer: Tokenizer) -> None:
        self.corpus, self.tokenizer = corpus, tokenizer
        self.tokens = sum(int(part.sizes.sum()) for part in corpus.parts)
        self.samples = [part.training() for part in corpus.parts]
        self.rows = functools.cache(self._make_rows)
        self.text = text = Text.join(self.samples)
        self.unknown_share = float(np.mean(text.tokens == tokenizer.unk_id))
        sizes = np.diff(text.sentence_splits()[text.document_splits()])
        self.long_document = int(np.quantile(sizes, 0.99))
        has_several = np.diff(text.document_splits()) >= _SEVERAL_SENTENCES
        self.has_paragraphs = bool(sizes[has_several].sum() > sizes.sum() / 2)

    def tokens_read(self, recipe: PretrainingRecipe) -> float:
        """Of the text, and so without special tokens and padding."""
        return sum(
            len(phase.steps) * phase.batch_size * self._row_tokens(phase.length, recipe.pair_task)
            for phase in recipe.phases()
        )

    def steps_for(self, passes: float, recipe: PretrainingRecipe) -> int:
        per_step = self.tokens_read(dataclasses.replace(recipe, max_steps=1000)) / 1000
        return math.ceil(passes * self.tokens / per_step)

    def _row_tokens(self, length: int, sentence_task: str) -> float:
        mean = 0.0
        for part, share in enumerate(self.corpus.shares):
            rows = self.rows(part, length, sentence_task)
            tokens = sum(end - start for _, row in rows for example in row for start, end in example.spans)
            mean += share * max(tokens, 1) / len(rows)
        return mean

    def _make_rows(self, part: int, length: int, sentence_task: str) -> list[PackedRow]:
        text = self.samples[part]
        sample = text.sentences(0, int(np.searchsorted(text.sentence_splits(), _SAMPLED_TOKENS)))
        return shuffled_rows(sample, self.tokenizer.template, length, sentence_task, 0) or [(text.tokens, [])]


def settled(recipe: PretrainingRecipe, profile: CorpusProfile, start: Start, earlier: Settings) -> PretrainingRecipe:
    """With values for all that is `chosen`. Those of an `earlier` run, which is resumed or extended, come first."""
    choices = (_for_adaptation if start.is_pretrained else _for_new_model)(recipe, profile, start)
    if not profile.has_paragraphs:
        choices["sentence_task"] = "none"
    choices = {name: value for name, value in (choices | earlier).items() if name in recipe.chosen}
    if choices.get("sentence_task", "") is None:  # The family's own, which the model has already.
        del choices["sentence_task"]
    if "batch_size" in choices:
        choices["batch_size"] = max(choices["batch_size"], recipe.accumulation_steps or 1)
    if "max_length" in choices and "max_length" not in earlier:
        choices["max_length"] = min(max(choices["max_length"], recipe.short_length), start.config.position_count)
    result = dataclasses.replace(recipe, **choices, chosen=())
    if recipe.epochs:
        return dataclasses.replace(result, max_steps=profile.steps_for(recipe.epochs, result))
    if "max_steps" in recipe.chosen and "max_steps" not in choices:
        budget = _ADAPTATION if start.is_pretrained else _NEW_MODEL
        steps = np.clip(profile.steps_for(budget.passes, result), budget.fewest_steps, budget.most_steps)
        return dataclasses.replace(result, max_steps=int(steps))
    return result


def _for_new_model(recipe: PretrainingRecipe, profile: CorpusProfile, start: Start) -> Settings:
    """Up to `laptop`'s settings. A small corpus gets small batches, and so more updates in each pass."""
    rows = _power_of_two(profile.tokens / 8000, 16, 128) if "batch_size" in recipe.chosen else recipe.batch_size
    rate = 2e-3 * min(rows / 128, 1) ** 0.5 * min(128 / start.config.hidden_size, 1)
    may_overfit = _NEW_MODEL.passes * profile.tokens < _NEW_MODEL.most_steps * rows * recipe.short_length
    return {
        "batch_size": rows,
        "learning_rate": float(f"{rate:.1e}"),
        "max_length": _row_for(profile, 128),
        # The best model should have been trained on long rows.
        "long_fraction": 0.6 if may_overfit else 0.2,
    }


def _for_adaptation(recipe: PretrainingRecipe, profile: CorpusProfile, start: Start) -> Settings:
    """Many small steps. Batches grow only as far as is needed to read a large corpus once."""
    narrowness = min(BertConfig.hidden_size / start.config.hidden_size, 4)
    is_masked = recipe.objective == "masked"
    return {
        "batch_size": _power_of_two(profile.tokens / _ADAPTATION.most_steps / recipe.short_length, 8, 32),
        "learning_rate": 5e-5 if start.is_embedder else float(f"{1e-4 * narrowness:.1e}"),
        "max_length": _row_for(profile, min(512, start.config.usable_positions)),
        "mask_share": 0.25 if is_masked else PretrainingRecipe.mask_share,
        "anchor_weight": 100.0 if start.is_embedder and is_masked else 0.0,
    }


def _row_for(profile: CorpusProfile, longest: int) -> int:
    """One that nearly every document fits."""
    return min(_power_of_two(profile.long_document + profile.tokenizer.template.overhead(1), 8, longest), longest)


def _power_of_two(least: float, lowest: int, highest: int) -> int:
    return 2 ** math.ceil(math.log2(min(max(least, lowest), highest)))


def step_cost(phase: Phase, config: BertConfig) -> float:
    """In proportion to a step's time. Attention's products are small, and take about thrice as long as the others."""
    blocks = config.num_hidden_layers * (12 * config.hidden_size + 6 * phase.length)
    return phase.batch_size * phase.length * (blocks + 0.15 * config.vocab_size)


def log_plan(recipe: PretrainingRecipe, profile: CorpusProfile, held_out: int) -> None:
    corpus, tokenizer, read = profile.corpus, profile.tokenizer, profile.tokens_read(recipe)
    for part, share in zip(corpus.parts, corpus.shares, strict=True):
        log.info(
            "The corpus has %s and %s tokens. The run makes %.3g passes over it%s.",
            counted(part.prepared.documents, "document"),
            f"{part.prepared.tokens:,}",
            read * share / part.sizes.sum(),
            f", in {share:.0%} of the rows" * (share < 1),
        )
    log.info("%s tokens are held out, and %.2f%% of all are unknown.", f"{held_out:,}", 100 * profile.unknown_share)
    settings = ["objective", *["mask_share"] * (recipe.objective != "left_to_right"), "learning_rate"]
    settings += ["anchor_weight"] * bool(recipe.anchor_weight)
    log.info(
        "Training for %s, with %s, sentence_task=%s.",
        ", then ".join(map(str, recipe.phases())),
        ", ".join(f"{name}={getattr(recipe, name)}" for name in settings),
        recipe.pair_task,
    )
    length = recipe.phases()[0].length
    features, _ = one_batch(profile.rows(0, length, recipe.pair_task)[:1], length, tokenizer, recipe)
    ids = features["token_ids"][0][features["padding_mask"][0]].numpy()[:_SHOWN_TOKENS]
    log.info("A row, as the model sees it: %r", " ".join(tokenizer.vocabulary[token] for token in ids))
