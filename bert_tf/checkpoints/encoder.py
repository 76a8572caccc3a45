"""Moves weights between a model and its folder: `BertEncoder`, the names of its weights, restoring and saving."""

import filecmp
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import safetensors.numpy
import tensorflow as tf

from bert_tf import storage
from bert_tf.checkpoints.architectures import ENCODER_STACK, POOLER, architecture
from bert_tf.checkpoints.families import BLOCK_LAYERS, FAMILIES, family_of
from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.checkpoints.provenance import Provenance
from bert_tf.checkpoints.tensors import ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS, base_fingerprint, open_tensors
from bert_tf.errors import InputError, listing, log
from bert_tf.hub import locate
from bert_tf.modeling.config import MASKED_TOKEN_HEAD, BertConfig
from bert_tf.modeling.encoder import Encoder
from bert_tf.modeling.heads import Weights, layer_weights
from bert_tf.modeling.layers import LORA_SCALE
from bert_tf.schema import formats
from bert_tf.settings import Settings, write_json
from bert_tf.tokenization.layer import TokenizerLayer  # noqa: F401  Registers it, for `keras.models.load_model`.
from bert_tf.tokenization.tokenizer import Tokenizer
from bert_tf.tokenization.vocabulary import write_vocabulary

_WEIGHTS_FILE = "model.safetensors"


@keras.saving.register_keras_serializable(package="bert_tf")
class BertEncoder(Encoder):
    """BERT as a Keras layer over padded `[batch, length]` inputs. `BertEncoder(config)` has random weights.

    Args:
        config: Its sizes and rates.
        pooler: Whether it also returns `pooled_output`.
        randomize: False leaves the weights at zero, which saves seconds if they are about to be replaced.
        trainable: False freezes it, and turns its dropout off.
        name: As for any Keras layer.
        dtype: As for any Keras layer.

    >>> name = "google/bert_uncased_L-2_H-128_A-2"
    >>> encoder, tokenizer = bert_tf.BertEncoder.from_pretrained(name), bert_tf.Tokenizer.from_pretrained(name)
    >>> encoder(tokenizer(["Hello, world"]))["sequence_output"].shape
    TensorShape([1, 5, 128])
    """

    origin: str | None = None  # The Hub name or the folder that the weights came from.
    provenance = Provenance()

    def __init__(
        self,
        config: BertConfig,
        pooler: bool = True,
        randomize: bool = True,
        *,
        trainable: bool = True,
        name: str | None = None,
        dtype: str | keras.DTypePolicy | None = None,
    ) -> None:
        super().__init__(config, family_of(config).parts, pooler, randomize, None, trainable, name=name, dtype=dtype)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | Path,
        *,
        pooler: bool | None = None,
        trainable: bool = True,
        name: str | None = None,
        dtype: str | keras.DTypePolicy | None = None,
    ) -> Self:
        """Load from the Hub, a model folder or Google's TF1 files. The other arguments are those of the class.

        By default there is a pooler if the checkpoint has one. With `pooler=True`, one that has none gets a new one.
        """
        checkpoint = Checkpoint(name_or_folder, with_tokenizer=False)
        return cls.from_checkpoint(checkpoint, pooler, trainable=trainable, name=name, dtype=dtype)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, pooler: bool | None = None, **layer_arguments: Any) -> Self:
        stored_pooler = checkpoint.has_layer(POOLER)
        encoder = cls(checkpoint.config, stored_pooler if pooler is None else pooler, False, **layer_arguments)
        weights = encoder_weights(encoder)
        if pooler and not stored_pooler:
            if checkpoint.family.pretrains_pooler:
                log.warning("%s has no pooler, so a new one starts from random weights.", checkpoint.name)
            weights = {name: weight for name, weight in weights.items() if name not in pooler_weights(encoder)}
        # Tensors named `*_ids` are index buffers that old transformers releases saved.
        stored = [
            name
            for name in checkpoint.tensors
            if name.startswith(ENCODER_STACK) and not name.startswith(checkpoint.family.unused)
        ]
        if unused := [name for name in stored if name not in weights and not name.endswith("_ids")]:
            raise InputError(
                f"{checkpoint.name} has tensors that its config has no place for: {listing(sorted(unused), 4)}"
            )
        restore(checkpoint, weights)
        encoder.provenance = Provenance.of(checkpoint)
        encoder.origin = (
            str(checkpoint.folder.resolve()) if Path(checkpoint.name).expanduser().is_dir() else checkpoint.name
        )
        return encoder

    def get_config(self) -> Settings:
        own = {
            "config": self.config.stated(),
            "pooler": self.pooler is not None,
            "provenance": self.provenance.as_json(),
        }
        return {**super().get_config(), **own, "lora_rank": self.lora_rank}

    @classmethod
    def from_config(cls, config: Settings) -> Self:
        config = {**config, "config": BertConfig(**config["config"])}
        rank, provenance = config.pop("lora_rank", 0), Provenance.from_json(config.pop("provenance", {}))
        encoder = cls(**config)
        encoder.provenance = provenance
        encoder.add_adapters(rank)
        return encoder


