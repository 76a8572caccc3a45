"""The objectives. Each makes a batch's targets, and maps the batch to logits and true classes under their names."""

import dataclasses
from typing import TYPE_CHECKING, ClassVar

import keras
import tensorflow as tf

from bert_tf.checkpoints.architectures import DISCRIMINATOR
from bert_tf.checkpoints.encoder import BertEncoder, encoder_weights, stack_layers, weights_of
from bert_tf.modeling.config import BertConfig
from bert_tf.modeling.encoder import Encoder
from bert_tf.modeling.heads import MaskedTokenHead, Weights, layer_weights
from bert_tf.modeling.layers import Dense, Dropout, Embedding, LayerNorm
from bert_tf.pretraining.recipe import PretrainingRecipe
from bert_tf.tokenization.tokenizer import Features, Tokenizer
from bert_tf.training.batching import IGNORED, Batch
from bert_tf.training.masking import mask_tokens, replaced

if TYPE_CHECKING:
    from bert_tf.pretraining.pretrainer import Pretrainer

Guesses = dict[str, tuple[tf.Tensor, tf.Tensor]]  # Logits `[batch, n, classes]`, and classes `[batch, n]`.
Labelled = tuple[Features, Features]  # A batch's features and targets.
_SPAN_PLACES, _PLACE_SIZE = 64, 200


class Objective(keras.Layer):
    loss_weights: ClassVar[dict[str, float]] = {}  # Where they are not 1.
    target_names: tuple[str, ...]  # The first is about the vocabulary's tokens.
    transformers_head: str
    tokens: MaskedTokenHead

    @staticmethod
    def with_targets(features: Features, tokenizer: Tokenizer, recipe: PretrainingRecipe, seed: tf.Tensor) -> Labelled:
        """From packed rows, with each example's `starts` and `labels`, to the step's features and targets."""
        raise NotImplementedError

    def guesses(self, encoder: Encoder, features: Features, targets: Features, dropout: Dropout) -> Guesses:
        raise NotImplementedError

    def heads(self) -> dict[str, Weights]:
        """The weights of each head, by their names in a model folder."""
        raise NotImplementedError


class MaskedTokens(Objective):
    """The paper's: masked tokens, and with pairs whether the second follows the first."""

    def __init__(self, encoder: Encoder, recipe: PretrainingRecipe) -> None:
        super().__init__()
        config, pair_target = encoder.config, recipe.pair_target
        self.tokens = MaskedTokenHead(encoder)
        self.pairs = Dense(config.hidden_size, 2, config) if pair_target else None
        self.target_names = ("mlm", pair_target) if pair_target else ("mlm",)
        self.transformers_head = "ForPreTraining" if pair_target else "ForMaskedLM"

    @staticmethod
    def with_targets(features: Features, tokenizer: Tokenizer, recipe: PretrainingRecipe, seed: tf.Tensor) -> Labelled:
        masked, targets = _masked(features, tokenizer, recipe, seed, recipe.mask_unit)
        if recipe.pair_target is None:
            return masked, {"mlm": targets}
        return masked | {"starts": features["starts"]}, {"mlm": targets, recipe.pair_target: features["labels"]}

    def guesses(self, encoder: Encoder, features: Features, targets: Features, dropout: Dropout) -> Guesses:
        if self.pairs is None:
            hidden = encoder(features, dropout=dropout)["sequence_output"]
            return {"mlm": (self.tokens.on_grid(hidden), targets["mlm"])}
        # The last block computes only each example's [CLS] and the masked positions.
        positions, count = tf.concat([features["starts"], features["positions"]], 1), tf.shape(features["starts"])[1]
        hidden = encoder(features | {"positions": positions}, dropout=dropout)["sequence_output"]
        return {
            "mlm": (self.tokens.on_grid(hidden[:, count:]), targets["mlm"]),
            (name := self.target_names[1]): (
                self.pairs.on_grid(encoder.pooler.on_grid(hidden[:, :count])),  # type: ignore[union-attr]
                targets[name],
            ),
        }

    def heads(self) -> dict[str, Weights]:
        pairs = {"sentence": layer_weights("cls.seq_relationship", self.pairs)} if self.pairs else {}
        return {"masked-token": self.tokens.named_weights(), **pairs}


