"""One MatMul of ours, compiled as a model's would be, and its cycles."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gguf_blocks import in_blocks
from tvm_qwen.compiler.frontend.gguf.blocks import BLOCK_TYPES
from tvm_qwen.compiler.frontend.model import Model
from tvm_qwen.compiler.graph.function import Function, Origin
from tvm_qwen.compiler.graph.graph import Graph
from tvm_qwen.compiler.graph.ops.matmul import MatMul
from tvm_qwen.compiler.graph.weight import Quantized, Weight
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.pipeline import build, design
from tvm_qwen.runner.guest import Guest
from tvm_qwen.runner.objectives import CYCLES
from tvm_qwen.system.arrays import Array

# Of the result's norm. These catch a wrong kernel; the tests hold each format to the bit.
_TOLERANCE, _TOLERANCE_OF_ROUNDING_TO_4_BITS = 0.02, 0.12


class Product(NamedTuple):
    rows: int
    # The GGUF type that the weight comes in and is kept in. None is floats, for the mode to round.
    kept: str | None = None


def macs_per_cycle(
    output: Path, options: CompileOptions, products: Sequence[Product], x: Array, weight: Array
) -> dict[Product, float]:
    """Of each product of the first rows of `x` and `weight`, [N, K], without packing `x`."""
    weights = {kept: _weight(weight, kept) for kept in {each.kept for each in products}}
    entries = [_function(each, weights[each.kept]) for each in products]
    package = build(design(Model(entries), options), output, options.resolve_toolchain()).package
    rates = {}
    with CYCLES.guest(package, {}) as guest:
        for each, entry in zip(products, entries, strict=True):
            rounds_to_4_bits = options.mode.numerics == "int4" and not each.kept
            tolerance = _TOLERANCE_OF_ROUNDING_TO_4_BITS if rounds_to_4_bits else _TOLERANCE
            operands = x[: each.rows], weights[each.kept].load()
            rates[each] = _checked_rate(guest, entry.name, *operands, tolerance)
    return rates


def _weight(values: Array, kept: str | None) -> Weight:
    if not kept:
        return Weight("floats", values.shape, "float32", lambda: values)
    kind, (rows, rounded) = BLOCK_TYPES[kept], in_blocks(values, kept)
    levels, scales, offsets = (
        partial(lambda part: part(rows.view(kind.fields).ravel()).reshape(len(rows), -1), each)
        for each in (kind.levels, kind.scales, kind.offsets)
    )
    given = Quantized(kind.bits, kind.group, levels, scales, None, offsets if kind.minima else None)
    return Weight(kept, values.shape, "float32", lambda: rounded, quantized=given)


def _function(product: Product, weight: Weight) -> Function:
    graph = Graph(f"{weight.name}_{product.rows}")
    graph.origin = Origin(graph.name)
    x = graph.input(f"x_{graph.name}", (product.rows, weight.shape[1]), "float32")
    y = graph.apply(MatMul("general"), x, graph.transpose(graph.weight(weight)))
    return graph.finish({f"y_{graph.name}": y})


def _checked_rate(guest: Guest, name: str, x: Array, weight: Array, tolerance: float) -> float:
    entry = guest.package.program.entry(name)
    guest.write(entry.inputs[0], x)
    cycles = CYCLES.measure(guest, name, 1)
    right = x.astype(np.float64) @ weight.T
    if not np.linalg.norm(guest.read(entry.outputs[0]) - right) <= tolerance * np.linalg.norm(
        right
    ):
        raise SystemExit(f"our MatMul {name} does not give the product of its operands")
    # The calls before the one that multiplies quantise and pack the activations.
    first = next(n for n, call in enumerate(entry.calls) if call.macs)
    return x.size * len(weight) / sum(cycles[first:])
