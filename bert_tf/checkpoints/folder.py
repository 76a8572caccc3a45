"""Opens a model folder, and says what it holds. Nothing here imports TensorFlow."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import huggingface_hub
import numpy as np
import yaml

from bert_tf.checkpoints.architectures import Tensors, architecture
from bert_tf.checkpoints.families import described_family
from bert_tf.checkpoints.sentence_transformers import (
    HEAD_WEIGHTS,
    has_dense_head,
    pools_mean,
    read_activation,
    read_embedder,
)
from bert_tf.checkpoints.tensors import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    check_adapter_config,
    check_adapter_tensors,
    is_adapter,
    open_adapted,
    open_safetensors,
    open_tensors,
)
from bert_tf.errors import InputError, listing, log
from bert_tf.hub import CARD, locate, locate_weights
from bert_tf.modeling.config import MASKED_TOKEN_HEAD
from bert_tf.readers.cells import label_name
from bert_tf.schema import TASKS, formats, task_row
from bert_tf.schema.formats import STAMP
from bert_tf.schema.labels import placeholder_labels
from bert_tf.settings import Settings, read_json
from bert_tf.tokenization.tokenizer_files import TokenizerFiles
from bert_tf.tokenization.vocabulary import MODULES_FILE, stated_length, vocabulary_of, with_new_tokens

_TOKEN_TABLE, _SEGMENT_TABLE = "embeddings.word_embeddings.weight", "embeddings.token_type_embeddings.weight"
_DECODERS = ("cls.predictions.decoder", "lm_head.decoder", "predictions.decoder")
_OUTPUT_TABLES = [f"{layer}.weight" for layer in (*_DECODERS, "vocab_projector", "generator_lm_head", "decoder")]

_SQUAD_2 = re.compile(r"squad[ _-]?v?\.?2(?!\d)", re.IGNORECASE)


class Checkpoint:
    """A pretrained model: from the Hub, a model folder or Google's TF1 files.

    Opening it reads and checks the small files. The weights are downloaded when `tensors` is first used.
    """

    def __init__(
        self, name_or_folder: str | Path, with_tokenizer: bool = True, added_tokens: Sequence[str] = ()
    ) -> None:
        """`added_tokens` join its vocabulary, and get rows in its tensors."""
        self.name = str(name_or_folder)
        self.folder = locate(name_or_folder, weights=False)
        self._is_adapter = (self.folder / ADAPTER_CONFIG).is_file()
        stored = (formats.ADAPTER if self._is_adapter else formats.MODEL_FOLDER).read(self.folder)
        if self._is_adapter:
            if "base_fingerprint" not in stored:
                raise InputError(
                    f"{self.name} has an adapter that bert-tf did not write ({ADAPTER_CONFIG});"
                    " merge it into its base with PEFT first"
                )
            check_adapter_config(self.folder / ADAPTER_CONFIG)
        files = [file for name in ("config.json", "bert_config.json") if (file := self.folder / name).is_file()]
        if not files:
            inner = min(self.folder.glob("*/config.json"), default=None)
            raise InputError(
                f"{self.name} is not a model folder, as it has neither config.json nor bert_config.json. "
                + (
                    f"Did you mean {inner.parent}?"
                    if inner
                    else "If it is an export, give the folder that it was made from"
                )
            )
        self.description = read_json(files[0])
        self.family = described_family(self.description, files[0])
        self.config = self.family.parse_config(self.description, files[0])
        self.settings = _current_settings(stored, self.folder, self.description)
        self._new_tokens: dict[int, list[int]] = {}  # For each, the pieces that it had.
        self.marks_segments = self._reads_segments = True
        if with_tokenizer:
            tokenizer = TokenizerFiles(self.folder)
            self.vocabulary = vocabulary_of(tokenizer, self.config.vocab_size)
            # BERT's own tokenizer always gives segments, where a pipeline gives only those that the model has seen.
            self.marks_segments = tokenizer.gives_segments or not self.vocabulary[1].pipeline
            self._reads_segments = tokenizer.gives_segments or not self.marks_segments
        if len(added_tokens):
            self.vocabulary, self._new_tokens = with_new_tokens(self.vocabulary, added_tokens)
            self.config = dataclasses.replace(
                self.config, vocab_size=max(self.config.vocab_size, len(self.vocabulary[0]))
            )

    @functools.cached_property
    def tensors(self) -> Tensors:
        folder = locate_weights(self.name, self.folder)
        if self._is_adapter:
            if not is_adapter(folder):
                raise InputError(f"{self.name} has {ADAPTER_CONFIG}, so its only weights must be an adapter's")
            check_adapter_tensors(folder / ADAPTER_CONFIG, open_safetensors(folder / ADAPTER_WEIGHTS))
        tensors = open_adapted(folder, self.family) if self._is_adapter else open_tensors(folder)
        # Files may hold this bias twice. In the published ALBERT the two differ, and transformers adds the decoder's.
        tensors |= {f"{MASKED_TOKEN_HEAD}.bias": read for each in _DECODERS if (read := tensors.get(f"{each}.bias"))}
        if self.head_pooling == "mean":
            tensors |= open_safetensors(folder / HEAD_WEIGHTS, lambda name: name.replace("linear.", "classifier."))
        if not self._reads_segments and (segments := tensors.get(_SEGMENT_TABLE)):
            # The model has only ever been given segment 0, so that is what a second text gets here too.
            tensors[_SEGMENT_TABLE] = lambda: segments()[[0] * len(segments())]
        by_token = (
            tensors.keys() & {_TOKEN_TABLE, *_OUTPUT_TABLES, f"{MASKED_TOKEN_HEAD}.bias"} if self._new_tokens else ()
        )
        return tensors | {name: functools.partial(self._with_new_rows, tensors[name]) for name in by_token}

    def _with_new_rows(self, read: Callable[[], np.ndarray]) -> np.ndarray:
        """A new token starts as the mean of the pieces that it had."""
        old = read().astype(np.float32)
        rows = np.concatenate([old, np.zeros((self.config.vocab_size - len(old), *old.shape[1:]), np.float32)])
        for token, pieces in self._new_tokens.items():
            rows[token] = old[pieces].mean(0)
        return rows

    @property
    def max_length(self) -> int:
        """How many tokens the model reads, unless its task or the caller says otherwise."""
        return min(stated_length(self.folder) or self.config.usable_positions, self.config.usable_positions)

    def has_layer(self, name: str) -> bool:
        return any(tensor.startswith(f"{name}.") for tensor in self.tensors)

    @functools.cached_property
    def task(self) -> str:
        """That of its head. A checkpoint with no head at all is an embedder."""
        if task := self.settings.get("task") or _described_task(self.folder, self.description):
            return task
        if self.has_layer("classifier"):
            return _sequence_task(self.folder, self.description, len(self.labels))
        return "qa" if self.has_layer("qa_outputs") else "fill_mask" if self.has_layer("cls") else "embed"

    @property
    def is_made_for_task(self) -> bool:
        """Whether bert-tf or sentence-transformers saved it for its `task`, unlike a bare encoder."""
        return "task" in self.settings or (self.folder / MODULES_FILE).is_file()

    @property
    def labels(self) -> list[str]:
        """The names of the outputs of its `classifier` layer."""
        named = self.head_pooling == "mean" and self.settings.get("labels")
        if labels := named or _described_labels(self.folder, self.description):
            return labels
        bias = self.tensors.get("classifier.bias")
        return placeholder_labels(len(bias()) if bias else 2)

    @functools.cached_property
    def head_pooling(self) -> str:
        return "mean" if _has_mean_head(self.folder, self.description) else "cls"

    @property
    def pools_mean(self) -> bool:
        return pools_mean(self.folder)

    @property
    def embedder(self) -> Settings:
        return read_embedder(self.folder)

    @property
    def activation(self) -> str | None:
        return read_activation(self.folder, self.description)

    @property
    def predicts_masked_tokens(self) -> bool:
        self.check_tied()
        return self.has_layer(f"{MASKED_TOKEN_HEAD}.transform") and not self.config.is_decoder

    @property
    def names_squad_2(self) -> bool:
        """Whether the model's card says that it learnt from SQuAD 2.0, where some questions have no answer."""
        if self.settings or not (card := self.folder / CARD).is_file():  # Our own card names the base model.
            return False
        try:
            listed = str((huggingface_hub.metadata_load(card) or {}).get("datasets"))
        except (ValueError, yaml.YAMLError):
            listed = ""
        # The card of a SQuAD 1.1 model may well mention 2.0, so its list of training data decides if that has either.
        return bool(_SQUAD_2.search(listed if "squad" in listed.lower() else card.read_text("utf-8", "replace")))

    def check_tied(self) -> None:
        """Our masked-token head scores tokens with the token table, where transformers can have a table of its own."""
        if self.description.get("tie_word_embeddings") is False:
            raise InputError(f"{self.name}: tie_word_embeddings=False is not supported")
        for name in self.tensors.keys() & _OUTPUT_TABLES:
            if not np.array_equal(self.tensors[name](), self.tensors[_TOKEN_TABLE]()):
                raise InputError(f"{self.name}: {name} differs from the token table, which is not supported")


