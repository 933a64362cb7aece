"""A checkpoint folder, with its tensors checked against its config."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from tvm_qwen.compiler.frontend.checkpoint.adapter import ADAPTER_FILES, Adapter
from tvm_qwen.compiler.frontend.checkpoint.generation_defaults import (
    GenerationDefaults,
    checkpoint_defaults,
)
from tvm_qwen.compiler.frontend.checkpoint.quantized import decoded, read_method
from tvm_qwen.compiler.frontend.checkpoint.sentence_modules import SentenceModules
from tvm_qwen.compiler.frontend.checkpoint.tensors import (
    FLOAT_TYPES,
    SafeTensor,
    StoredTensor,
    TensorMatcher,
    stored_tensors,
)
from tvm_qwen.compiler.frontend.checkpoint.text_files import TEXT_FILES, read_text_files
from tvm_qwen.compiler.graph.weight import Quantized, Weight
from tvm_qwen.models.decoder import EMBEDDING, HEAD, ModelConfig
from tvm_qwen.models.embedding import EmbeddingConfig
from tvm_qwen.models.families import Families, read_family
from tvm_qwen.models.family import Family
from tvm_qwen.models.layers import Linear
from tvm_qwen.numerics.modes import WeightUse
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import SILENT, Progress

# All that is read of a checkpoint besides its config and its weights.
OPTIONAL_FILES = ("generation_config.json", *TEXT_FILES, *ADAPTER_FILES)
MAX_WEIGHT_ELEMENTS = 1 << 34


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    family: Family
    config: ModelConfig
    generation_defaults: GenerationDefaults
    weights: Mapping[str, Weight] = field(repr=False)
    """By the keys of `config.weight_shapes()`, and those of the modules of `embedding`."""
    text_files: Callable[..., dict[str, bytes]] = field(repr=False)
    """Reads the tokenizer's and chat template's files for a package, checked, as plain UTF-8."""
    embedding: EmbeddingConfig | None = None
    """What takes the place of the head in an embedding model, whose `config` calls it tied."""
    quantized_types: Mapping[str, str] = field(default_factory=dict, repr=False)
    """For the weights that are not stored as floats: the file's name for their type."""
    is_outline: bool = False
    """Whether its weights are only shapes, which is enough to plan it."""

    @classmethod
    def open(cls, folder: Path, progress: Progress = SILENT, families: Families = ()) -> Self:
        """Checks the config and every tensor's name, shape and type. Reads no matrices."""
        family = read_family(folder / "config.json", families)
        config = family.config()
        if family.remark:
            progress.note(family.remark)
        modules = SentenceModules.find(folder, config.hidden_size, progress)
        defaults = checkpoint_defaults(folder, config.vocab_size, SILENT if modules else progress)
        adapter = Adapter.find(folder, family.weight_key)
        tensors = decoded(folder / "config.json", stored_tensors(folder, family.weight_key), config)
        others = {each.dtype for each in tensors.values() if not isinstance(each, SafeTensor)}
        types = (*FLOAT_TYPES, *sorted(others.difference(FLOAT_TYPES)))
        match = _match_headless if modules else _match_weights
        weights, kinds = match(folder, config, tensors, types)
        if adapter:
            adapted = adapter.apply(tensors, config.tied)
            config = replace(config, tied=config.tied and not adapter.unties)
            weights, kinds = match(folder, config, adapted, types)
            progress.note(f"Merging the LoRA adapter of {adapter.fields.path} into the weights.")
        if modules:
            config, weights = replace(config, tied=True), weights | modules.weights
        texts = partial(read_text_files, folder, family)
        embedding = modules.config if modules else None
        return cls(folder, family, config, defaults, weights, texts, embedding, kinds)

    @classmethod
    def outline(cls, folder: Path, families: Families = ()) -> Self:
        """From config.json alone. Each weight is filled with its own number, lest two be merged."""
        family = read_family(folder / "config.json", families)
        config = family.config()
        shapes = _checked_shapes(folder, config)
        is_bfloat = "bfloat16" in map(family.fields.get, ("dtype", "torch_dtype"))
        method = read_method(folder / "config.json")
        matrices = {EMBEDDING, HEAD, *(layer.key for layer in config.find(Linear))}
        weights = {}
        for n, (key, shape) in enumerate(shapes.items()):
            value = 1 + n / len(shapes)
            load = partial(np.broadcast_to, np.float32(value), shape)
            given = method.outline(key, shape, value) if method and key in matrices else None
            is_short = is_bfloat and not (method and key in matrices and method.covers(key))
            weights[key] = Weight(key, shape, "float32", load, quantized=given, is_bfloat=is_short)
        defaults = checkpoint_defaults(folder, config.vocab_size, SILENT)
        return cls(folder, family, config, defaults, weights, lambda *_: {}, is_outline=True)

    def load(self, key: str) -> Array:
        """In float32, and finite. However they were saved, experts are stacked."""
        return self.weights[key].load()

    def use(self, key: str) -> WeightUse:
        given = self.weights[key].quantized
        return WeightUse(
            given.grid if given else None,
            is_vocabulary=key in (EMBEDDING, HEAD),
            is_multiplied=key != EMBEDDING or (self.config.tied and not self.embedding),
        )


