"""Stands for the rest of a model: memory whose reading drives a slice's weights out of the caches.

The guest reads it, so that it passes through the hart's own core, and through QEMU's TLB.
"""

from collections.abc import Callable

import numpy as np

from tvm_qwen.compiler.ir.function import Function
from tvm_qwen.compiler.ir.graph import Graph
from tvm_qwen.compiler.ir.ops.views import Slice
from tvm_qwen.runner.guest import Guest

_ENTRY = "ballast"
_LINE_BYTES = 64
# A model under the first stays in the caches, and the second is more than one core gets of them.
_FEWEST_BYTES, _MOST_BYTES = 1 << 20, 1 << 26


def entries(other_bytes: int) -> list[Function]:
    """An entry that reads a byte of each cache line, if there is enough to read."""
    if other_bytes < _FEWEST_BYTES:
        return []
    graph = Graph(_ENTRY)
    shape = min(other_bytes, _MOST_BYTES) // _LINE_BYTES, _LINE_BYTES
    lines = graph.input("ballast", shape, "uint8")
    return [graph.finish({"ballast_read": graph.apply(Slice(1, 0, 1), lines)})]


def evictor(guest: Guest) -> Callable[[], object]:
    for entry in guest.package.program.entries:
        if entry.name == _ENTRY:
            # Pages that were never written are all one page of the host.
            guest.write(entry.inputs[0], np.ones(entry.inputs[0].shape, np.uint8))
            return lambda: guest.call(_ENTRY)
    return lambda: None
