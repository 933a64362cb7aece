"""What llvm-mca's model of a core makes of a vector tile's inner loop. Nothing here is measured."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

_ITERATIONS = 200
_FEATURES = "--mattr=+m,+a,+f,+d,+c,+v"
_LINE = re.compile(r"(?m)^ *([0-9a-f]+):\s+(.*?)\s*(?:<.*>)?$")
_BRANCH = re.compile(r"(b\w+\s.*)0x([0-9a-f]+)")
_VECTOR_TYPE = re.compile(r"vseti?vli\s.*\be(\d+), m(\d)\b")


@dataclass(frozen=True)
class Loop:
    """One round of an innermost loop, and the `vsetvli` that is in force there."""

    configuration: str
    body: tuple[str, ...]

    @property
    def products(self) -> int:
        return sum(line.startswith("vfmacc.") for line in self.body)

    def lanes(self, vlen: int) -> int:
        bits, lmul = map(int, _VECTOR_TYPE.findall(self.configuration)[0])
        return vlen * lmul // bits


def inner_loop(llvm_mca: Path, image: Path, function: str) -> Loop | None:
    """Of the function's innermost loops as they were linked, the one with the most `vfmacc`."""
    objdump = llvm_mca.resolve().with_name("llvm-objdump")
    options = _FEATURES, "--no-show-raw-insn", f"--disassemble-symbols={function}"
    listing = subprocess.check_output([objdump, *options, image], text=True)
    code = {int(address, 16): text for address, text in _LINE.findall(listing)}
    loops, configuration = [], ""
    for address, text in code.items():
        if _VECTOR_TYPE.match(text):
            configuration = text
        if (branch := _BRANCH.fullmatch(text)) and (top := int(branch[2], 16)) <= address:
            body = [line for at, line in code.items() if top <= at < address]
            if not any(map(_BRANCH.fullmatch, body)):
                loops.append(Loop(configuration, (*body, f"{branch[1]}top")))
    return max((loop for loop in loops if loop.products), key=lambda n: n.products, default=None)


def cycles(llvm_mca: Path, loop: Loop, core: str) -> float:
    """For one round, in the steady state."""
    bits, lmul = _VECTOR_TYPE.findall(loop.configuration)[0]
    source = [f"# LLVM-MCA-RISCV-LMUL M{lmul}", f"# LLVM-MCA-RISCV-SEW E{bits}", "top:", *loop.body]
    options = "-mtriple=riscv64", f"-mcpu={core}", f"-iterations={_ITERATIONS}"
    report = subprocess.check_output([llvm_mca, *options], input="\n".join(source), text=True)
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / _ITERATIONS
