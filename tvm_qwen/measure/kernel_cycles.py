"""The modelled cycles of a model's kernels, each from a smaller copy on seeded operands.

So it needs no weights, and takes no longer for a deep model than for one layer.
"""

import contextlib
import functools
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from tvm import relax, tirx

from tvm_qwen.compiler.codegen.lowering import to_loops
from tvm_qwen.compiler.codegen.sources import generate_sources
from tvm_qwen.compiler.codegen.tiles import kernel_stack_bytes
from tvm_qwen.compiler.graph.function import Function, Var
from tvm_qwen.compiler.graph.graph import shape_of
from tvm_qwen.compiler.graph.operator import Operator
from tvm_qwen.compiler.graph.ops.attention import CachedAttention
from tvm_qwen.compiler.graph.ops.paged import CacheStore
from tvm_qwen.compiler.graph.ops.tiled import TiledMatMul
from tvm_qwen.compiler.graph.shapes import at_rows
from tvm_qwen.compiler.passes.call_list import CallList, flatten
from tvm_qwen.compiler.passes.context import Context
from tvm_qwen.kernels.definition import KernelDefinition
from tvm_qwen.kernels.isolation import as_entry, lead_of, shrunk
from tvm_qwen.kernels.operands import seeded_operands
from tvm_qwen.measure.c_package import c_package
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Call, Entry, Tensor
from tvm_qwen.runner.cycles import CycleSource
from tvm_qwen.runner.guest import Guest
from tvm_qwen.schedules.walk import find
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.target.board import Board, load_board
from tvm_qwen.target.toolchain import Toolchain

# The greedy choice of a token, which follows a language model's last kernel.
SAMPLER = "sampler"

# Enough that the cost of entering a kernel does not show when the rest is scaled up.
_MOST_MACS, _MOST_ELEMENTS = 1 << 21, 1 << 18
# Attention's cost is a line in the earlier tokens. Past these two, it is drawn through them.
_CONTEXTS = (128, 256)
_SAMPLING = (
    "static struct tq_sampler sampler; tq_sample(&sampler, (float *)memory->io, {},"
    " &(struct tq_sampling){{.repetition_penalty = 1}}, 0);"
)


class KernelCost(NamedTuple):
    # Of one hart that does it all.
    cycles: float
    # How many harts can share it.
    tasks: int = 1


# Gives the cost of one call of a kernel, by its name and the positions of its rows.
Costs = Callable[[str, range], KernelCost]


@dataclass(frozen=True)
class _Copy:
    """A kernel's smaller copy, as an entry of the same name."""

    function: Function
    operator: Operator | None
    # How many times the copy's work the real one has.
    scale: float = 1


@contextlib.contextmanager
def kernel_costs(
    entries: Sequence[Entry],
    definitions: Mapping[str, relax.Function],
    vocab_size: int | None,
    context: Context,
    toolchain_for: Callable[[Board], Toolchain],
    progress: Progress,
) -> Iterator[tuple[Costs, CycleSource]]:
    """Boots one image that has a copy of each kernel of `entries`."""
    rows_of = {c.kernel: e.max_rows for e in entries for c in e.calls}
    copies = {name: _copy(as_entry(definitions[name], name, n)) for name, n in rows_of.items()}
    progress.advance("Building kernels to model", 0, 1)
    calls = flatten([copy.function for copy in copies.values()], context)
    kernels = {kernel.name: kernel for kernel in calls.kernels}
    kernel_of = {entry.name: kernels[entry.calls[0].kernel] for entry in calls.entries}
    modelled = set[str]()

    @functools.cache
    def run(name: str, rows: int, earlier: int) -> float:
        if name == SAMPLER:
            operands = [np.random.default_rng(0).standard_normal(vocab_size or 0, np.float32)]
        else:
            definition = KernelDefinition(kernel_of[name].definition, rows)
            operands = seeded_operands(definition, earlier + rows)
        for values, place in zip(operands, guest.package.program.entry(name).inputs, strict=False):
            guest.write(replace(place, shape=values.shape, per_row=False), values)
        return guest.call(name, rows).cycles or 0

    @functools.cache
    def cost(name: str, positions: range) -> KernelCost:
        if name == SAMPLER:
            return KernelCost(run(name, 1, 0))
        copy, rows, earlier = copies[name], len(positions), 0
        if isinstance(copy.operator, CachedAttention):
            earlier = min(positions.start, copy.operator.window or positions.start)
        near, far = _CONTEXTS
        cycles = run(name, rows, min(earlier, far))
        if earlier > far:
            cycles += (cycles - run(name, rows, near)) * (earlier - far) / (far - near)
        if name not in modelled:
            modelled.add(name)
            progress.advance("Modelling kernels", len(modelled), len(copies), name)
        tasks = _tasks(kernel_of[name].function, rows)
        return KernelCost(cycles * copy.scale, math.ceil(tasks * copy.scale))

    with tempfile.TemporaryDirectory(prefix="tvm-qwen-") as folder:
        toolchain = toolchain_for(_on_qemu(context.target.board, Path(folder, "board")))
        package = _package(Path(folder, "package"), calls, vocab_size, context, toolchain)
        progress.advance("Building kernels to model", 1, 1)
        with Guest(package, count_cycles=True) as guest:
            assert guest.cycle_source
            yield cost, guest.cycle_source


