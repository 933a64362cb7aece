"""Lets a rounded reference round each activation the way that the package did.

A last bit decides which way an activation is rounded, and after a few layers two right
computations lie as far apart as a damaged one would. So the reference goes on from the package's
value wherever that agrees with its own. A wrong value is not taken, and so shows in the outputs.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tvm_qwen.compiler.codegen.definitions import Definitions, Place, steps_of
from tvm_qwen.compiler.graph.graph import shape_of
from tvm_qwen.compiler.graph.ops.indexing import GatherElements
from tvm_qwen.compiler.graph.ops.packing import Pack
from tvm_qwen.compiler.graph.ops.views import Reshape
from tvm_qwen.compiler.graph.shapes import at_rows
from tvm_qwen.models.matrix import rows_name
from tvm_qwen.package.program import Entry, Tensor
from tvm_qwen.runner.guest import Guest
from tvm_qwen.system.arrays import Array
from tvm_qwen.validation.array_file import ArrayFile
from tvm_qwen.validation.difference import blocks
from tvm_qwen.validation.tolerance import Tolerance
from tvm_qwen.validation.trial import Trial


@dataclass
class Recording:
    """The package's named values in one run of a trial, which `observe` watches."""

    guest: Guest
    trial: Trial
    saved: ArrayFile
    tolerance: Tolerance
    errors: Mapping[str, float]
    # By name: the reference's rows that each call gave. None stands for the whole value.
    _parts: dict[str, list[Array | None]] = field(default_factory=dict)

    def observe(self, entry: Entry, rows: int, index: int) -> None:
        tensor = entry.calls[index].result
        if tensor and tensor.dtype == "float32" and not _is_head(entry):
            parts = self._parts.setdefault(tensor.name, [])
            self.saved.put(("recorded", tensor.name, len(parts)), self.guest.read(tensor, rows))
            parts.append(self.trial.rows if tensor.per_row else None)

    def follow(self, name: str, value: Array) -> Array:
        if name not in self._parts:
            return value
        followed = np.array(value, order="C")
        tolerance = self.tolerance.at_least(self.errors.get(name, 0))
        for number, rows in enumerate(self._parts[name]):
            place = ... if rows is None else rows
            theirs = self.saved.get(("recorded", name, number))
            if theirs.size == followed[place].size:
                ours = followed[place].reshape(theirs.shape)
                followed[place] = _agreed(theirs, ours, tolerance).reshape(followed[place].shape)
        return followed


def _agreed(theirs: Array, ours: Array, tolerance: Tolerance) -> Array:
    parts = [
        np.where(b.error <= tolerance.for_node(b.expected), b.actual, b.expected)
        for b in blocks(theirs, ours)
    ]
    return np.concatenate(parts) if parts else ours


def with_rows_named(entry: Entry, definitions: Definitions) -> Entry:
    """Names what is rounded in groups and has no name in the model, as inside a mixture."""
    if _is_head(entry):
        return entry
    calls = list(entry.calls)
    found = list(_unnamed_rows(entry, definitions))
    counts = Counter(tensor.name for _, tensor in found)
    for index, tensor in found:
        if counts[tensor.name] == 1:
            calls[index] = replace(calls[index], result=tensor)
    return replace(entry, calls=tuple(calls))


def _is_head(entry: Entry) -> bool:
    """A head rounds only rows that the body has named, and nothing rounds its logits."""
    return entry.name.endswith("_head")


def _unnamed_rows(entry: Entry, definitions: Definitions) -> Iterator[tuple[int, Tensor]]:
    """Each with the index of the call that stores it."""
    # By a place: the call that stored its values in the model's own order, and where.
    stored: dict[Place, tuple[int | None, Place]] = {}
    for index, places in enumerate(definitions.places[entry.name]):
        # kernels.json gives each place as a list.
        call, read, written = entry.calls[index], (*places[0],), (*places[-1],)
        steps = list(steps_of(definitions.functions[call.kernel]).values())
        source, (arena, offset) = stored.get(read, (None, read))
        if (
            steps
            and isinstance(pack := steps[-1].operator, Pack)
            and pack.stream.numbers.field
            and all(isinstance(view.operator, Reshape) for view in steps[:-1])
            and source is not None
            and entry.calls[source].result is None
        ):
            extents = shape_of(steps[-1].arguments[0])
            *leading, depth = at_rows(extents, entry.max_rows)
            per_row = not all(isinstance(extent, int) for extent in extents)
            rows = entry.max_rows if per_row else 1
            shape = rows, math.prod(leading) // rows, depth
            yield source, Tensor(rows_name(call.node), "float32", shape, arena, offset, per_row)
        is_reordered = steps and isinstance(steps[-1].operator, GatherElements)
        stored[written] = (source, (arena, offset)) if is_reordered else (index, written)
