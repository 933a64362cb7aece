"""The inputs and outputs of a package, as its user sees them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvm_qwen.package.program import Program
from tvm_qwen.system.text import shape_text

TOKEN_IDS, LOGITS, EMBEDDING = "input_ids", "logits", "embedding"
# What an embedding model has pooled of the earlier chunks, and with this one.
TOTALS, NEXT_TOTALS = "totals", "next_totals"
# Only a model with recurrent state has it.
SLOT_TABLE = "slot_table"
# Only a model whose RoPE switches tables has it.
LENGTHS = "lengths"


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    # "n" is the number of tokens, which a checkpoint's package takes at run time.
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.name!r} ({self.dtype} {shape_text(self.shape)})"

    def extents(self, tokens: int) -> tuple[int, ...]:
        return tuple(tokens if isinstance(extent, str) else extent for extent in self.shape)

    def accepts(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            isinstance(own, str) or own == given
            for own, given in zip(self.shape, shape, strict=True)
        )


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


def is_language_model(extras: Mapping[str, Any]) -> bool:
    """Whether a package with these extras was compiled from a checkpoint."""
    return "language_model" in extras


def is_embedding_model(extras: Mapping[str, Any]) -> bool:
    """Whether it is a checkpoint's package that ends in a pooled vector, and not in logits."""
    return EMBEDDING in extras


def signature(program: Program, extras: Mapping[str, Any]) -> Signature:
    tokens = (Port(TOKEN_IDS, "int64", (1, "n")),)
    if is_embedding_model(extras):
        return Signature(tokens, (Port(EMBEDDING, "float32", (1, extras[EMBEDDING]["width"])),))
    if is_language_model(extras):
        vocabulary = extras["language_model"]["vocab_size"]
        return Signature(tokens, (Port(LOGITS, "float32", (1, "n", vocabulary)),))
    entry = program.entries[0]
    return Signature(
        tuple(Port(tensor.name, tensor.dtype, tensor.shape) for tensor in entry.inputs),
        tuple(Port(tensor.name, tensor.dtype, tensor.shape) for tensor in entry.outputs),
    )
