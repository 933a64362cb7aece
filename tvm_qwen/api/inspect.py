"""The `inspect` command."""

import dataclasses
import json
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import msgspec

from tvm_qwen.api.cache import families_of, is_package, package_for
from tvm_qwen.api.keywords import Source
from tvm_qwen.compiler.frontend.source import resolve, with_defaults
from tvm_qwen.compiler.options import CompileFlags, CompileOptions
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.package.metadata import TileUse, tiles_by_kernel
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Program
from tvm_qwen.package.signature import Signature, signature
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.options import POSITIVE, Option, check_options
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.system.schema import SchemaError
from tvm_qwen.system.whole_file import check_writable
from tvm_qwen.target.chip import Chip
from tvm_qwen.target.memory_map import MemoryMap
from tvm_qwen.timing.llvm import find_llvm_mca

if TYPE_CHECKING:
    from tvm_qwen.compiler.pipeline import BuildPlan
    from tvm_qwen.measure.estimate import Estimate

_chip = partial(Option, group="what a chip could do")
_figure = partial(_chip, metavar="X", within=POSITIVE)


@dataclass(frozen=True)
class KernelUse:
    """A kernel's calls in one entry, with their multiply-accumulates at the entry's most rows."""

    entry: str
    kernel: str
    calls: int
    macs: int
    tiles: tuple[TileUse, ...] = ()


@dataclass(frozen=True)
class Inspection:
    """What a package holds, or what a model's package would."""

    # None for a model, of which nothing is built.
    package: Package | None
    target: str
    options: Mapping[str, Any]
    extras: Mapping[str, Any]
    program: Program
    memory_map: MemoryMap
    # The bits in a vector register, or None for scalar kernels.
    vlen: int | None = None
    # Only when asked for.
    estimate: "Estimate | None" = None

    @property
    def signature(self) -> Signature:
        return signature(self.program, self.extras)

    @property
    def kernels(self) -> list[KernelUse]:
        calls: Counter[tuple[str, str]] = Counter()
        macs: Counter[tuple[str, str]] = Counter()
        for entry in self.program.entries:
            for call in entry.calls:
                calls[entry.name, call.kernel] += 1
                macs[entry.name, call.kernel] += call.macs
        try:
            tiles = tiles_by_kernel(self.extras)
        except SchemaError as error:
            raise InputError(f"the package's list of tiles is damaged: {error}") from None
        return [
            KernelUse(entry, kernel, calls[entry, kernel], work, tiles.get(kernel, ()))
            for (entry, kernel), work in macs.most_common()
        ]

    def to_json(self) -> dict[str, Any]:
        memory_map = self.memory_map
        return {
            "kind": "package" if self.package else "model",
            "target": self.target,
            "harts": memory_map.harts,
            "vlen": self.vlen,
            **dataclasses.asdict(self.signature),
            "options": self.options,
            "language_model": self.extras.get("language_model"),
            "embedding": self.extras.get("embedding"),
            "weight_bytes": sum(memory_map.weight_sizes),
            "cache_bytes": memory_map.state.size,
            "workspace_bytes": memory_map.workspace.size,
            "memory_bytes": memory_map.used_bytes,
            "memory_map": msgspec.to_builtins(memory_map.regions),
            "memories": [
                msgspec.to_builtins(memory) | {"used_bytes": memory_map.bytes_in(memory)}
                for memory in memory_map.memories
            ],
            "kernels": json.loads(msgspec.json.encode(self.kernels)),
            "tools": self.package and self.package.metadata.tools,
            **({"estimate": self.estimate.to_json()} if self.estimate else {}),
        }


