"""BERT on TensorFlow and Keras 3, from raw text to a served model.

>>> model = bert_tf.load("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
>>> model.predict(["A joy to watch."])["label"].tolist()
['POSITIVE']
"""

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from bert_tf.hardware import is_x86

if TYPE_CHECKING:
    from bert_tf.checkpoints.encoder import BertEncoder as BertEncoder
    from bert_tf.distillation import distill as distill
    from bert_tf.errors import InputError as InputError
    from bert_tf.export.own_models import export_model as export_model
    from bert_tf.modeling.config import BertConfig as BertConfig
    from bert_tf.pretraining.preparation import learn_vocabulary as learn_vocabulary
    from bert_tf.pretraining.preparation import prepare as prepare
    from bert_tf.pretraining.pretrainer import Pretrainer as Pretrainer
    from bert_tf.pretraining.recipe import PretrainingRecipe as PretrainingRecipe
    from bert_tf.runtime.lite import LiteModel as LiteModel
    from bert_tf.runtime.loading import load as load
    from bert_tf.tasks.choice import MultipleChoice as MultipleChoice
    from bert_tf.tasks.classify import TextClassifier as TextClassifier
    from bert_tf.tasks.embed import TextEmbedder as TextEmbedder
    from bert_tf.tasks.ensemble import Ensemble as Ensemble
    from bert_tf.tasks.features import FeatureExtractor as FeatureExtractor
    from bert_tf.tasks.fill_mask import MaskFiller as MaskFiller
    from bert_tf.tasks.multi_label import MultiLabelClassifier as MultiLabelClassifier
    from bert_tf.tasks.qa import QuestionAnswerer as QuestionAnswerer
    from bert_tf.tasks.regress import TextRegressor as TextRegressor
    from bert_tf.tasks.tag import TokenTagger as TokenTagger
    from bert_tf.tokenization.layer import TokenizerLayer as TokenizerLayer
    from bert_tf.tokenization.tokenizer import Tokenizer as Tokenizer
    from bert_tf.training.recipe import Recipe as Recipe

# TensorFlow leaves oneDNN off on x86 CPUs without VNNI, though BERT is faster with it there too.
# It reads this variable once, as it loads.
if "tensorflow" not in sys.modules and is_x86():
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # The thread that calls a kernel takes a share of its work, where it would only wait. Short texts gain a tenth.
    os.environ.setdefault("TF_ONEDNN_THREADPOOL_USE_CALLER_THREAD", "1")


def lazy_names(package: str, homes: Mapping[str, str]) -> Callable[[str], object]:
    """A package's `__getattr__`, which imports a name's module on first use. TensorFlow takes seconds to load."""

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return find


_HOMES = {
    "BertConfig": "modeling.config",
    "BertEncoder": "checkpoints.encoder",
    "Ensemble": "tasks.ensemble",
    "FeatureExtractor": "tasks.features",
    "InputError": "errors",
    "LiteModel": "runtime.lite",
    "MaskFiller": "tasks.fill_mask",
    "MultiLabelClassifier": "tasks.multi_label",
    "MultipleChoice": "tasks.choice",
    "Pretrainer": "pretraining.pretrainer",
    "PretrainingRecipe": "pretraining.recipe",
    "QuestionAnswerer": "tasks.qa",
    "Recipe": "training.recipe",
    "TextClassifier": "tasks.classify",
    "TextEmbedder": "tasks.embed",
    "TextRegressor": "tasks.regress",
    "TokenTagger": "tasks.tag",
    "Tokenizer": "tokenization.tokenizer",
    "TokenizerLayer": "tokenization.layer",
    "distill": "distillation",
    "export_model": "export.own_models",
    "learn_vocabulary": "pretraining.preparation",
    "load": "runtime.loading",
    "prepare": "pretraining.preparation",
}
__all__ = list(_HOMES)
__getattr__ = lazy_names(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
