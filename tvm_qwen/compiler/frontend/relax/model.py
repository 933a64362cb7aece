"""A model as `load` hands it out."""

from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tvm_qwen.compiler.frontend.checkpoint.checkpoint import Checkpoint
from tvm_qwen.compiler.ir.constants import in_memory
from tvm_qwen.compiler.ir.function import Label, Origin
from tvm_qwen.compiler.ir.weight import Weight
from tvm_qwen.system.arrays import Array

# TVM calls a module's one entry `main`, and a package calls it `forward`.
MAIN, FORWARD = "main", "forward"
# The attributes of an entry. The first two are TVM's own.
NUM_INPUT, UPPER_BOUNDS, OUTPUT_NAMES = "num_input", "tir_var_upper_bound", "output_names"


class Weights(MutableMapping[str, Array]):
    """Arrays by the names of a module's parameters. Each is read when it is asked for."""

    def __init__(self) -> None:
        self.lazy: dict[str, Weight] = {}

    def __getitem__(self, name: str) -> Array:
        return self.lazy[name].load()

    def __setitem__(self, name: str, values: ArrayLike) -> None:
        self.lazy[name] = in_memory(np.array(values))

    def __delitem__(self, name: str) -> None:
        del self.lazy[name]

    def __contains__(self, name: object) -> bool:
        return name in self.lazy

    def __iter__(self) -> Iterator[str]:
        return iter(self.lazy)

    def __len__(self) -> int:
        return len(self.lazy)


@dataclass
class RelaxModel:
    """`module` and `weights` are the user's to change. The other fields are for `compile`."""

    module: Any
    weights: Weights = field(default_factory=Weights, repr=False)
    # By a function's and a variable's name, which outlive TVM's passes: its place in the source.
    sources: Mapping[tuple[str, str], tuple[Origin, Label | None]] = field(
        default_factory=dict, repr=False
    )
    extras: Mapping[str, Any] = field(default_factory=dict, repr=False)
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    # Those that `load` was given.
    flags: Mapping[str, Any] = field(default_factory=dict)
    checkpoint: Checkpoint | None = field(default=None, repr=False)
