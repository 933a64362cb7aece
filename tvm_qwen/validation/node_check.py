"""What `--per-layer` found at one place of a model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tvm_qwen.package.program import Call, Entry

_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.(\d{1,9})(?:\.|$)")


@dataclass
class NodeCheck:
    """One stored value, and the node whose kernel stores it. Errors are maxima."""

    node: str
    module: str | None
    layer: int | None
    # Where the own error is worst.
    entry: str
    kernel: str
    # The model's name for the value, or "" if it has none.
    value: str
    # The nodes before it that store no named value, so that their errors count as its own.
    includes: tuple[str, ...] = ()
    # The largest magnitude in the reference's value.
    scale: float = 0.0
    # Its own, with right inputs. These three leave out padded positions.
    error: float = 0.0
    inherited_error: float = 0.0
    total_error: float = 0.0
    # The total error at padded positions, if there are any.
    padded_error: float | None = None
    # The own error as a multiple of what is allowed. Above 1, the node departs.
    excess: float = 0.0
    # For a kernel against its definition: the index of that error in what the kernel stores.
    at: tuple[int, ...] | None = None

    @classmethod
    def of(cls, entry: Entry, call: Call) -> Self:
        layer = _LAYER.search(call.module)
        value = call.result.name if call.result else ""
        number = int(layer[1]) if layer else None
        return cls(call.node, call.module or None, number, entry.name, call.kernel, value)

    @property
    def departs(self) -> bool:
        return self.excess > 1


def first_divergence(
    kernels: Sequence[NodeCheck], nodes: Sequence[NodeCheck], outputs_fail: bool
) -> NodeCheck | None:
    """The first place that departs. If none does alone but an output fails, the nearest node."""
    if departed := next((check for check in (*kernels, *nodes) if check.departs), None):
        return departed
    nearest = max(nodes, key=lambda check: check.excess, default=None)
    return nearest if outputs_fail and nearest and nearest.excess else None
