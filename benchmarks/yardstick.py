"""Our MatMuls beside llama.cpp's on modelled cores, and the model beside real ones."""

import itertools
import multiprocessing
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import llama_kernels
import own_kernels
from harness import Harness, NotRunError, required
from llama_kernels import IQ4_NL_DOT, VLEN, Kernel
from own_kernels import Product
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.system.arrays import Array

X60, ASCALON = "spacemit-x60", "tt-ascalon-d8"
_DEPTH, _COLUMNS = 1024, 256
# Decoding and prefill. Every pair below is for these.
_ROWS = 1, 64


class _Line(NamedTuple):
    numerics: str
    activation_bits: int | None = None
    kept: str | None = None

    def __str__(self) -> str:
        return (self.kept or self.numerics) + (
            ", 8-bit activations" if self.activation_bits else ""
        )


RIVALS = {"int8": "Q8_0", "int4": "Q4_0"}
# The GGUF types that each mode is measured on, beside a weight that it rounds itself.
_KEPT = {"int8": ["Q8_0"], "int4": ["Q4_0", "Q4_K"]}
_MODES = (("fp32", None), ("fixed", None), *((n, bits) for n in RIVALS for bits in (None, 8)))

# With 8-bit activations, which are llama.cpp's: these on the X60, and twice its best on Ascalon.
_LEAST_ON_X60 = {"int8": (3.5, 4.5), "int4": (6, 7.2)}
# With the default activations: twice these, which the tiles in 32-bit lanes reached.
_IN_WIDE_LANES = {
    X60: {"int8": (0.96, 1.35), "int4": (0.95, 1.86), "Q8_0": (0.93, 1.88), "Q4_0": (0.93, 1.88)},
    ASCALON: {"int8": (5.2, 7.8), "int4": (5.2, 10.4), "Q8_0": (5.2, 10.6), "Q4_0": (5.0, 10.5)},
}
_LEAST_FP32_PREFILL_ON_X60 = 5.5
# With 8-bit activations, on the X60.
_LEAST_TIMES_THEIR_Q4_K = 1.5

# llama.cpp's pull request 18859: TinyLlama's prefill of 128 tokens on a K1, with `IQ4_NL_DOT`.
# It does not give the threads, so all eight cores are assumed. The head is not run for a prompt.
_K1_TOKENS_A_SECOND, _K1_CYCLES_A_SECOND = 9.02, 8 * 1.6e9
_TINYLLAMA_MACS = 22 * 2048 * (2 * 2048 + 2 * 256 + 3 * 5632)

_ROCKET_ROWS, _ROCKET_COLUMNS = 12, 16
_MOST_ON_ROCKET = {"fp32": 2, "fixed": None, "int8": 3, "int4": 3}


def yardstick(h: Harness) -> None:
    """Our MatMuls and llama.cpp's by one timing model, and that model against real cores."""
    if not required("llvm-mca"):
        raise NotRunError("llvm-mca 22 is missing")
    random = np.random.default_rng(h.seed)
    x, weight = (random.standard_normal((n, _DEPTH), np.float32) for n in (max(_ROWS), _COLUMNS))
    # The RTL takes as long as all the rest, so it runs meanwhile.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        runs = {
            numerics: pool.submit(_on_rocket, h.scratch, numerics, x, weight[:_ROCKET_COLUMNS])
            for numerics in (_MOST_ON_ROCKET if required("verilator") else ())
        }
        _beside_llama(h, x, weight)
        shape = f"{_ROCKET_ROWS}x{_DEPTH}x{_ROCKET_COLUMNS}"
        print(f"\n  Rocket's RTL, {shape}, with no memory delay:", flush=True)
        if not runs:
            h.skip("Rocket's counted cycles", "Verilator is missing")
        for numerics, run in runs.items():
            (counted, modelled), most = run.result(), _MOST_ON_ROCKET[numerics]
            note = f"the model gives {modelled:.3g}, {modelled / counted:.2f} of the count"
            h.figure(f"{numerics} on rocket", counted, "cycle/MAC", at_most=most, note=note)


def _beside_llama(h: Harness, x: Array, weight: Array) -> None:
    print(
        f"  Modelled by llvm-mca, with no caches: depth {_DEPTH:,}, {_COLUMNS} columns, VLEN "
        f"{VLEN}, without quantising the activations."
    )
    table: dict[str, list[float]] = defaultdict(list)
    for core in (X60, ASCALON):
        print(f"  {core}:", flush=True)
        theirs = _theirs(h, core, x, weight)
        for line, rates in _ours(h, core, x, weight).items():
            table[f"Ours, {line}".replace(line.numerics, f"`{line.numerics}`")] += rates
            for rows, rate in zip(_ROWS, rates, strict=True):
                _compare(h, core, line, rows, rate, theirs)
        for kind in itertools.chain(*_KEPT.values()):
            table[f"llama.cpp's best, {kind}"] += [fastest(theirs, kind, n)[0] for n in _ROWS]
    print(
        "\n  | | X60: decoding | Prefill | Ascalon: decoding | Prefill |\n  |---|--:|--:|--:|--:|"
    )
    for name, rates in table.items():
        print(f"  | {name} | {' | '.join(f'{rate:#.3g}' for rate in rates)} |")