def _current_settings(stored: Settings, folder: Path, description: Settings) -> Settings:
    """What `bert_tf.json` has `stored`, less whatever the files that other tools edit now state otherwise."""
    stated: Settings = {"max_length": stated_length(folder) or stored.get("max_length")}
    if "task" in stored:
        task, labels = _described_task(folder, description), _described_labels(folder, description)
        if task and task == task_row(stored["task"]).schema.described_as and not (folder / MODULES_FILE).is_file():
            task = stored["task"]
        if task not in (None, stored["task"]) or len(labels) not in (0, len(stored.get("labels", labels))):
            log.warning("%s is ignored: the folder now holds another head than it describes.", folder / STAMP)
            return {}
        stated |= {"labels": labels} if labels else {}
    if stored.get("task") == "embed" and (embedder := read_embedder(folder)):
        stated |= embedder | {"layers": "last"}
    elif "pooling" in stored and stored.get("task") != "embed":
        stated["pooling"] = "mean" if _has_mean_head(folder, description) else "cls"
    if stored.get("task") == "regress":
        stated["activation"] = read_activation(folder, description) or "identity"
    if stored.get("objective") == "left_to_right" and not description.get("is_decoder"):
        stated["objective"] = "masked"
    if stale := [name for name in stated if name in stored and stored[name] != stated[name]]:
        log.warning("The model's other files overrule %s of %s.", listing(stale), folder / STAMP)
    return {name: value for name, value in stored.items() if name not in stale}


