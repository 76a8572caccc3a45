"""The heads of the objectives. Each maps a batch to logits and true classes, under the names of its targets."""

import dataclasses
from typing import Any, ClassVar

import keras
import tensorflow as tf

from bert_tf.checkpoints import names
from bert_tf.checkpoints.folder import Weights
from bert_tf.data.batching import IGNORED, Features
from bert_tf.modeling.config import BertConfig
from bert_tf.modeling.dropout import Dropout
from bert_tf.modeling.encoder import Encoder
from bert_tf.modeling.heads import MaskedTokenHead
from bert_tf.modeling.layers import Dense
from bert_tf.pretraining.masking import replaced
from bert_tf.pretraining.recipe import PretrainingRecipe

Guesses = dict[str, tuple[tf.Tensor, tf.Tensor]]  # Logits `[batch, n, classes]`, and classes `[batch, n]`.


class Objective(keras.Layer):
    loss_weights: ClassVar[dict[str, float]] = {}  # Where they are not 1.
    target_names: tuple[str, ...]  # The first is about the vocabulary's tokens.
    transformers_head: str

    def guesses(self, encoder: Encoder, features: Features, targets: Features, dropout: Dropout) -> Guesses:
        raise NotImplementedError

    def heads(self) -> dict[str, Weights]:
        """The weights of each head, by their names in a model folder."""
        raise NotImplementedError


class MaskedTokens(Objective):
    """The paper's: masked tokens, and with pairs whether the second follows the first."""

    def __init__(self, encoder: Encoder, recipe: PretrainingRecipe, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        config, pair_target = encoder.config, recipe.pair_target
        self.tokens = MaskedTokenHead(config)
        self.pairs = Dense(config.hidden_size, 2, config) if pair_target else None
        self.target_names = ("mlm", pair_target) if pair_target else ("mlm",)
        self.transformers_head = "ForPreTraining" if pair_target else "ForMaskedLM"

    def guesses(self, encoder: Encoder, features: Features, targets: Features, dropout: Dropout) -> Guesses:
        if self.pairs is None:
            hidden = encoder(features, dropout=dropout)["sequence_output"]
            return {"mlm": (self.tokens.on_grid(hidden, encoder.token_table()), targets["mlm"])}
        # The last block computes only each example's [CLS] and the masked positions.
        positions, count = tf.concat([features["starts"], features["positions"]], 1), tf.shape(features["starts"])[1]
        hidden = encoder(features | {"positions": positions}, dropout=dropout)["sequence_output"]
        return {
            "mlm": (self.tokens.on_grid(hidden[:, count:], encoder.token_table()), targets["mlm"]),
            (name := self.target_names[1]): (
                self.pairs.on_grid(encoder.pooler.on_grid(hidden[:, :count])),  # type: ignore[union-attr]
                targets[name],
            ),
        }

    def heads(self) -> dict[str, Weights]:
        pairs = {"sentence": names.layer_weights("cls.seq_relationship", self.pairs)} if self.pairs else {}
        return {"masked-token": names.masked_token_weights(self.tokens), **pairs}


class LeftToRight(Objective):
    """The paper's ablation of section 5.1: each token from those before it."""

    target_names = ("lm",)
    transformers_head = "LMHeadModel"

    def __init__(self, encoder: Encoder, recipe: PretrainingRecipe, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.tokens = MaskedTokenHead(encoder.config)

    def guesses(self, encoder: Encoder, features: Features, targets: Features, dropout: Dropout) -> Guesses:
        hidden = encoder(features, dropout=dropout)["sequence_output"]
        return {"lm": (self.tokens.on_grid(hidden, encoder.token_table()), targets["lm"])}

    def heads(self) -> dict[str, Weights]:
        return {"next-token": names.masked_token_weights(self.tokens)}


class ReplacedTokens(Objective):
    """ELECTRA (Clark et al. 2020): a small generator fills the masks, and the encoder finds the tokens it got wrong."""

    loss_weights: ClassVar[dict[str, float]] = {"rtd": 50.0}
    target_names = ("mlm", "rtd")
    transformers_head = "Model"

    def __init__(self, encoder: Encoder, recipe: PretrainingRecipe, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        config, small = encoder.config, _generator_config(encoder.config)
        self.generator = Encoder(small, pooler=False, embeddings=encoder.embeddings)
        self.tokens = MaskedTokenHead(config, inputs=small.hidden_size)
        self.transform = Dense(config.hidden_size, config.hidden_size, config, config.hidden_act)
        self.detector = Dense(config.hidden_size, 1, config)

    def guesses(self, encoder: Encoder, features: Features, targets: Features, dropout: Dropout) -> Guesses:
        logits = self.tokens.on_grid(
            self.generator(features, dropout=dropout)["sequence_output"], encoder.token_table()
        )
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
        layers = {"embeddings_project": self.generator.projection, **names.block_layers(self.generator)}
        generator = {key: weight for name in layers for key, weight in names.layer_weights(name, layers[name]).items()}
        generator |= names.masked_token_weights(self.tokens)
        return {
            "generator": {f"generator.{name}": weight for name, weight in generator.items()},
            "replaced-token": names.layer_weights("discriminator_predictions.dense", self.transform)
            | names.layer_weights("discriminator_predictions.dense_prediction", self.detector),
        }


def _generator_config(config: BertConfig) -> BertConfig:
    """As deep, and about a third as wide, as in ELECTRA-Base."""
    heads = max(config.num_attention_heads // 3, 1)
    inner = config.intermediate_size * heads // config.num_attention_heads
    return dataclasses.replace(
        config, hidden_size=heads * config.head_size, num_attention_heads=heads, intermediate_size=inner
    )


OBJECTIVES = {"masked": MaskedTokens, "left_to_right": LeftToRight, "replaced": ReplacedTokens}
