"""Puts a guest's faults and refusals into words, with the node to blame."""

import struct

from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Call, Program
from tvm_qwen.runner.protocol import FAULT_REPORT, REFUSAL, Frame
from tvm_qwen.system.errors import TvmQwenError
from tvm_qwen.system.text import one_line
from tvm_qwen.target.board import Region

# By `enum tq_fault` and `enum tq_system_fault`.
_FAULTS = {
    1: "index {detail} is out of range{place}",
    2: "a non-finite value ({value}) entered a MatMul{place}",
    3: "a non-finite value ({value}) came out of a MatMul{place}",
    4: "integer division of {detail} by zero{place}",
    16: "hart {hart} trapped{place}: {cause} at pc {pc:#x}, with address {address:#x}{absent}",
    17: "stack overflow on hart {hart}{place}: its {detail:,} bytes ran out at pc {pc:#x}",
    18: "the image was built for {harts} harts, but the machine has {detail}",
    19: "weights.bin does not belong to model.elf: its header differs at byte {detail}",
    20: "the image's floating point is loosened, as by {option}; compile it without that option",
    21: "{explanation}",
    22: "the image needs vector registers of {vlen} bits, but hart {hart} has {vectors}",
}
# By `enum tq_looseness`.
_LOOSE_OPTIONS = {
    1: "-fsingle-precision-constant or -ffp-eval-method",
    2: "-fassociative-math or -funsafe-math-optimizations",
    3: "-ffp-contract",
    4: "-freciprocal-math",
    5: "-fno-signed-zeros",
    6: "-mdaz-ftz",
    7: "-fno-honor-nans or -fno-honor-infinities",
}
_TRAP_CAUSES = (
    "misaligned instruction",
    "instruction access fault",
    "illegal instruction",
    "breakpoint",
    "misaligned load",
    "load access fault",
    "misaligned store",
    "store access fault",
    "call from user mode",
    "call from supervisor mode",
    "cause 10",
    "call from machine mode",
    "instruction page fault",
    "load page fault",
    "cause 14",
    "store page fault",
)
_REFUSALS = {
    1: "it arrived as a corrupt frame",
    2: "it does not expect that kind of frame",
    3: "its arguments are out of range",
    4: "its address lies outside the weights and the arenas, or is read-only",
}


class GuestError(TvmQwenError):
    """The guest has stopped for good: it faulted, died or ran out of time."""


def fault_error(frame: Frame, package: Package) -> GuestError:
    """The error for a FAULT frame."""
    report, words = frame.payload[: FAULT_REPORT.size], frame.payload[FAULT_REPORT.size :]
    fault, hart, entry, call, detail, pc, address = Frame(frame.kind, report).unpack(FAULT_REPORT)
    explanation = one_line(words.decode(errors="replace"))
    place = describe_place(find_call(package.program, entry, call))
    at = Region(address, 1)
    memory = next((m for m in package.memory_map.memories if m.extent.contains(at)), None)
    return GuestError(
        _FAULTS.get(fault, "fault {fault} ({detail}){place}").format(
            fault=fault,
            hart=hart,
            harts=package.harts,
            detail=detail,
            vlen=package.vlen,
            vectors=f"registers of {detail} bits" if detail else "no vector unit",
            pc=pc,
            address=address,
            absent=f"; check that the machine has {memory}" if memory else "",
            value=struct.unpack("<f", struct.pack("<I", detail & 0xFFFF_FFFF))[0],
            cause=dict(enumerate(_TRAP_CAUSES)).get(detail, f"cause {detail}"),
            option=_LOOSE_OPTIONS.get(detail, "an option of the C compiler"),
            place=f" in {explanation}" if explanation else place,
            explanation=explanation,
        )
    )


def refusal_error(frame: Frame) -> TvmQwenError:
    """The error for a REFUSED frame."""
    (reason,) = frame.unpack(REFUSAL)
    return TvmQwenError(f"the guest refused a request: {_REFUSALS.get(reason, reason)}")


def find_call(program: Program, entry: int, call: int) -> Call | None:
    """The call that a guest names, if there is one."""
    calls = program.entries[entry].calls if entry < len(program.entries) else ()
    return calls[call] if call < len(calls) else None


def describe_place(call: Call | None) -> str:
    """Words to follow what happened, such as " in node 'Gather_3' (model.embed, kernel take)"."""
    if call is None:
        return ""
    module = f"{one_line(call.module)}, " if call.module else ""
    return f" in node '{one_line(call.node)}' ({module}kernel {one_line(call.kernel)})"
