"""tvm-qwen inspect"""

from argparse import ArgumentParser, Namespace

import tvm_qwen
from tvm_qwen.api.inspect import Inspection, KernelUse
from tvm_qwen.cli import flags
from tvm_qwen.cli.console import Console
from tvm_qwen.reports.memory import MEMORY_HEADER, memory_rows
from tvm_qwen.system.text import counted, shape_text

_SLOWEST_KERNELS = 8


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--kernels", action="store_true", help="list the kernels and their tiles, heaviest first"
    )
    flags.add(parser, tvm_qwen.inspect)


def execute(args: Namespace, console: Console) -> int:
    found = flags.call(tvm_qwen.inspect, args, progress=console)
    if args.json:
        console.json(found.to_json())
        return 0

    console.print(
        f"{'Package' if found.package else 'Planned, not built:'} {args.source} for "
        f"{found.target}, {counted(found.memory_map.harts, 'hart')}, "
        f"{found.options.get('numerics')} numerics"
        + (f" in groups of {group}" if (group := found.options.get("group_size")) else "")
        + (f", vector registers of {found.vlen} bits" if found.vlen else "")
    )
    if facts := found.extras.get("language_model"):
        console.print(
            f"{counted(facts['max_batch'], 'sequence')} of up to {facts['max_length']:,} tokens, "
            f"in {counted(facts['cache_blocks'], 'cache block')} of {facts['block_tokens']}"
        )
        if slots := facts.get("state_slots"):
            console.print(f"Recurrent state in {slots} slots")
    if embedding := found.extras.get("embedding"):
        console.print(f"An embedding model, pooled by {', '.join(embedding['pooling'])}")
    for header, rows in _tables(found, kernels=args.kernels).items():
        console.print()
        console.table(rows, header)
    if found.estimate:
        _print_estimate(found, console, all_kernels=args.kernels)
    if args.report:
        console.print(f"Wrote estimate.html and estimate.md to {args.report}")
    return 0


def _print_estimate(found: Inspection, console: Console, *, all_kernels: bool) -> None:
    from tvm_qwen.reports.estimate import doubling_table, kernel_table, remarks, summary_table

    assert found.estimate
    estimate, tables = found.estimate, []
    if estimate.source:
        most = None if all_kernels else _SLOWEST_KERNELS
        tables += [kernel_table(*each, most) for each in estimate.phases.items()]
    tables.append(summary_table(estimate))
    if estimate.decode.doubling:
        tables.append(doubling_table(estimate))
    for table in tables:
        console.print()
        console.table(*table)
    console.print()
    if "language_model" not in found.extras:
        console.print("A graph keeps no cache, so each decoded token costs a whole pass.")
    for remark in remarks(estimate):
        console.print(remark)


def _tables(found: Inspection, *, kernels: bool) -> dict[tuple[str, ...], list[tuple[str, ...]]]:
    sides = {"input": found.signature.inputs, "output": found.signature.outputs}
    tables: dict[tuple[str, ...], list[tuple[str, ...]]] = {
        ("tensor", "name", "type", "shape"): [
            (side, port.name, port.dtype, shape_text(port.shape))
            for side, ports in sides.items()
            for port in ports
        ],
        MEMORY_HEADER: memory_rows(found.memory_map),
        ("entry", "most rows", "calls", "kernels", "multiply-accumulates"): [
            (
                entry.name,
                str(entry.max_rows),
                f"{len(entry.calls):,}",
                str(len({call.kernel for call in entry.calls})),
                f"{sum(call.macs for call in entry.calls):,}",
            )
            for entry in found.program.entries
        ],
    }
    if kernels:
        tables["kernel", "entry", "calls", "multiply-accumulates", "tile"] = [
            (use.kernel, use.entry, f"{use.calls:,}", f"{use.macs:,}", _tiles(use))
            for use in found.kernels
        ]
    if found.package:
        tables["built with", "version"] = list(found.package.metadata.tools.items())
    return tables


def _tiles(use: KernelUse) -> str:
    """A board's own tile is shown with its file."""
    return ", ".join(
        f"{tile.name} ({tile.file})" if tile.file.startswith("board/") else tile.name
        for tile in use.tiles
    )
