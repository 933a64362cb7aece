"""Compiles a graph that a test has built, and runs it."""

import contextlib
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tvm_qwen.compiler.frontend.model import Model
from tvm_qwen.compiler.graph.weight import Quantized, Weight
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.pipeline import build, design
from tvm_qwen.runner.guest import Guest

# Without optimisation, which is most of what a sanitized build costs.
SANITIZED = {
    "target": "host",
    "cc": "gcc -O0 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all",
}
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc for its sanitizers")


def compile_function(function, output, **flags):
    return compile_entries([function], output, **flags)


def compile_entries(functions, output, **flags):
    plan = design(Model(functions), CompileOptions(**{"harts": 1, **flags}))
    options = plan.options
    return build(plan, output, options.resolve_toolchain()).package


def forward(guest, inputs, rows=1, index=0):
    """The outputs of one of a guest's entries."""
    entry = guest.package.program.entries[index]
    for tensor in entry.inputs:
        guest.write(tensor, inputs[tensor.name])
    guest.call(entry.name, rows)
    return {t.name: guest.read(t, rows if t.per_row else None) for t in entry.outputs}


@contextlib.contextmanager
def booted(function, **flags):
    with tempfile.TemporaryDirectory() as folder:
        package = compile_function(function, Path(folder) / "package", **flags)
        with Guest(package, timeout=120) as guest:
            yield guest


def run_function(function, inputs, **flags):
    with booted(function, **flags) as guest:
        return forward(guest, inputs)


def run_functions(runs, **flags):
    """The outputs for each (function, inputs), as entries of one package that share kernels."""
    entries = []
    for n, (function, _) in enumerate(runs):
        weights = {var: replace(w, name=f"{n}/{w.name}") for var, w in function.weights.items()}
        entries.append(replace(function, name=f"entry{n}", weights=weights))
    with tempfile.TemporaryDirectory() as folder:
        package = compile_entries(entries, Path(folder) / "package", **flags)
        with Guest(package, timeout=120) as guest:
            return [forward(guest, inputs, index=n) for n, (_, inputs) in enumerate(runs)]


def quantized_weight(name, shape, grid, rng):
    half, blocks = 1 << grid.bits - 1, (*shape[:-1], -(-shape[-1] // grid.block))
    levels = rng.integers(-half, half, shape, np.int8)
    sizes = rng.choice([-1, 1], blocks) * 2 ** rng.uniform(-11, -4, blocks)
    scales = sizes.astype(np.float16).astype(np.float32)
    zeros = rng.integers(-half, half, blocks, np.int8) * grid.has_zeros
    # Of any size that the levels' own values have, and with few bits, as a file's FP16 has.
    offsets = np.zeros_like(scales)
    if grid.has_offsets:
        offsets = np.ldexp(rng.integers(-half * 8, half * 8, blocks) / 8, np.frexp(scales)[1] - 1)
        offsets = offsets.astype(np.float32)
    block = np.arange(shape[-1]) // grid.block
    values = (levels.astype(np.float32) - zeros[..., block]) * scales[..., block]
    values += offsets[..., block]
    given = Quantized(grid.bits, grid.block, lambda: levels, lambda: scales)
    given = replace(given, zeros=lambda: zeros) if grid.has_zeros else given
    given = replace(given, offsets=lambda: offsets) if grid.has_offsets else given
    return Weight(name, shape, "float32", lambda: values, quantized=given)