class LeftToRight(Objective):
    """The paper's ablation of section 5.1: each token from those before it."""

    target_names = ("lm",)
    transformers_head = "LMHeadModel"

    def __init__(self, encoder: Encoder, recipe: PretrainingRecipe) -> None:
        super().__init__()
        self.tokens = MaskedTokenHead(encoder)

    @staticmethod
    def with_targets(features: Features, tokenizer: Tokenizer, recipe: PretrainingRecipe, seed: tf.Tensor) -> Labelled:
        ids = features["token_ids"]
        has_next = features["padding_mask"] & (ids != tokenizer.template.end[-1])
        return _token_grids(features), {"lm": tf.where(has_next, tf.roll(ids, -1, axis=1), IGNORED)}

    def guesses(self, encoder: Encoder, features: Features, targets: Features, dropout: Dropout) -> Guesses:
        hidden = encoder(features, dropout=dropout)["sequence_output"]
        return {"lm": (self.tokens.on_grid(hidden), targets["lm"])}

    def heads(self) -> dict[str, Weights]:
        return {"next-token": self.tokens.named_weights()}


class ReplacedTokens(Objective):
    """ELECTRA (Clark et al. 2020): a small generator fills the masks, and the encoder finds the tokens it got wrong."""

    loss_weights: ClassVar[dict[str, float]] = {"rtd": 50.0}
    target_names = ("mlm", "rtd")
    transformers_head = DISCRIMINATOR

    def __init__(self, encoder: Encoder, recipe: PretrainingRecipe) -> None:
        super().__init__()
        config, small = encoder.config, _generator_config(encoder.config)
        self.generator = Encoder(small, encoder.parts, pooler=False, embeddings=encoder.embeddings)
        self.tokens = MaskedTokenHead(encoder, inputs=small.hidden_size)
        self.transform = Dense(config.hidden_size, config.hidden_size, config, config.hidden_act)
        self.detector = Dense(config.hidden_size, 1, config)

    @staticmethod
    def with_targets(features: Features, tokenizer: Tokenizer, recipe: PretrainingRecipe, seed: tf.Tensor) -> Labelled:
        masked, targets = _masked(features, tokenizer, recipe, seed, recipe.mask_unit)
        # The generator's samples are drawn here, so that they do not depend on how the batch is dealt out.
        draws = tf.random.stateless_uniform(tf.shape(targets), tf.random.split(seed, 2)[1])
        original = tf.where(features["padding_mask"], features["token_ids"], IGNORED)
        return masked | {"draws": draws}, {"mlm": targets, "rtd": original}

    def guesses(self, encoder: Encoder, features: Features, targets: Features, dropout: Dropout) -> Guesses:
        logits = self.tokens.on_grid(self.generator(features, dropout=dropout)["sequence_output"])
        below = tf.cumsum(tf.nn.softmax(tf.stop_gradient(logits))[..., :-1], axis=-1) < features["draws"][..., None]
        original, positions = tf.maximum(targets["rtd"], 0), features["positions"]
        kept = tf.gather(original, positions, batch_dims=1)
        samples = tf.where(targets["mlm"] == IGNORED, kept, tf.reduce_sum(tf.cast(below, tf.int32), axis=-1))
        shown = replaced(original, positions, samples)

        tokens = {name: grid for name, grid in features.items() if name != "positions"} | {"token_ids": shown}
        odds = self.detector.on_grid(self.transform.on_grid(encoder(tokens, dropout=dropout)["sequence_output"]))
        # A sample that happens to be the true token counts as not replaced.
        is_replaced = tf.where(targets["rtd"] == IGNORED, IGNORED, tf.cast(shown != original, tf.int32))
        return {"mlm": (logits, targets["mlm"]), "rtd": (tf.concat([tf.zeros_like(odds), odds], -1), is_replaced)}

    def heads(self) -> dict[str, Weights]:
        layers = stack_layers(self.generator)
        layers["embeddings_project"] = layers.pop("encoder.projection")
        generator = weights_of(layers) | self.tokens.named_weights()
        return {
            "generator": {f"generator.{name}": weight for name, weight in generator.items()},
            "replaced-token": layer_weights("discriminator_predictions.dense", self.transform)
            | layer_weights("discriminator_predictions.dense_prediction", self.detector),
        }


