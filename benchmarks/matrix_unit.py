"""Our `vmadot` tile beside llama.cpp's kernels for that instruction, on the model of an X60."""

import itertools
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import llama_build
import own_kernels
from harness import Harness, NotRunError, required
from llama_kernels import checked_rate, linked, product_entry
from own_kernels import Product
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.package.program import Entry
from tvm_qwen.runner.objectives import CYCLES
from tvm_qwen.system.arrays import Array

_CORE, _FEATURE = "spacemit-x60", "+xsmtvdot"
_DEPTH, _COLUMNS = 1024, 256
# Decoding and prefill: our rows, and those that llama.cpp takes in one call.
_ROWS = {1: 1, 64: 4}
# Its blocks hold so many columns, and `vmadot` so many elements of each.
_PANEL, _CELL = 16, 8
# A GGUF file's, which is all that llama.cpp reads, though its kernel takes any.
_FILE_GROUP = 32
# Times llama.cpp's 4-bit prefill, by the size of our groups.
_LEAST = {32: 1.5, 128: 2}
_OURS = (("int4", 32, "Q4_0"), ("int4", 128, None), ("int8", 32, None))


class _Kernel(NamedTuple):
    bits: int
    group: int
    rows: int

    @property
    def name(self) -> str:
        return f"gemm_{self.bits}_{self.group}_{self.rows}"


def matrix_unit(h: Harness) -> None:
    """Our MatMuls and llama.cpp's with SpacemiT's `vmadot`, which is costed at one cycle."""
    if not required("llvm-mca"):
        raise NotRunError("llvm-mca 22 is missing")
    random = np.random.default_rng(h.seed)
    x, weight = (random.standard_normal((n, _DEPTH), np.float32) for n in (max(_ROWS), _COLUMNS))
    theirs = _theirs(h, random)
    for kernel, rate in theirs.items():
        name = "llama.cpp, {} bits in groups of {}, {} rows".format(*kernel)
        h.figure(name, rate, "MAC/cycle")
    for numerics, group, kind in _OURS:
        flags = CompileOptions(numerics=numerics, activation_bits=8, group_size=group, harts=1)
        options = flags.replace(mcpu=_FEATURE, vlen=256, mtune=_CORE)
        products = [Product(rows, kept) for kept in dict.fromkeys([None, kind]) for rows in _ROWS]
        output, bits = Path(tempfile.mkdtemp(dir=h.scratch), "p"), options.mode.format.weights.bits
        for each, rate in own_kernels.macs_per_cycle(output, options, products, x, weight).items():
            rival = theirs[_Kernel(bits, _FILE_GROUP, _ROWS[each.rows])]
            least = round(_LEAST[group] * rival, 2) if bits == 4 and each.rows > 1 else None
            name = f"{each.kept or numerics} in groups of {group}, {each.rows} rows"
            h.figure(name, rate, "MAC/cycle", at_least=least, note=f"{rate / rival:.2f}x llama.cpp")


def _theirs(h: Harness, random: np.random.Generator) -> dict[_Kernel, float]:
    sizes = itertools.product(((4, 32), (4, 128), (8, 32)), _ROWS.values())
    operands = {(kernel := _Kernel(*size, rows)): _operands(kernel, random) for size, rows in sizes}
    try:
        listings = llama_build.matrix_assembly(h.models.folder)
    except (OSError, subprocess.CalledProcessError) as error:
        raise NotRunError(f"llama.cpp's kernels could not be built: {error}") from None
    entries = [_entry(kernel, *blocks) for kernel, (blocks, _) in operands.items()]
    header = "".join(map(_declaration, (4, 8))) + "void ggml_abort(void) { __builtin_trap(); }\n"
    output = Path(tempfile.mkdtemp(dir=h.scratch), "p")
    with CYCLES.guest(linked(output, listings, header, entries, _CORE, _FEATURE), {}) as guest:
        return {
            kernel: checked_rate(guest, kernel.name, *each) for kernel, each in operands.items()
        }


def _declaration(bits: int) -> str:
    """Of a function of C++, by its mangled name."""
    name = f"gemm_kernel_i8i{bits}"
    parameters = "size_t, void *, void *, void *, void *, size_t, size_t, size_t, size_t"
    symbol = f"_ZN16spacemit_kernels4ime1{len(name)}{name}EmPKhS2_S2_Pfmmmm"
    return f'size_t {name}({parameters}) __asm__("{symbol}");\n'


def _entry(kernel: _Kernel, x: Array, weight: Array) -> tuple[Entry, str]:
    shape = kernel.rows, _COLUMNS, _DEPTH
    entry, (a, b, c) = product_entry(kernel.name, x.size, weight.size, shape)
    extents = f"{kernel.rows}, {_COLUMNS}, {_DEPTH // kernel.group}, {_COLUMNS}"
    return entry, f"gemm_kernel_i8i{kernel.bits}({kernel.group}, {a}, {b}, 0, {c}, {extents});"


def _operands(kernel: _Kernel, random: np.random.Generator) -> tuple[list[Array], Array]:
    """The bytes of seeded activations and weights, and their product."""
    x, x_values = _blocks(random, (1, kernel.rows), kernel.group, 8, np.float32)
    shape = _COLUMNS // _PANEL, _PANEL
    weight, values = _blocks(random, shape, kernel.group, kernel.bits, np.float16)
    return [x, weight], x_values @ values.T


def _blocks(
    random: np.random.Generator, shape: tuple[int, int], group: int, bits: int, scale_type: type
) -> tuple[Array, Array]:
    """A block has the scales of a panel's group, and then a cell of each vector in turn."""
    (panels, lanes), groups, half = shape, _DEPTH // group, 1 << bits - 1
    levels = random.integers(-half, half, (panels, groups, group // _CELL, lanes, _CELL), np.int8)
    scales: Array = random.uniform(0.5, 1, (panels, groups, lanes)).astype(scale_type)
    values = levels * scales.astype(np.float64)[:, :, None, :, None]
    if bits == 4:  # biased, with the next cell in the upper nibbles
        levels = levels[:, :, ::2] + half | levels[:, :, 1::2] + half << 4
    parts = [each.reshape(panels, groups, -1).view(np.uint8) for each in (scales, levels)]
    return np.concatenate(parts, axis=-1).ravel(), np.moveaxis(values, 3, 1).reshape(-1, _DEPTH)