def _checked_shapes(folder: Path, config: ModelConfig) -> Mapping[str, tuple[int, ...]]:
    shapes = config.weight_shapes()
    for key, shape in shapes.items():
        if math.prod(shape) > MAX_WEIGHT_ELEMENTS:
            raise InputError(
                f"{folder / 'config.json'} makes {key!r} {list(shape)}, "
                f"over the limit of {MAX_WEIGHT_ELEMENTS} elements."
            )
    return shapes


def _match_weights(
    folder: Path, config: ModelConfig, tensors: Mapping[str, StoredTensor], types: Collection[str]
) -> tuple[dict[str, Weight], dict[str, str]]:
    """The weights, and as `Checkpoint.quantized_types`."""
    matcher = TensorMatcher(tensors, types)
    weights, parts = {}, {}
    for key, shape in _checked_shapes(folder, config).items():
        first = len(matcher.taken)
        if ".experts." in key and key not in tensors:
            load = _claim_experts(matcher, key, shape)
        elif key == EMBEDDING and config.tied:
            load = _claim_tied(matcher, shape)
        else:
            load = matcher.claim(key, shape)
        maxima = (
            stored.column_maxima if isinstance(stored := tensors.get(key), SafeTensor) else None
        )
        # What an adapter has changed is no longer as short as its file's type.
        parts[key] = taken = [part for part in matcher.taken[first:] if part]
        is_bfloat = all(isinstance(part, SafeTensor) and part.dtype == "BF16" for part in taken)
        weights[key] = Weight(
            key, shape, "float32", load, column_maxima=maxima, is_bfloat=is_bfloat
        )
    matcher.check(f"The tensors in {folder} do not fit its config.json")
    kinds = {key: p.dtype for key in parts for p in parts[key] if p.dtype not in FLOAT_TYPES}
    for key in kinds:
        weights[key] = replace(weights[key], quantized=_integers(weights[key], parts[key]))
    return weights, kinds


def _integers(weight: Weight, parts: list[StoredTensor]) -> Quantized | None:
    """`parts` are the weight's one tensor, a tied one's two copies, or one for each expert."""
    if len(givens := [part.quantized for part in parts if part.quantized]) < len(parts):
        return None
    if len(parts[0].shape) < len(weight.shape):
        return Quantized.stacked(givens, weight.shape[-1])
    given = givens[0]
    # A lookup reads a row in order.
    if parts[0].shape != weight.shape or (weight.name == EMBEDDING and given.order is not None):
        return None

    def levels_if_equal() -> Array:
        weight.load()  # which compares the copies
        return given.levels()

    return replace(given, levels=levels_if_equal) if parts[1:] else given


def _match_headless(
    folder: Path, config: ModelConfig, tensors: Mapping[str, StoredTensor], types: Collection[str]
) -> tuple[dict[str, Weight], dict[str, str]]:
    """An embedding model needs no head, though it may have been saved with one."""
    if EMBEDDING in tensors or not config.tied:
        tensors = {key: tensor for key, tensor in tensors.items() if key != HEAD}
    return _match_weights(folder, replace(config, tied=True), tensors, types)


def _claim_experts(matcher: TensorMatcher, key: str, shape: tuple[int, ...]) -> Callable[[], Array]:
    module, projection, _ = key.rsplit(".", 2)
    experts, rows, columns = shape
    if not any(f"{module}.{fused}" in matcher.stored for fused in ("gate_up_proj", "down_proj")):
        keys = (f"{module}.{expert}.{projection}.weight" for expert in range(experts))
        return partial(_stack, [matcher.claim(each, (rows, columns)) for each in keys], shape)
    if projection == "down_proj":
        return matcher.claim(f"{module}.down_proj", shape)
    load = matcher.claim(f"{module}.gate_up_proj", (experts, 2 * rows, columns))
    half = slice(rows) if projection == "gate_proj" else slice(rows, None)
    return lambda: np.ascontiguousarray(load()[:, half])


def _stack(loads: list[Callable[[], Array]], shape: tuple[int, ...]) -> Array:
    stacked = np.empty(shape, np.float32)
    for index, load in enumerate(loads):
        stacked[index] = load()
    return stacked


def _claim_tied(matcher: TensorMatcher, shape: tuple[int, ...]) -> Callable[[], Array]:
    """A tied checkpoint may hold the one matrix under either name, or under both."""
    keys = [key for key in (EMBEDDING, HEAD) if key in matcher.stored] or [EMBEDDING]
    load, *copies = (matcher.claim(key, shape) for key in keys)

    def load_if_equal() -> Array:
        head = matcher.stored[HEAD]
        values = load()
        if not np.array_equal(values, head.read()):
            raise InputError(
                f"{head.path}: {HEAD!r} differs from {EMBEDDING!r}, but config.json ties them. "
                'Set "tie_word_embeddings" to false to use both.'
            )
        return values

    return load_if_equal if copies else load