def _copy(function: Function) -> _Copy:
    """A product keeps its rows and its depth, so that it runs the same tiles as long."""
    lead = lead_of(function)
    operator = function.nodes[lead].operator if lead in function.nodes else None

    def size(var: Var) -> int:
        shape = at_rows(shape_of(var), function.max_rows)
        if isinstance(operator, TiledMatMul):
            return math.prod(shape[:-1]) * math.ceil(shape[-1] / operator.plan.tile_columns)
        return shape[1] if isinstance(operator, CacheStore) else math.prod(shape)

    shape, rows, columns = at_rows(shape_of(lead), function.max_rows), None, None
    if isinstance(operator, TiledMatMul):
        width = operator.plan.tile_columns
        columns = width * math.ceil(_MOST_MACS / max(1, operator.macs((*shape[:-1], width))))
    elif size(lead) > _MOST_ELEMENTS:
        rows = math.ceil(_MOST_ELEMENTS / shape[-1])
    with contextlib.suppress(ValueError, IndexError):  # it cannot shrink
        smaller = shrunk(function, rows, columns, max(_CONTEXTS) + function.max_rows)
        return _Copy(smaller, operator, size(lead) / max(1, size(lead_of(smaller))))
    return _Copy(function, operator)


def _tasks(function: tirx.PrimFunc, rows: int) -> int:
    loops = (loop for loop in find(function.body, tirx.For) if loop.kind == tirx.ForKind.PARALLEL)
    return max((at_rows((loop.extent,), rows)[0] for loop in loops), default=1)


def _on_qemu(board: Board, folder: Path) -> Board:
    """A board that QEMU has no machine for lends its tiles and its CPU to `virt`."""
    if board.spec.qemu and not board.platform.is_hosted:
        return board
    virt = load_board("qemu-virt")
    shutil.copytree(virt.folder, folder, copy_function=shutil.copyfile)
    for name, path in board.own_files().items():
        if (name.startswith("tiles/") or name.endswith(".h")) and not (folder / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
    lent = {name: getattr(board.spec, name) for name in ("features", "vlen", "instructions")}
    spec = msgspec.structs.replace(virt.spec, **lent)
    return replace(board, folder=folder, spec=spec, is_built_in=False)


def _package(
    folder: Path, calls: CallList, vocab_size: int | None, context: Context, toolchain: Toolchain
) -> Package:
    loops = {kernel.name: to_loops(kernel.function) for kernel in calls.kernels}
    sources = generate_sources(calls, loops, [], context.target, SILENT)
    for unused in ("model.c", "model.h", "tile_checks.c"):
        sources.pop(unused, None)
    entries = []
    for entry in calls.entries:
        (call,), (tensors,) = entry.calls, calls.arguments[entry.name]
        pointers = "".join(f"(void *)(memory->io + {tensor.offset}), " for tensor in tensors)
        own = replace(entry, inputs=tuple(tensors), calls=(Call(entry.name, entry.name),))
        entries.append((own, f"{call.kernel}(scope, {pointers}rows);"))
    if vocab_size:
        sources["sampler.h"] = '#include "tq_sampler.h"\n'
        logits = Tensor("logits", "float32", (vocab_size,), "io", 0)
        entry = Entry(SAMPLER, 1, (logits,), (), (Call(SAMPLER, SAMPLER),))
        entries.append((entry, _SAMPLING.format(vocab_size)))
    frames = (kernel_stack_bytes(loops[k.name], k, context.target) for k in calls.kernels)
    return c_package(folder, toolchain, 1, entries, sources, stack_bytes=max(frames, default=0))
