"""All the kernels of two layers on the X60's timing model, at a short and a long context."""

from collections import Counter

import numpy as np

import two_layers
from harness import Harness, NotRunError, required
from tvm_qwen.runner.guest import Guest
from two_layers import COUNTED_VLEN, PROMPT_TOKENS, kernel_times

_FLAGS = "--activation-bits", 8, "--mtune", "spacemit-x60"
_POSITION, _LONG_ROWS = 2048, 4
# Of Qwen3-0.6B: a token's in the weights of two layers, and in attention for each token it sees.
_WEIGHT_MACS, _ATTENTION_MACS = 2 * 1024 * (2 * 2048 + 2 * 1024 + 3 * 3072), 2 * 16 * 2 * 128
_LEAST_MACS_A_CYCLE = {"prefill": 6, "decode": 4.5}
# What attention took for the same rows with the tile and the loops of 1c555a3.
_RELEASED_CYCLES = {"prefill": 51_790_322, "decode": 13_061_074}


def whole_token(h: Harness) -> None:
    """Two layers in `int4` with 8-bit activations, in the X60's modelled cycles."""
    if not required("llvm-mca"):
        raise NotRunError("llvm-mca 22 is missing")
    with (
        two_layers.compiled(h, "int4", COUNTED_VLEN, *_FLAGS, max_length=_POSITION + 1) as package,
        Guest(package, count_cycles=True) as guest,
    ):
        for entry, positions in ("prefill", range(PROMPT_TOKENS)), ("decode", [PROMPT_TOKENS]):
            cycles = _cycles(guest, entry, np.array(positions), [0, 1, 2])
            macs = sum(_WEIGHT_MACS + _ATTENTION_MACS * (n + 1) for n in positions)
            note = ", ".join(f"{k} {n / cycles.total():.1%}" for k, n in cycles.most_common(5))
            least = _LEAST_MACS_A_CYCLE[entry]
            h.figure(entry, macs / cycles.total(), "MAC/cycle", at_least=least, note=note)

        # The prompt's two blocks, over and over, stand for a context that takes minutes to model.
        blocks = [*[0, 1] * (_POSITION // PROMPT_TOKENS), 2]
        last = range(_POSITION - _LONG_ROWS, _POSITION)
        for entry, positions in ("decode", [_POSITION]), ("prefill", last):
            now = _cycles(guest, entry, np.array(positions), blocks)["attention"]
            macs = sum(_ATTENTION_MACS * (n + 1) for n in positions)
            name, note = f"attention at {_POSITION:,}, {entry}", f"{macs / now:.3g} MAC/cycle"
            h.figure(name, now / _RELEASED_CYCLES[entry], "x 1c555a3", at_most=0.5, note=note)


def _cycles(guest: Guest, entry: str, positions: np.ndarray, blocks: list[int]) -> Counter[str]:
    """By the first word of a kernel's name. A modelled cycle is reported as a nanosecond."""
    cycles = Counter[str]()
    for kernel, seconds in kernel_times(guest, entry, positions, blocks):
        cycles[kernel.partition("_")[0]] += round(seconds * 1e9)
    return cycles
