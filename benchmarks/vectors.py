"""The vector kernels: their instructions, and their speed under QEMU."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Harness, required
from turns import Turns, check_same, speedup
from tvm_qwen.package.package import Package
from tvm_qwen.runner.qemu import find_qemu
from two_layers import COUNTED_VLEN, PROMPT_TOKENS, compiled, counts

_TIMED_VLEN = 1024
_MOST_INSTRUCTIONS = {
    "fp32": {"prefill": 0.10, "decode": 0.12},
    "int8": {"prefill": 0.13, "decode": 0.15},
}
_LEAST_SPEEDUP = {"prefill": 2, "decode": 1.3}
_TURNS = Turns(9, PROMPT_TOKENS, 16)
# There vector code takes about a second for a token, and has no target to meet.
_TURNS_BEFORE_10 = Turns(2, 16, 4)


def vectors(h: Harness) -> None:
    """RVV against scalar code, on two layers of Qwen3-0.6B's shapes and a vocabulary of 2,048."""
    print(
        f"  Counts are of a {PROMPT_TOKENS}-token prefill and the next token, with attention, "
        "sampler and token loop,\n  over the multiply-accumulates of the linear layers, without "
        "padding, and of the head for one row."
    )
    qemu10 = required("qemu10", h.qemu10_folder)
    # Every version gives the same counts, and 10 gives them sooner.
    counter = qemu10 or Path(find_qemu())
    with compiled(h, "fp32", None) as scalar, compiled(h, "fp32", COUNTED_VLEN) as vector:
        _instructions(h, "fp32", scalar, vector, counter)
    with compiled(h, "int8", None) as scalar:
        with compiled(h, "int8", COUNTED_VLEN) as vector:
            _instructions(h, "int8", scalar, vector, counter)
        with compiled(h, "int8", _TIMED_VLEN) as vector:
            _emulation(h, scalar, vector, qemu10)


def _instructions(h: Harness, numerics: str, scalar: Package, vector: Package, qemu: Path) -> None:
    with ThreadPoolExecutor() as pool:  # a count does not depend on the host's load
        plain, ours = pool.map(lambda package: counts(package, qemu), (scalar, vector))
    check_same(plain["token_ids"], ours["token_ids"])
    for phase, most in _MOST_INSTRUCTIONS[numerics].items():
        before, after = (each["profile"][phase]["total"] for each in (plain, ours))
        name = f"{numerics} {phase} at VLEN {COUNTED_VLEN}"
        note = f"scalar {before['instructions_per_mac']:.3f}; {after['macs']:,} MACs"
        h.figure(name, after["instructions_per_mac"], "instr/MAC", at_most=most, note=note)


def _emulation(h: Harness, scalar: Package, vector: Package, qemu10: Path | None) -> None:
    name = f"int8 at VLEN {_TIMED_VLEN} over scalar"
    if qemu10:
        speedup(h, name, scalar, vector, qemu10, _TURNS, _LEAST_SPEEDUP)
    else:
        h.skip(f"{name} on QEMU 10", "QEMU 10 is missing")
    if (installed := Path(find_qemu())) != qemu10:
        speedup(h, name, scalar, vector, installed, _TURNS_BEFORE_10, {})