class SpanBoundaries(Objective):
    """SpanBERT (Joshi et al. 2020): a masked token is also guessed from the two tokens around its span."""

    target_names = ("mlm", "sbo")
    transformers_head = "ForMaskedLM"

    def __init__(self, encoder: Encoder, recipe: PretrainingRecipe) -> None:
        super().__init__()
        config = encoder.config
        self.tokens, self.places = MaskedTokenHead(encoder), Embedding(_SPAN_PLACES, config, _PLACE_SIZE)
        self.transform = Dense(2 * config.hidden_size + _PLACE_SIZE, config.hidden_size, config, "gelu")
        self.norm = LayerNorm(config)
        self.span_tokens = MaskedTokenHead(encoder)  # Its own dense layer and norm are the paper's second.

    @staticmethod
    def with_targets(features: Features, tokenizer: Tokenizer, recipe: PretrainingRecipe, seed: tf.Tensor) -> Labelled:
        masked, targets = _masked(features, tokenizer, recipe, seed, "span")
        return masked, {"mlm": targets, "sbo": targets}

    def guesses(self, encoder: Encoder, features: Features, targets: Features, dropout: Dropout) -> Guesses:
        positions, is_real = features["positions"], tf.cast(targets["sbo"] != IGNORED, tf.int32)
        # The count of unmasked tokens stands still from the one before a span to the one after it.
        seen = tf.cumsum(replaced(tf.ones_like(features["token_ids"]), positions, 1 - is_real), axis=1)
        counts, last = tf.gather(seen, positions, batch_dims=1), tf.shape(seen)[1] - 1
        before, after = (tf.minimum(tf.searchsorted(seen, counts, side), last) for side in ("left", "right"))
        wanted = features | {"positions": tf.concat([positions, before, after], axis=1)}
        own, *around = tf.split(encoder(wanted, dropout=dropout)["sequence_output"], 3, axis=1)
        places = self.places(tf.clip_by_value(positions - before - 1, 0, _SPAN_PLACES - 1))
        joined = tf.reshape(tf.concat([*around, places], axis=-1), [-1, self.transform.kernel.shape[0]])
        hidden = tf.reshape(self.norm(self.transform(joined)), tf.shape(own))
        return {
            "mlm": (self.tokens.on_grid(own), targets["mlm"]),
            "sbo": (self.span_tokens.on_grid(hidden), targets["sbo"]),
        }

    def heads(self) -> dict[str, Weights]:
        layers = {"places": self.places, "dense": self.transform, "norm": self.norm}
        layers |= {"second_dense": self.span_tokens.transform, "second_norm": self.span_tokens.norm}
        own = weights_of(layers) | {"bias": self.span_tokens.bias}
        return {
            "masked-token": self.tokens.named_weights(),
            "span-boundary": {f"span_boundary.{name}": weight for name, weight in own.items()},
        }


def _token_grids(features: Features) -> Features:
    return {name: grid for name, grid in features.items() if name not in ("starts", "labels")}


def _masked(
    features: Features, tokenizer: Tokenizer, recipe: PretrainingRecipe, seed: tf.Tensor, unit: str
) -> tuple[Features, tf.Tensor]:
    return mask_tokens(_token_grids(features), tokenizer, tf.random.split(seed, 2)[0], recipe.mask_share, unit)