def _has_mean_head(folder: Path, description: Settings) -> bool:
    """Unless transformers has since saved a head of its own there."""
    return architecture(description).endswith("Model") and has_dense_head(folder)


def _described_task(folder: Path, description: Settings) -> str | None:
    """Nothing where only the tensors or `bert_tf.json` can tell."""
    if _has_mean_head(folder, description):
        return None
    name = described_family(description, folder).head_of(description)
    if name.endswith("ForSequenceClassification"):
        count = len(_described_labels(folder, description)) or description.get("num_labels", 2)
        return _sequence_task(folder, description, count)
    name = name.replace("ForPreTraining", "ForMaskedLM")
    heads = ((task, row.schema.transformers_head) for task, row in TASKS.items())
    task = next((task for task, head in heads if head.startswith("For") and name.endswith(head)), None)
    if (folder / MODULES_FILE).is_file() and task in (None, "fill_mask"):
        return "embed"
    return task or ("embed" if name else None)


def _sequence_task(folder: Path, description: Settings, outputs: int) -> str:
    problem, activation = description.get("problem_type"), read_activation(folder, description)
    if problem == "multi_label_classification" or (activation == "sigmoid" and outputs > 1):
        task, applied = "multi_label", ["sigmoid"]
    elif problem == "regression" or outputs == 1:
        task, applied = "regress", ["sigmoid", "tanh"]
    else:
        task, applied = "classify", ["softmax"]
    if activation not in (None, "identity", *applied):
        raise InputError(f'{folder}: activation_fn "{activation}" is not supported in a head with {outputs} outputs')
    return task


def _described_labels(folder: Path, description: Settings) -> list[str]:
    names_by_id = description.get("id2label") or {}
    ids = [str(index) for index in range(len(names_by_id))]
    if not isinstance(names_by_id, dict) or names_by_id.keys() != set(ids):
        raise InputError(f"{folder / 'config.json'}: id2label must name each id from 0 to {len(ids) - 1}")
    return [label_name(names_by_id[index]) for index in ids]