def _output(scratch: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch), "package")


def llama_builds(h: Harness, core: str, x: Array, weight: Array) -> list[dict[Kernel, float]]:
    """Each kernel's rate in llama.cpp's default build, and in one tuned for the core."""
    try:
        return [
            llama_kernels.macs_per_cycle(
                _output(h.scratch), h.models.folder, core, x, weight, is_tuned=b
            )
            for b in (False, True)
        ]
    except (OSError, subprocess.CalledProcessError) as error:
        raise NotRunError(f"llama.cpp's kernels could not be built: {error}") from None


def _theirs(h: Harness, core: str, x: Array, weight: Array) -> dict[Kernel, float]:
    """Each kernel in the better of its two builds."""
    plain, tuned = llama_builds(h, core, x, weight)
    best = {kernel: max(plain[kernel], tuned[kernel]) for kernel in plain}
    for kernel, rate in best.items():
        note = f"{plain[kernel]:.3g} by default, {tuned[kernel]:.3g} tuned for the core"
        h.figure(f"llama.cpp's {kernel.weights} {kernel.name}", rate, "MAC/cycle", note=note)
    if core == X60:
        real = _K1_TOKENS_A_SECOND * _TINYLLAMA_MACS / _K1_CYCLES_A_SECOND
        ratios = (f"{build[IQ4_NL_DOT] / real:.2f}" for build in (plain, tuned))
        note = "published; the model gives {} of that by default, {} tuned".format(*ratios)
        h.figure("the same in a prefill on a real K1", real, "MAC/cycle", note=note)
    return best


def _ours(h: Harness, core: str, x: Array, weight: Array) -> dict[_Line, list[float]]:
    rates = {}
    for numerics, bits in _MODES:
        options = CompileOptions(
            numerics=numerics, activation_bits=bits, vlen=VLEN, mtune=core, harts=1
        )
        sources = [None, *_KEPT.get(numerics, ())]
        products = [Product(rows, kept) for kept in sources for rows in _ROWS]
        own = own_kernels.macs_per_cycle(_output(h.scratch), options, products, x, weight)
        for kept in sources:
            rates[_Line(numerics, bits, kept)] = [own[Product(rows, kept)] for rows in _ROWS]
    return rates


def fastest(theirs: Mapping[Kernel, float], weights: str, rows: int) -> tuple[float, str]:
    return max((r, k.name) for k, r in theirs.items() if k.weights == weights and k.rows <= rows)


def _compare(
    h: Harness, core: str, line: _Line, rows: int, rate: float, theirs: Mapping[Kernel, float]
) -> None:
    least, note, phase = None, "", _ROWS.index(rows)
    if weights := line.kept or RIVALS.get(line.numerics):
        best, kernel = fastest(theirs, weights, rows)
        note = f"{rate / best:.2f}x llama.cpp's {best:.3g}, its {kernel}"
        if weights == "Q4_K":
            is_judged = line.activation_bits and core == X60
            least = round(_LEAST_TIMES_THEIR_Q4_K * best, 2) if is_judged else None
        elif not line.activation_bits:
            least = 2 * _IN_WIDE_LANES[core][line.kept or line.numerics][phase]
        elif core == X60:
            least = _LEAST_ON_X60[line.numerics][phase]
        else:
            least = round(2 * best, 2)
    elif (core, line.numerics) == (X60, "fp32") and rows > 1:
        least = _LEAST_FP32_PREFILL_ON_X60
    name = f"{line}, {rows} row{'s' * (rows > 1)}, {core.split('-')[1]}"
    h.figure(name, rate, "MAC/cycle", at_least=least, note=note)


def _on_rocket(scratch: Path, numerics: str, x: Array, weight: Array) -> list[float]:
    """The cycles of a multiply-accumulate: as the RTL counts them, and as the model gives them."""
    product = Product(_ROCKET_ROWS)
    return [
        1 / own_kernels.macs_per_cycle(_output(scratch), options, [product], x, weight)[product]
        for options in (
            CompileOptions(numerics=numerics, target="rocket"),
            CompileOptions(numerics=numerics, mtune="rocket-rv64", harts=1),
        )
    ]
