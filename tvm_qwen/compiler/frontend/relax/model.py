"""A model as `load` hands it out, and what lets its module's `script()` parse back."""

import dataclasses
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike
from tvm import ir, relax, tirx
from tvm.tirx.script.builder.ir import register_script_namespace

from tvm_qwen.compiler.frontend.checkpoint.checkpoint import Checkpoint
from tvm_qwen.compiler.graph.constants import in_memory
from tvm_qwen.compiler.graph.function import Label, Origin
from tvm_qwen.compiler.graph.operator import Operator, is_ours
from tvm_qwen.compiler.graph.weight import Weight
from tvm_qwen.system.arrays import Array

# TVM calls a module's one entry `main`, and a package calls it `forward`.
MAIN, FORWARD = "main", "forward"
# The attributes of an entry. The first two are TVM's own.
NUM_INPUT, UPPER_BOUNDS, OUTPUT_NAMES = "num_input", "tir_var_upper_bound", "output_names"
# The parameters that outlive a call, and that it changes in place.
STATE_NAMES = "state_names"


def _digest(array: Array) -> bytes:
    return xxhash.xxh3_128_digest(array.reshape(-1).view(np.uint8).data)


class LazyWeights(MutableMapping[str, Array]):
    """Arrays by the names of a module's parameters. Each is read when it is asked for.

    One that was handed out may be changed in place, so it is kept while it differs from its file or
    anything else refers to it. Reading every weight in turn does not hold them all.
    """

    def __init__(self) -> None:
        self.lazy: dict[str, Weight] = {}
        # The names that the user has given values.
        self.assigned: set[str] = set()
        # The memory behind each array that is out, with its digest before any change.
        self._lent: dict[str, tuple[Array, bytes, weakref.ref[Array]]] = {}

    def __getitem__(self, name: str) -> Array:
        if name in self._lent and (array := self._lent[name][2]()) is not None:
            return array
        self._take_back()
        memory = np.array(self.lazy[name].load(), order="C")
        # By way of a buffer, so that a view of it refers to it, and not straight to `memory`.
        array = np.asarray(memory.data)
        self._lent[name] = memory, _digest(memory), weakref.ref(array)
        return array

    def __setitem__(self, name: str, values: ArrayLike) -> None:
        self._lent.pop(name, None)
        self.lazy[name] = in_memory(np.array(values))
        self.assigned.add(name)

    def __delitem__(self, name: str) -> None:
        del self.lazy[name]
        self._lent.pop(name, None)
        self.assigned.discard(name)

    def current(self) -> dict[str, Weight]:
        """With every change that has been made in place so far."""
        self._take_back()
        return self.lazy | {
            name: in_memory(memory.copy())
            for name, (memory, digest, _) in self._lent.items()
            if _digest(memory) != digest
        }

    def _take_back(self) -> None:
        for name, (memory, digest, array) in list(self._lent.items()):
            if array() is None:
                del self._lent[name]
                if _digest(memory) != digest:
                    self.lazy[name] = in_memory(memory)

    def __contains__(self, name: object) -> bool:
        return name in self.lazy

    def __iter__(self) -> Iterator[str]:
        return iter(self.lazy)

    def __len__(self) -> int:
        return len(self.lazy)


class Provenance(NamedTuple):
    """A variable's place in the source model, for which Relax has no field."""

    origin: Origin
    label: Label | None = None
    # As `TirCall.stands_for`.
    stands_for: str = ""


@dataclass
class RelaxModel:
    """`module` and `weights` are the user's to change. The other fields are for `compile`."""

    module: Any
    weights: LazyWeights = field(default_factory=LazyWeights, repr=False)
    # By a function's and a variable's name, which outlive TVM's passes.
    sources: Mapping[tuple[str, str], Provenance] = field(default_factory=dict, repr=False)
    extras: Mapping[str, Any] = field(default_factory=dict, repr=False)
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    # As the source has them, and TVMScript may not.
    input_names: tuple[str, ...] = field(default=(), repr=False, kw_only=True)
    # Those that `load` was given.
    flags: Mapping[str, Any] = field(default_factory=dict)
    checkpoint: Checkpoint | None = field(default=None, repr=False)


def printable_call(operator: Operator, operands: Sequence[relax.Expr]) -> relax.Expr:
    """With its settings after its operands: TVM prints attributes in a form that it cannot read."""
    fields = dataclasses.fields(operator)  # type: ignore[arg-type]
    settings = [getattr(operator, field.name) for field in fields]
    exact = (tirx.FloatImm("float64", x) if isinstance(x, float) else x for x in settings)
    return ir.Call(ir.Op.get(operator.name), [*operands, *exact])


def spellings(names: Iterable[str]) -> dict[str, str]:
    """Each name by itself, and by the identifier that is printed for it, where that tells which."""
    printed = {name: re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII) for name in names}
    counts = Counter(printed.values())
    unique = {spelt: name for name, spelt in printed.items() if counts[spelt] == 1}
    return unique | {name: name for name in printed}


class _Operators:
    """`T.tq` in TVMScript."""

    def __getattr__(self, label: str) -> Callable[..., relax.Expr]:
        if not is_ours(name := f"tq.{label}"):
            raise AttributeError(f"there is no operator {name}")
        return lambda *arguments: ir.Call(ir.Op.get(name), arguments)


register_script_namespace("tq", _Operators())