def _generator_config(config: BertConfig) -> BertConfig:
    """As deep, and about a third as wide, as in ELECTRA-Base."""
    heads = max(config.num_attention_heads // 3, 1)
    inner = config.intermediate_size * heads // config.num_attention_heads
    return dataclasses.replace(
        config, hidden_size=heads * config.head_size, num_attention_heads=heads, intermediate_size=inner
    )


OBJECTIVE_TYPES = {
    "masked": MaskedTokens,
    "left_to_right": LeftToRight,
    "replaced": ReplacedTokens,
    "span_boundary": SpanBoundaries,
}


class PretrainingLoss:
    """The objective's losses as a `StepLoss`.

    Its outputs are each row's summed loss, right guesses and targets, `[batch, 3]`, for each kind of target.
    """

    def __init__(self, model: "Pretrainer") -> None:
        self._model, self._objective = model, model.objective

    def totals(self, batch: Batch) -> Features:
        return {name: tf.reduce_sum(tf.cast(targets != IGNORED, tf.float32)) for name, targets in batch[1].items()}

    def share(
        self, part: Batch, real: tf.Tensor | None, totals: Features, dropout: Dropout
    ) -> tuple[tf.Tensor, Features]:
        loss, outputs, objective = tf.zeros([]), {}, self._objective
        with self._model.in_step_precision(dropout):
            guesses = objective.guesses(self._model.encoder, part[0], part[1], dropout)
        for name, (logits, classes) in guesses.items():
            counted = tf.cast(classes != IGNORED, tf.float32) * (1.0 if real is None else real[:, None])
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(classes, 0), tf.cast(logits, tf.float32))
            # Searching the vocabulary for the best guess would slow a small model's step.
            is_skipped = dropout.in_training and name == objective.target_names[0]
            right = tf.zeros_like(classes) if is_skipped else tf.argmax(logits, -1, tf.int32) == classes
            sums = [tf.reduce_sum(tf.cast(values, tf.float32) * counted, axis=1) for values in (losses, right, 1.0)]
            loss += objective.loss_weights.get(name, 1.0) * tf.math.divide_no_nan(tf.reduce_sum(sums[0]), totals[name])
            outputs[name] = tf.stack(sums, axis=1)
        return loss, outputs

    def record(self, part: Batch, outputs: Features) -> None:
        for name, sums in outputs.items():
            loss, right, count = tf.unstack(tf.reduce_sum(sums, axis=0), 3)
            for kind, total in (("loss", loss), ("accuracy", right)):
                self._model.means[f"{name}_{kind}"].update_state(tf.math.divide_no_nan(total, count), count)
        rows = tf.shape(outputs[self._objective.target_names[0]])[0]
        self._model.tokens.update_state(tf.reduce_sum(tf.cast(part[0]["padding_mask"][:rows], tf.float32)))


class AnchoredLoss(PretrainingLoss):
    """Adds how far each token's output on the unmasked text is from that of the encoder at the start of the run.

    It holds an embedder's embeddings in place, whatever its pooling.
    """

    def __init__(self, model: "Pretrainer", weight: float) -> None:
        super().__init__(model)
        with model.strategy.scope():
            self._start = BertEncoder(model.encoder.config, pooler=False, randomize=False, trainable=False)
        self._weight, current = weight, encoder_weights(model.encoder)
        for name, copy in encoder_weights(self._start).items():
            copy.assign(current[name])

    def totals(self, batch: Batch) -> Features:
        return super().totals(batch) | {"tokens": tf.reduce_sum(tf.cast(batch[0]["padding_mask"], tf.float32))}

    def share(
        self, part: Batch, real: tf.Tensor | None, totals: Features, dropout: Dropout
    ) -> tuple[tf.Tensor, Features]:
        loss, outputs = super().share(part, real, totals, dropout)
        features, targets = part[0], part[1]["mlm"]
        ids, positions = features["token_ids"], features["positions"]
        true = tf.where(targets == IGNORED, tf.gather(ids, positions, batch_dims=1), targets)
        text = {name: grid for name, grid in features.items() if name not in ("positions", "starts")}
        text["token_ids"] = replaced(ids, positions, true)
        start = tf.stop_gradient(self._start(text)["sequence_output"])
        with self._model.in_step_precision(dropout):
            now = tf.cast(self._model.encoder(text)["sequence_output"], tf.float32)
        moved = tf.math.divide_no_nan(tf.reduce_sum((now - start) ** 2, -1), tf.reduce_sum(start**2, -1))
        counted = tf.cast(text["padding_mask"], tf.float32) * (1.0 if real is None else real[:, None])
        return loss + self._weight * tf.reduce_sum(moved * counted) / totals["tokens"], outputs
