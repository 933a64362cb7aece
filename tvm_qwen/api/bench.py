"""The `bench` command."""

import contextlib
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Unpack

from tvm_qwen.compiler.extensions import Extensions
from tvm_qwen.compiler.options import CompileFlags, CompileOptions
from tvm_qwen.compiler.passes.context import Context
from tvm_qwen.compiler.pipeline import read
from tvm_qwen.compiler.recorded import Recorded
from tvm_qwen.measure import rival
from tvm_qwen.measure.bench_result import BenchResult, Kernel
from tvm_qwen.measure.floor import fma_floor
from tvm_qwen.measure.host import measured_on
from tvm_qwen.measure.slices import (
    FEWEST_COLUMNS,
    SLICE_WORK,
    KernelSlice,
    Shape,
    build_slices,
    describe,
    sliced,
)
from tvm_qwen.measure.turns import TimedBuild, interleave
from tvm_qwen.measure.workload import Use, kernel_uses, plans_for
from tvm_qwen.reports.bench import REPORT, write_report
from tvm_qwen.runner.guest import Guest
from tvm_qwen.schedules.choices import Chooser, MatmulShape, Numerics, Overridden
from tvm_qwen.schedules.formats import FORMATS
from tvm_qwen.schedules.formats.format import QuantizedFormat
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.system.whole_file import check_writable

# No built-in float tile is taller, so a float slice can be this short.
_FEWEST_FLOAT_ROWS = 4
# A user's C may have taller tiles, or pack in the call, and gets more work to spread that over.
_UNKNOWN_RIVAL_WORK = 8 * SLICE_WORK
# Far above rounding, and far below what a wrong index gives.
_TOLERANCE = 1e-4
_QUANTIZED_TOLERANCE = 3e-2


def bench(
    model: str | os.PathLike[str],
    *,
    against: str | os.PathLike[str] | None = None,
    repeat: int = 9,
    full: bool = False,
    report: str | os.PathLike[str] | None = None,
    qemu: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    verbose: bool = False,
    progress: Progress = SILENT,
    **flags: Unpack[CompileFlags],
) -> BenchResult:
    """Times the MatMuls and Softmaxes of `model`: hand-written, and ours untuned and tuned.

    `against` is a C file to take the place of both hand-written rivals. `full` times whole
    kernels, not slices.
    """
    options = CompileOptions(**flags)
    if repeat < 1:
        raise InputError(f"--repeat {repeat}: give 1 or more")
    source = rival.BASELINE if against is None else Path(against)
    rival.read_source(source)
    if report:
        check_writable(Path(report) / REPORT)
    target = options.resolve_target()
    toolchain, harts = options.resolve_toolchain(), target.harts
    original = options.matmul_rhs_layout == "original"
    recorded = Recorded(target, options.tuning_records, progress)
    choosers = {
        "untuned": Chooser(target),
        "tuned": Overridden(recorded, options.matmul_tile, original=original),
    }

    entries = read(model, options, Extensions.of(options.plugins), progress).entries
    modes: dict[Numerics, None] = {"fp32": None, "fixed": None, options.numerics: None}
    found = {
        mode: kernel_uses(entries, Context(target, mode, Chooser(target), progress=progress))
        for mode in modes
    }
    for use in itertools.chain(*found.values()):
        plans_for(recorded, use.group)
    recorded.note_unused()
    uses = {mode: list(filter(_is_compared, found[mode])) for mode in modes}
    if not uses["fp32"]:
        raise InputError(f"{model} has no MatMul or Softmax, which are what `bench` compares")
    kernels = _distinct(uses["fp32"])

    def cut(shape: Shape) -> Shape:
        return shape if full else _slice(shape, harts, is_baseline=against is None)

    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tvm-qwen-")))
        slices = _slices(kernels, cut, uses["fp32"], None)
        rivals = rival.BUILT_IN if against is None else {source.name: ""}
        timed_builds = []
        for n, (name, defines) in enumerate(rivals.items()):
            output = folder / f"rival{n}"
            package = rival.build_rival(output, source, slices, toolchain, harts, defines)
            timed_builds.append(TimedBuild(name, package, slices, _TOLERANCE))
        for mode in modes:
            for kind, chooser in choosers.items():
                name = f"{mode} {kind}"
                progress.advance("Building", len(timed_builds) - len(rivals), 2 * len(modes), name)
                slices = _slices(kernels, cut, uses[mode], chooser)
                own = dataclasses.replace(options, numerics=mode)
                package = build_slices(folder / name, slices, own, toolchain)
                tolerance = (
                    _QUANTIZED_TOLERANCE
                    if isinstance(FORMATS[mode], QuantizedFormat)
                    else _TOLERANCE
                )
                timed_builds.append(TimedBuild(name, package, slices, tolerance))
        progress.advance("Building", 2 * len(modes), 2 * len(modes))

        guests = [
            cleanup.enter_context(Guest(c.package, qemu=qemu, timeout=timeout, verbose=verbose))
            for c in timed_builds
        ]
        for guest in guests[: len(rivals)]:
            rival.pack_weights(guest, timed_builds[0].slices)
        floor = cleanup.enter_context(fma_floor(toolchain, qemu))
        interleave(timed_builds, guests, floor, repeat, progress)
        builds = tuple(map(TimedBuild.result, timed_builds, guests))

    listed = tuple(
        Kernel(
            stage,
            describe(shape),
            calls,
            getattr(shape, "macs", 0),
            timed_as=describe(cut(shape)),
            timed_in_integers_as=describe(cut(_as(shape, "fixed"))),
        )
        for (stage, shape), calls in kernels.items()
    )
    result = BenchResult(listed, builds, floor.nanoseconds, harts, measured_on(toolchain, qemu))
    if report:
        write_report(Path(report), os.fspath(model), result)
    return result


def _is_compared(use: Use) -> bool:
    return isinstance(use.shape, MatmulShape) or use.shape.operator == "softmax"


def _as(shape: Shape, numerics: Numerics) -> Shape:
    return shape._replace(numerics=numerics) if isinstance(shape, MatmulShape) else shape


def _distinct(uses: Sequence[Use]) -> dict[tuple[str, Shape], int]:
    calls: dict[tuple[str, Shape], int] = {}
    for use in uses:
        calls[use.stage, use.shape] = calls.get((use.stage, use.shape), 0) + use.count
    return calls


def _slice(shape: Shape, harts: int, *, is_baseline: bool) -> Shape:
    """What is timed of `shape`. Wide enough that all harts get their share of its columns."""
    if not (isinstance(shape, MatmulShape) and shape.is_float):
        return sliced(shape, SLICE_WORK * harts)
    if is_baseline:
        return sliced(shape, SLICE_WORK * harts, _FEWEST_FLOAT_ROWS, FEWEST_COLUMNS * harts)
    return sliced(shape, _UNKNOWN_RIVAL_WORK * harts)


def _slices(
    kernels: Iterable[tuple[str, Shape]],
    cut: Callable[[Shape], Shape],
    uses: Sequence[Use],
    chooser: Chooser | None,
) -> list[KernelSlice]:
    """The same kernels in the numerics of `uses`, each planned as in its model."""
    by_kernel = {(use.stage, _as(use.shape, "fp32")): use for use in uses}
    slices = []
    for n, kernel in enumerate(kernels):
        use = by_kernel[kernel]
        plan = plans_for(chooser, use.group)[use.group.index(use.shape)] if chooser else None
        slices.append(KernelSlice(f"kernel{n}", use.shape, cut(use.shape), plan))
    return slices
