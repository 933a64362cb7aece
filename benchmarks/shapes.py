"""The yardstick's MatMuls away from its one shape and its one vector length."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import own_kernels
from harness import Harness, NotRunError, required
from own_kernels import Product
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.system.arrays import Array
from tvm_qwen.target.cores import CORES
from yardstick import ASCALON, RIVALS, X60, fastest, llama_builds

_X280 = "sifive-x280"
_DRAWS = 2
# The widest panel at VLEN 256, and the tallest tile.
_PANEL, _TILE_ROWS = 64, 12
_LEAST_RAGGED = 0.8
# What the tiles in 32-bit lanes reach in decoding and in prefill, by mode and bits of activations.
_IN_WIDE_LANES_ON_X280 = {
    ("int8", 8): (2.42, 4.58),
    ("int4", 8): (2.40, 4.56),
    ("int8", None): (2.43, 4.77),
    ("int4", None): (2.40, 4.56),
}


class _Shape(NamedTuple):
    rows: int
    depth: int
    columns: int

    def __str__(self) -> str:
        return "x".join(map(str, self))

    def operands(self, random: np.random.Generator) -> tuple[Array, Array]:
        x, weight = (
            random.standard_normal((n, self.depth), np.float32) for n in (self.rows, self.columns)
        )
        return x, weight


def shapes(h: Harness) -> None:
    """Quantised MatMuls by the timing model: drawn shapes, ragged ones, and VLEN 512."""
    if not required("llvm-mca"):
        raise NotRunError("llvm-mca 22 is missing")
    random = np.random.default_rng(h.seed)
    print("  With 8-bit activations unless marked default, modelled as the yardstick is.")
    for _ in range(_DRAWS):
        rows, depth, columns = map(int, random.integers((2, 8, 5), (5, 49, 9)))
        whole = _Shape(rows * _TILE_ROWS, depth * _PANEL, columns * _PANEL)
        # Each is cut short, so that a tile, a group and a panel are all left part empty.
        ragged = _Shape(*map(int, whole - random.integers(1, (_TILE_ROWS, 32, _PANEL))))
        for core in (X60, ASCALON):
            _drawn(h, core, whole, ragged, random)
    shape = _Shape(64, 1024, 256)
    print(f"  {_X280}, {shape}:", flush=True)
    for (numerics, bits), before in _IN_WIDE_LANES_ON_X280.items():
        rates = _ours(h, _X280, numerics, *shape.operands(random), bits)
        mode = numerics if bits else f"{numerics} default"
        for (rows, rate), old in zip(rates.items(), before, strict=True):
            name, note = f"{mode}, {_rows(rows)}, x280", f"{rate:.3g} MAC/cycle"
            h.figure(f"{name}, over 32-bit lanes", rate / old, "x", at_least=2, note=note)


def _drawn(
    h: Harness, core: str, whole: _Shape, ragged: _Shape, random: np.random.Generator
) -> None:
    print(f"  {core}, {whole} and {ragged}:", flush=True)
    x, weight = whole.operands(random)
    # Its kernels repeat one loop for each panel.
    builds = llama_builds(h, core, x, weight[:_PANEL])
    for numerics, kind in RIVALS.items():
        rates, cut = (
            _ours(h, core, numerics, *operands)
            for operands in ((x, weight), ragged.operands(random))
        )
        for (rows, rate), less in zip(rates.items(), cut.values(), strict=True):
            best = max(fastest(build, kind, rows)[0] for build in builds)
            name, note = f"{numerics}, {_rows(rows)}, {core.split('-')[1]}", f"{rate:.3g} MAC/cycle"
            h.figure(f"{name}, over llama.cpp", rate / best, "x", at_least=2, note=note)
            h.figure(f"{name}, ragged over whole", less / rate, "x", at_least=_LEAST_RAGGED)


def _ours(
    h: Harness, core: str, numerics: str, x: Array, weight: Array, bits: int | None = 8
) -> dict[int, float]:
    """For the first row, and for all."""
    options = CompileOptions(
        numerics=numerics, activation_bits=bits, vlen=CORES[core].vlen, mtune=core, harts=1
    )
    output, products = Path(tempfile.mkdtemp(dir=h.scratch), "package"), [1, len(x)]
    rates = own_kernels.macs_per_cycle(output, options, list(map(Product, products)), x, weight)
    return {product.rows: rate for product, rate in rates.items()}


def _rows(count: int) -> str:
    return f"{count} row{'s' * (count > 1)}"
