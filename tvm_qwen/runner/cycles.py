"""Where the cycles of each kernel call come from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import IO

import numpy as np

from tvm_qwen.package.package import Package
from tvm_qwen.runner.protocol import CallFlag, ProtocolError
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError
from tvm_qwen.target.cores import CORES
from tvm_qwen.timing.llvm import Llvm, find_llvm_mca
from tvm_qwen.timing.model import CycleModel, SpanCounter

_READER = "crt_runtime/include/tq_cycles.h"


@dataclass(frozen=True)
class CycleSource:
    """A machine has one. The guest reads its cycle counter around each call, whichever it is."""

    # A profile's `cycles_source`.
    name: str
    # What an output says of its cycles.
    remark: str
    # Gets the guest's readings, and gives the cycles in their place. Each call has a row: its
    # start, its end, and how long each hart worked in between.
    cycles_of: Callable[[Array], Array] = lambda readings: readings
    flags: CallFlag = CallFlag.COUNT_CYCLES

    def to_json(self) -> dict[str, str]:
        return {"cycles_source": self.name, "cycles_remark": self.remark}


COUNTER = CycleSource("counter", "Cycles were counted by the core's own counter.")


def model_source(core: str | None, vlen: int | None) -> CycleSource:
    """What QEMU's cycles would be. Raises if there could be none."""
    if core is None:
        raise InputError(
            "QEMU has no cycles to count; compile with --mtune CORE, such as spacemit-x60, to have "
            "them modelled, or count them with --target rocket, --machine or --serial"
        )
    remark = (
        f"Cycles were modelled, not counted: by LLVM {find_llvm_mca()[1]}'s model of {core}, "
        "as if one hart did all the work. The model has no caches."
    )
    if vlen and (own := CORES[core].vlen) != vlen:
        subject = f"a VLEN of {own}" if own else "scalar code"
        remark += f" It is for {subject}, so it is wrong for a VLEN of {vlen}."
    for cost in CORES[core].assumed:
        remark += f" Unless board.toml says, any {cost.name} is assumed to cost {cost.cycles:g}."
    return CycleSource("model", remark, flags=CallFlag.LEAD_ALONE)


def modelled(package: Package, extensions: Iterable[str], output: IO[bytes]) -> CycleSource:
    """For a QEMU whose plugin writes to `output`."""
    source, core = model_source(package.mtune, package.vlen), str(package.mtune)
    costs = (*package.board.instructions, *CORES[core].assumed)
    return _by_spans(source, CycleModel(output, Llvm(core, extensions), costs))


def traced_instructions(output: IO[bytes]) -> CycleSource:
    """QEMU's user mode has no count of instructions, so the plugin's stands in for the clock."""
    return _by_spans(CycleSource("trace", "", flags=CallFlag.LEAD_ALONE), SpanCounter(output))


def _by_spans(source: CycleSource, model: SpanCounter) -> CycleSource:
    now = 0

    def cycles_of(readings: Array) -> Array:
        nonlocal now
        spans = np.array(model.new_spans(), np.uint64)
        if len(spans) != len(readings):
            raise ProtocolError(f"{len(readings)} calls ended, but QEMU marked {len(spans)}")
        cycles, ends = np.zeros_like(readings), now + spans.cumsum()
        now += int(spans.sum())
        cycles[:, 0], cycles[:, 1], cycles[:, 2] = ends - spans, ends, spans
        return cycles

    return replace(source, cycles_of=cycles_of)


def check_can_count(package: Package, what: str) -> None:
    if _READER not in package.metadata.files:
        raise InputError(
            f"{package.path} is from a version that cannot count {what}; compile the model again"
        )
