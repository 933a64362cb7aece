"""A checkpoint folder, with its tensors checked against its config."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from tvm_qwen.compiler.frontend.checkpoint.adapter import ADAPTER_FILES, Adapter
from tvm_qwen.compiler.frontend.checkpoint.config import read_config
from tvm_qwen.compiler.frontend.checkpoint.generation_defaults import (
    GenerationDefaults,
    read_generation_defaults,
)
from tvm_qwen.compiler.frontend.checkpoint.shards import (
    EMBEDDING,
    FLOAT_TYPES,
    HEAD,
    StoredTensor,
    Tensor,
    stored_tensors,
)
from tvm_qwen.compiler.frontend.checkpoint.text_files import TEXT_FILES, read_text_files
from tvm_qwen.compiler.ir.weight import Weight
from tvm_qwen.reference.config import ModelConfig
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import SILENT, Progress

# All that is read of a checkpoint besides its config and its weights.
OPTIONAL_FILES = ("generation_config.json", *TEXT_FILES, *ADAPTER_FILES)
MAX_WEIGHT_ELEMENTS = 1 << 34


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    generation_defaults: GenerationDefaults
    weights: Mapping[str, Weight] = field(repr=False)
    """By the keys of `config.weight_shapes()`."""

    @classmethod
    def open(cls, folder: Path, progress: Progress = SILENT) -> Self:
        """Checks the config and every tensor's name, shape and type. Reads no weights."""
        config = read_config(folder / "config.json")
        defaults = read_generation_defaults(folder, config.vocab_size, progress)
        adapter = Adapter.find(folder)
        tensors = stored_tensors(folder)
        weights = _match_weights(folder, config, tensors)
        if adapter:
            adapted = adapter.apply(tensors, config.tied)
            config = replace(config, tied=config.tied and not adapter.unties)
            weights = _match_weights(folder, config, adapted)
            progress.note(f"Merging the LoRA adapter of {adapter.fields.path} into the weights.")
        return cls(folder, config, defaults, weights)

    def weight(self, key: str) -> Weight:
        """A lazy float32 weight, whose `load` refuses values that are not finite.

        However they were saved, experts are `...mlp.experts.{gate,up,down}_proj.weight`, of shape
        [experts, out, in]. A tied model has no `lm_head.weight`.
        """
        return self.weights[key]

    def load(self, key: str) -> Array:
        return self.weights[key].load()

    def text_files(self, progress: Progress = SILENT) -> dict[str, bytes]:
        """The tokenizer's and chat template's files for a package, checked, as plain UTF-8."""
        return read_text_files(self.folder, self.config.model_type, progress)


class _TensorMatcher:
    """Hands out stored tensors, and remembers every way in which they differ from the config."""

    def __init__(self, stored: Mapping[str, Tensor]) -> None:
        self.stored = stored
        # Older checkpoints hold RoPE's frequencies, which transformers ignores too.
        self.claimed = {key for key in stored if key.endswith("rotary_emb.inv_freq")}
        self.missing: list[str] = []
        self.misshapen: list[str] = []
        self.mistyped: list[str] = []

    def claim(self, key: str, shape: tuple[int, ...]) -> Callable[[], Array]:
        """What loads the tensor, once `check` has passed."""
        tensor = self.stored.get(key)
        if key in self.claimed:  # fused gate and up projections share a tensor
            pass
        elif tensor is None:
            self.missing.append(repr(key))
        elif tensor.shape != shape:
            self.misshapen.append(f"{key!r} is {list(tensor.shape)}, not {list(shape)}")
        elif tensor.dtype not in FLOAT_TYPES:
            self.mistyped.append(f"{key!r} is {tensor.dtype}")
        self.claimed.add(key)
        return lambda: _load_finite(self.stored[key])

    def check(self, folder: Path) -> None:
        faults = {
            "missing": self.missing,
            "unexpected": [
                repr(t.key) for key, t in self.stored.items() if key not in self.claimed
            ],
            "misshapen": self.misshapen,
            f"not one of {', '.join(FLOAT_TYPES)}": self.mistyped,
        }
        lines = [f"\n  {kind}: {_first_few(found)}" for kind, found in faults.items() if found]
        if self.missing == [repr(HEAD)] and self.stored[EMBEDDING].key != EMBEDDING:
            lines.append("\nA base model is saved with no head, and this one's is not tied.")
        if lines:
            raise InputError(f"The tensors in {folder} do not fit its config.json:{''.join(lines)}")


def _first_few(items: list[str]) -> str:
    return "; ".join(items if len(items) <= 5 else [*items[:4], f"and {len(items) - 4} more"])


def _match_weights(
    folder: Path, config: ModelConfig, tensors: Mapping[str, Tensor]
) -> dict[str, Weight]:
    matcher = _TensorMatcher(tensors)
    weights = {}
    for key, shape in config.weight_shapes().items():
        if math.prod(shape) > MAX_WEIGHT_ELEMENTS:
            raise InputError(
                f"{folder / 'config.json'} makes {key!r} {list(shape)}, "
                f"over the limit of {MAX_WEIGHT_ELEMENTS} elements."
            )
        if ".experts." in key:
            load = _claim_experts(matcher, key, shape)
        elif key == EMBEDDING and config.tied:
            load = _claim_tied(matcher, shape)
        else:
            load = matcher.claim(key, shape)
        maxima = (
            stored.column_maxima if isinstance(stored := tensors.get(key), StoredTensor) else None
        )
        weights[key] = Weight(key, shape, "float32", load, column_maxima=maxima)
    matcher.check(folder)
    return weights


def _claim_experts(
    matcher: _TensorMatcher, key: str, shape: tuple[int, ...]
) -> Callable[[], Array]:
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


def _claim_tied(matcher: _TensorMatcher, shape: tuple[int, ...]) -> Callable[[], Array]:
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


def _load_finite(tensor: Tensor) -> Array:
    values = tensor.read().astype(np.float32, copy=False)
    if not (np.isfinite(values.min()) and np.isfinite(values.max())):
        first = np.unravel_index(np.isfinite(values).argmin(), values.shape)
        raise InputError(
            f"{tensor.path}: tensor {tensor.key!r} holds {values[first]} at "
            f"{list(map(int, first))}. Weights must be finite."
        )
    return values