def inspect(
    source: Source,
    *,
    estimate: Annotated[
        bool, _chip("the work and, with --mtune, the cycles of prefill and decoding")
    ] = False,
    clock_hz: Annotated[float | None, _figure("such as 1.6e9 (default: from board.toml)")] = None,
    macs_per_cycle: Annotated[
        float | None, _figure("of all harts, in place of a core's model")
    ] = None,
    memory_bytes_per_second: Annotated[float | None, _figure("from RAM (likewise)")] = None,
    prompt_tokens: Annotated[int | None, _chip("in the prefill (default: one chunk)", "N")] = None,
    report: Annotated[
        str | os.PathLike[str] | None, _chip("for a page with the kernels on a roofline", "DIR")
    ] = None,
    progress: Progress = SILENT,
    **flags: Unpack[CompileFlags],
) -> Inspection:
    """Checks and describes a package, or plans a model's without building it.

    Any of the chip's figures, `prompt_tokens` or `report` implies `estimate`. A checkpoint needs
    only its config.json.
    """
    check_options(inspect, locals())
    chip = Chip(clock_hz, macs_per_cycle, memory_bytes_per_second)
    estimate = estimate or chip != Chip() or prompt_tokens is not None or report is not None
    if report is not None:
        check_writable(Path(report) / "estimate.html")
    built: Package | BuildPlan
    if isinstance(source, Package) or is_package(source):
        built = package_for(source, progress, **flags)
        described = built.options, built.extras, built.program, built.memory_map
        found = Inspection(built, built.board.name, *described, built.vlen)
    else:
        built = _plan(os.fspath(source), flags, progress, fetches_weights=not estimate)
        chosen = built.options.to_json() | {"harts": built.memory_map.harts}
        described = chosen, built.extras, built.program, built.memory_map
        found = Inspection(None, built.target.board.name, *described, built.target.vlen)
    if not estimate:
        return found
    result = _estimate(found, built, chip, prompt_tokens, report, progress)
    if report is not None:
        from tvm_qwen.reports.estimate import write_report

        name = source.path if isinstance(source, Package) else source
        write_report(Path(report), os.fspath(name), result)
    return dataclasses.replace(found, estimate=result)


def _plan(
    source: str, flags: CompileFlags, progress: Progress, *, fetches_weights: bool
) -> "BuildPlan":
    if os.path.basename(source) == "config.json" and os.path.isfile(source):  # noqa: PTH113, PTH119
        source = os.fspath(Path(source).parent)
    options = CompileOptions(**with_defaults(source, flags, progress))
    path = resolve(source, progress, families_of(flags), with_weights=fetches_weights)

    from tvm_qwen.compiler.extensions import Extensions
    from tvm_qwen.compiler.frontend.model import outline_model
    from tvm_qwen.compiler.pipeline import design, read

    extensions = Extensions.of(options.plugins)
    if path.is_dir() and not any(path.glob("**/*.safetensors")):
        progress.note(
            f"{source} is planned from its config.json alone, as if its weights were usual."
        )
        model = read(
            outline_model(path, options, extensions.families).to_relax(), options, extensions
        )
    else:
        model = read(path, options, extensions, progress)
    return design(model, options, extensions.rules, progress)


def _estimate(
    found: Inspection,
    source: "Package | BuildPlan",
    figures: Chip,
    prompt_tokens: int | None,
    report: str | os.PathLike[str] | None,
    progress: Progress,
) -> "Estimate":
    from tvm_qwen.compiler.codegen.definitions import Definitions
    from tvm_qwen.measure.estimate import Workload, estimate_of
    from tvm_qwen.measure.kernel_cycles import kernel_costs
    from tvm_qwen.measure.rebuilding import rebuilding

    facts = found.extras.get("language_model")
    if isinstance(source, Package):
        board, core = source.board, source.mtune
        definitions = Definitions.needed_by("--estimate", source)
        if facts is not None:
            LanguageModel.of(source)  # refuses damaged facts
    else:
        board, core = source.target.board.spec, source.target.mtune
        definitions = Definitions.planned(source.calls, found.memory_map.weight_offsets)
    chip = figures.on(
        board, found.memory_map.harts, core, is_named=bool(found.options.get("mtune"))
    )
    computes = chip.clock_hz and (chip.core or chip.macs_per_cycle)
    if report is not None and not (computes and chip.rate_of("weights")):
        raise InputError(
            "--report needs --mtune, --clock-hz and --memory-bytes-per-second; give those too"
        )
    workload = Workload.of(found.program, facts, prompt_tokens)
    if not chip.core:
        return estimate_of(workload, definitions, chip)
    find_llvm_mca()  # before the kernels are built
    kernels = workload.entries, definitions.functions, workload.vocab_size
    with rebuilding(source) as tools, kernel_costs(*kernels, *tools, progress) as model:
        return estimate_of(workload, definitions, chip, *model)