def restore(checkpoint: Checkpoint, weights: Weights) -> None:
    """Fill every one of the weights, or say which tensor does not fit."""
    source = checkpoint.name
    if missing := [name for name in weights if name not in checkpoint.tensors]:
        raise InputError(f"{source} lacks {listing(missing)}")
    if f"{MASKED_TOKEN_HEAD}.bias" in weights:
        checkpoint.check_tied()
    for name, weight in weights.items():
        tensor = checkpoint.tensors[name]()
        transposed = weight.name == "kernel"
        expected = tuple(weight.shape)[:: -1 if transposed else 1]
        if tensor.shape != expected:
            raise InputError(f"{source}: {name} has shape {tensor.shape}, but its config needs {expected}")
        if tensor.dtype.kind in "biu":
            raise InputError(f"{source}: {name} is of type {tensor.dtype}; quantized weights are not supported")
        tensor = tensor.astype(np.float32, copy=False)
        if not np.isfinite(tensor).all():
            raise InputError(f"{source}: {name} holds NaN or infinity, so the file is damaged or the training diverged")
        weight.assign(tf.transpose(tensor) if transposed else tensor)


def as_stored(weight: keras.Variable) -> np.ndarray:
    """Files hold kernels as `[outputs, inputs]`."""
    return (tf.transpose(weight) if weight.name == "kernel" else weight).numpy()


def block_layers(encoder: Encoder) -> dict[str, keras.Layer]:
    return {
        f"encoder.layer.{index}.{BLOCK_LAYERS.get(layer.name, layer.name)}": layer
        for index, block in enumerate(encoder.blocks)
        for layer in block.in_order()
    }


def stack_layers(encoder: Encoder) -> dict[str, keras.Layer | None]:
    """All between the embeddings and the pooler."""
    others = (*encoder.input_layers(), *filter(None, [encoder.final_norm]))
    return {f"encoder.{layer.name}": layer for layer in others} | block_layers(encoder)


def weights_of(layers: Mapping[str, keras.Layer | None]) -> Weights:
    return {key: weight for name, layer in layers.items() for key, weight in layer_weights(name, layer).items()}


def pooler_weights(encoder: Encoder) -> Weights:
    return weights_of({POOLER: encoder.pooler, "pooler.norm": encoder.pooler_norm})


def encoder_weights(encoder: Encoder) -> Weights:
    embeddings = {
        "embeddings.word_embeddings": encoder.embeddings.token,
        "embeddings.position_embeddings": encoder.embeddings.position,
        "embeddings.token_type_embeddings": encoder.embeddings.segment,
        "embeddings.LayerNorm": encoder.embeddings.norm,
    }
    return weights_of(embeddings) | pooler_weights(encoder) | weights_of(stack_layers(encoder))


def as_arrays(weights: Weights) -> dict[str, np.ndarray]:
    return {name: as_stored(weight) for name, weight in weights.items()}


def stored_tensors(tensors: dict[str, np.ndarray], config: BertConfig, head: str) -> dict[str, np.ndarray]:
    """Under the names, and in the shapes, that transformers' class with that head has."""
    family = family_of(config).for_head(head)
    return {family.stored_name(name): tensor for name, tensor in family.write_tensors(tensors, config).items()}


