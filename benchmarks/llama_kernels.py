"""llama.cpp's RVV kernels as the entries of a package of ours, so that one model costs both."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize, quantize

import llama_build
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.passes.workspace import side_by_side
from tvm_qwen.measure.c_package import c_package
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Call, Entry, Tensor
from tvm_qwen.runner.guest import Guest
from tvm_qwen.runner.objectives import CYCLES
from tvm_qwen.runner.qemu import find_qemu, qemu_version
from tvm_qwen.system.arrays import Array

# Its repacked kernels are written for this length alone.
VLEN = 256
# A block is a 16-bit scale, and then the levels of 32 elements.
_BLOCK, _SCALE_BYTES = 32, 2
# An earlier QEMU has no switch for Zvfh, and gives 16-bit floats to every vector unit.
_ZVFH_SINCE = (8, 1)
# Of the largest result. All that differs from float64 is the rounding of 32 sums.
_TOLERANCE = 1e-5
_STACK_BYTES = 4096


class Kernel(NamedTuple):
    weights: str
    # The columns that are repacked together, and the bytes that each gives in its turn.
    columns: int = 1
    run: int = 1
    # A GEMM takes four rows, which are repacked in the same way.
    rows: int = 1

    @property
    def name(self) -> str:
        if self.columns == 1:
            return "dot product"
        return f"{'GEMV' if self.rows == 1 else 'GEMM'} {self.columns}x{self.run}"

    @property
    def function(self) -> str:
        if self.columns == 1:
            return f"ggml_vec_dot_{self.weights.lower()}_q8_0"
        kind, size = self.name.lower().split()
        return f"ggml_{kind}_{self.weights.lower()}_{size}_q8_0"


# All that it has in plain RVV for Q4_0 and Q8_0.
KERNELS = (
    *(Kernel(weights) for weights in ("Q4_0", "Q8_0")),
    *(Kernel("Q4_0", 8, 8, rows) for rows in (1, 4)),
    *(Kernel(weights, 16, 1, rows) for weights in ("Q4_0", "Q8_0") for rows in (1, 4)),
)
# This one has a published speed on a real board.
IQ4_NL_DOT = Kernel("IQ4_NL")


def macs_per_cycle(
    output: Path, models: Path, core: str, x: Array, weight: Array, *, is_tuned: bool
) -> dict[Kernel, float]:
    """Of each kernel on the first rows of `x` and on `weight`, [N, K], by the model of `core`.

    A kernel repeats the same loop for each of its next rows, so more would not change its rate.
    """
    kernels = (*KERNELS, IQ4_NL_DOT)
    listings = llama_build.vector_assembly(models, core if is_tuned else None)
    entries = [_entry(each, *weight.shape) for each in kernels]
    package = linked(output, listings, "".join(map(_declaration, kernels)), entries, core)
    with CYCLES.guest(package, {}) as guest:
        return {each: _rate(guest, each, x[: each.rows], weight) for each in kernels}


def linked(
    output: Path,
    listings: dict[str, str],
    declarations: str,
    entries: Sequence[tuple[Entry, str]],
    core: str,
    features: str = "",
) -> Package:
    features += "+zfh+zvfh" if qemu_version(find_qemu()) >= _ZVFH_SINCE else "+zfh"
    toolchain = CompileOptions(vlen=VLEN, mcpu=features, mtune=core).resolve_toolchain()
    # Without their own lists of extensions, the files take the package's.
    files = {name: re.sub(r"(?m)^\s*\.attribute.*$", "", text) for name, text in listings.items()}
    files["ggml.h"] = "#include <stddef.h>\n" + declarations
    return c_package(output, toolchain, 1, entries, files, stack_bytes=_STACK_BYTES)


def product_entry(
    name: str, x_bytes: int, w_bytes: int, shape: tuple[int, int, int]
) -> tuple[Entry, list[str]]:
    """For rows, columns and depth. It comes with the C pointers to its operands and its result."""
    sizes = {"x": x_bytes, "w": w_bytes, "y": 4 * math.prod(shape[:2])}
    offsets, _ = side_by_side(sizes)
    inputs = tuple(Tensor(each, "uint8", (sizes[each],), "io", offsets[each]) for each in "xw")
    result = Tensor("y", "float32", shape[:2], "io", offsets["y"])
    entry = Entry(f"run_{name}", 1, inputs, (result,), (Call(name, name, macs=math.prod(shape)),))
    return entry, [f"((char *)memory->io + {offsets[each]})" for each in sizes]


def checked_rate(guest: Guest, name: str, operands: Sequence[Array], right: Array) -> float:
    entry = guest.package.program.entry(f"run_{name}")
    for tensor, values in zip(entry.inputs, operands, strict=True):
        guest.write(tensor, values)
    [cycles] = CYCLES.measure(guest, entry.name, 1)
    if not np.abs(guest.read(entry.outputs[0]) - right).max() <= _TOLERANCE * np.abs(right).max():
        raise SystemExit(f"{name} does not give the product of its operands")
    return entry.calls[0].macs / cycles


def _declaration(kernel: Kernel) -> str:
    dot, repacked = "size_t, const void *, size_t, int", "const void *, int, int"
    rest = dot if kernel.columns == 1 else repacked
    # Some fall back on a function of another file if the vectors are shorter.
    fallback = f"void {kernel.function}_generic(void) {{ __builtin_trap(); }}"
    return f"void {kernel.function}(int, float *, size_t, const void *, {rest});\n{fallback}\n"


def _entry(kernel: Kernel, columns: int, depth: int) -> tuple[Entry, str]:
    x_row, w_row = (depth // _BLOCK * _block_bytes(kind) for kind in ("Q8_0", kernel.weights))
    shape = kernel.rows, columns, depth
    entry, (x, w, y) = product_entry(kernel.function, kernel.rows * x_row, columns * w_row, shape)
    if kernel.columns == 1:
        arguments = f"(float *){y} + n, 0, {w} + n * {w_row}, 0, {x}, 0, 1"
        body = f"for (long n = 0; n < {columns}; n++) {kernel.function}({depth}, {arguments});"
    else:
        arguments = f"(float *){y}, {columns}, {w}, {x}, {kernel.rows}, {columns}"
        body = f"{kernel.function}({depth}, {arguments});"
    return entry, body


def _rate(guest: Guest, kernel: Kernel, x: Array, weight: Array) -> float:
    (x_blocks, x), (w_blocks, weight) = _blocks(x, "Q8_0"), _blocks(weight, kernel.weights)
    if kernel.columns > 1 and kernel.weights == "Q4_0":  # repacked levels are two's complement
        w_blocks[..., _SCALE_BYTES:] ^= 0x88
    sides = (x_blocks, kernel.rows), (w_blocks, kernel.columns)
    operands = [_repacked(blocks, together, kernel.run) for blocks, together in sides]
    return checked_rate(guest, kernel.function, operands, x @ weight.T)


def _blocks(matrix: Array, kind: str) -> tuple[Array, Array]:
    """The bytes [rows, blocks, bytes of one], and the values that `gguf` reads in them."""
    # It cannot write IQ4_NL, whose blocks are those of Q4_0 with other values for the levels.
    blocks = quantize(matrix, GGMLQuantizationType["Q4_0" if kind == "IQ4_NL" else kind])
    values = dequantize(blocks, GGMLQuantizationType[kind]).astype(np.float64)
    return blocks.reshape(len(matrix), -1, _block_bytes(kind)), values


def _block_bytes(kind: str) -> int:
    return int(GGML_QUANT_SIZES[GGMLQuantizationType[kind]][1])


def _repacked(blocks: Array, together: int, run: int) -> Array:
    """Makes one block of several rows' blocks: their scales, and then their levels in turns."""
    groups = blocks.reshape(-1, together, *blocks.shape[1:]).swapaxes(1, 2)
    outer = groups.shape[:2]
    levels = groups[..., _SCALE_BYTES:].reshape(*outer, together, -1, run).swapaxes(2, 3)
    parts = groups[..., :_SCALE_BYTES], levels
    return np.concatenate([part.reshape(*outer, -1) for part in parts], axis=-1).ravel()
