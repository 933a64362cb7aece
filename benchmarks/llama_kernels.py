"""llama.cpp's RVV kernels as the entries of a package of ours, so that one model costs both."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

import llama_build
from gguf_blocks import in_blocks, repacked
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
    def activations(self) -> str:
        return "Q8_K" if self.weights.endswith("_K") else "Q8_0"

    @property
    def name(self) -> str:
        if self.columns == 1:
            return "dot product"
        return f"{'GEMV' if self.rows == 1 else 'GEMM'} {self.columns}x{self.run}"

    @property
    def function(self) -> str:
        weights, activations = (
            each.lower().replace("_k", "_K") for each in (self.weights, self.activations)
        )
        if self.columns == 1:
            return f"ggml_vec_dot_{weights}_{activations}"
        kind, size = self.name.lower().split()
        return f"ggml_{kind}_{weights}_{size}_{activations}"


_TYPES = "Q4_0", "Q8_0", "Q4_K"
# All that it has in plain RVV for those.
KERNELS = (
    *map(Kernel, _TYPES),
    *(Kernel("Q4_0", 8, 8, rows) for rows in (1, 4)),
    *(Kernel(weights, 16, 1, rows) for weights in _TYPES for rows in (1, 4)),
)
# This one has a published speed on a real board.
IQ4_NL_DOT = Kernel("IQ4_NL")


def macs_per_cycle(
    output: Path, models: Path, core: str, x: Array, weight: Array, *, is_tuned: bool
) -> dict[Kernel, float]:
    """Of each kernel on the first rows of `x` and on `weight`, [N, K], by the model of `core`.

    A kernel repeats the same loop for each of its next rows, so more would not change its rate.
    """
    depth = weight.shape[1]
    kernels = [each for each in (*KERNELS, IQ4_NL_DOT) if depth % _block_size(each.weights)[0] == 0]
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
    sizes = map(_block_size, (kernel.activations, kernel.weights))
    x_row, w_row = (depth // elements * size for elements, size in sizes)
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
    operands, values = [], []
    sides = (x, kernel.activations, kernel.rows), (weight, kernel.weights, kernel.columns)
    for matrix, kind, together in sides:
        rows, rounded = in_blocks(matrix, kind)
        blocks = rows.reshape(len(matrix), -1, _block_size(kind)[1])
        operands.append(repacked(blocks, kind, together, kernel.run))
        values.append(rounded.astype(np.float64))
    return checked_rate(guest, kernel.function, operands, values[0] @ values[1].T)


def _block_size(kind: str) -> tuple[int, int]:
    """In elements, and in bytes."""
    elements, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    return elements, size