def write_folder(
    folder: str | Path,
    tensors: dict[str, np.ndarray],
    tokenizer: Tokenizer,
    descriptions: Settings,
    settings: Settings,
    provenance: Provenance,
) -> None:
    """Write a new model folder, or replace the model's files in an existing one and keep the rest.

    `descriptions` are further files by name: `config.json`, other JSON, or the tensors of a `.safetensors` file.
    """
    config = {"pad_token_id": tokenizer.template.pad, **descriptions["config.json"]}
    tokenizer_class = FAMILIES[config["model_type"]].tokenizer_class
    is_adapter = ADAPTER_CONFIG in descriptions
    fills_masks = architecture(config).endswith(("ForMaskedLM", "ForPreTraining"))
    with storage.replaced(folder, "config.json", formats.model_files_in(folder)) as staged:
        for name, values in {**descriptions, "config.json": config}.items():
            (_write_tensors if name.endswith(".safetensors") else write_json)(staged / name, values)
        write_vocabulary(
            staged, tokenizer.vocabulary, tokenizer.config, tokenizer_class, settings["max_length"], fills_masks
        )
        (formats.ADAPTER if is_adapter else formats.MODEL_FOLDER).write(staged, settings)
        _check_place(folder, staged, is_adapter)
        provenance.write_with_card(staged, folder, settings)
        _write_tensors(staged / (ADAPTER_WEIGHTS if is_adapter else _WEIGHTS_FILE), tensors)


def _write_tensors(file: Path, tensors: dict[str, np.ndarray]) -> None:
    file.parent.mkdir(exist_ok=True)
    file.touch()
    mode = file.stat().st_mode
    safetensors.numpy.save_file(tensors, file, metadata={"format": "pt"})
    file.chmod(mode)  # safetensors makes its file private, whatever the umask.


def _check_place(folder: str | Path, staged: Path, is_adapter: bool) -> None:
    """Only a model of ours, of the same kind, is replaced. In any other folder, no file is lost."""
    kind = formats.kind_of(folder)
    if kind in (formats.Kind.ADAPTER if is_adapter else formats.Kind.MODEL, formats.Kind.UNFINISHED):
        return
    if kind:
        raise InputError(f"{folder} holds {kind}; give another folder")
    taken = formats.model_files_in(folder)
    with storage.fetched(folder, ["vocab.txt"]) as local:  # The model's own tokenizer may have been saved there first.
        if "vocab.txt" in taken and filecmp.cmp(local / "vocab.txt", staged / "vocab.txt", shallow=False):
            taken = [name for name in taken if name not in ("vocab.txt", "tokenizer_config.json")]
    if taken:
        raise InputError(f"{folder} holds {listing(taken)}, which saving would replace; give another folder")


def describe_adapter(
    encoder: Encoder, base: str | None, head: dict[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], Settings, str]:
    """Return the tensors to store, PEFT's description of them, and the fingerprint of the base that they need."""
    if not encoder.lora_rank:
        raise InputError("the model has no adapter; train it with lora_rank, or use save_pretrained")
    family = family_of(encoder.config)
    held = {name: functools.partial(as_stored, weight) for name, weight in encoder_weights(encoder).items()}
    if base is None or (fingerprint := base_fingerprint(held, family)) != base_fingerprint(
        open_tensors(locate(base)), family
    ):
        raise InputError("the weights under the adapter are not those of a stored model; use save_pretrained")

    tensors, targets = dict(head), set()
    for name, layer in block_layers(encoder).items():
        if getattr(layer, "adapter", None):
            name = family.stored_name(f"{name}.weight").removesuffix(".weight")
            tensors[f"{name}.lora_A.weight"] = np.ascontiguousarray(layer.adapter.down.numpy().T)
            tensors[f"{name}.lora_B.weight"] = np.ascontiguousarray(layer.adapter.up.numpy().T)
            targets.add(re.split(r"\.\d+\.", name)[-1])
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "r": encoder.lora_rank,
        "lora_alpha": encoder.lora_rank * LORA_SCALE,
        "target_modules": sorted(targets),
        "modules_to_save": sorted({name.removesuffix(".weight") for name in head if name.endswith(".weight")}) or None,
    }
    return {ADAPTER_PREFIX + name: tensor for name, tensor in tensors.items()}, config, fingerprint
