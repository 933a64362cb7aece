"""The files of `validate --report`. The JSON is the record: it goes first and comes last."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from tvm_qwen.compiler.frontend.hashes import model_hashes
from tvm_qwen.package.checksum import checksum
from tvm_qwen.package.metadata import IMAGE, METADATA
from tvm_qwen.reports import validation_text as summary
from tvm_qwen.reports.charts import Point, Series, bar_chart, line_chart
from tvm_qwen.reports.memory import MEMORY_HEADER, memory_rows, region_sizes
from tvm_qwen.reports.page import Page, Tone
from tvm_qwen.runner.boot_flags import BootFlags
from tvm_qwen.runner.launch import launcher_for
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import os_errors
from tvm_qwen.system.progress import Progress
from tvm_qwen.system.resources import library_versions
from tvm_qwen.system.text import counted, duration_text, size_text, strict_json
from tvm_qwen.system.whole_file import check_writable, write_whole
from tvm_qwen.validation.result import NodeCheck, Validation

FORMAT, FORMAT_VERSION = "tvm-qwen validation", 1
JSON_FILE, HTML_FILE, MARKDOWN_FILE = "validation.json", "validation.html", "validation.md"

_TONES: dict[str, Tone] = {"PASS": "good", "FAIL": "bad", "PARTIAL": "unsure"}


def withdraw(folder: Path) -> None:
    """Removes an older report, so that a run which ends early cannot leave its PASS behind."""
    for name in (JSON_FILE, HTML_FILE, MARKDOWN_FILE):
        with os_errors(f"cannot write {folder / name}"):
            (folder / name).unlink(missing_ok=True)
        check_writable(folder / name)


def publish(
    folder: Path,
    result: Validation,
    model: Path,
    inputs: Mapping[str, Array],
    boot: BootFlags,
    progress: Progress,
) -> None:
    package = result.package
    hashes = {
        "model": model_hashes(model, progress),
        "inputs": {
            name: xxhash.xxh3_128_hexdigest(each.tobytes()) for name, each in inputs.items()
        },
        "package": {METADATA: checksum(package.path / METADATA).xxh3_128}
        | {
            name: package.metadata.files[name].xxh3_128
            for name in (IMAGE, package.metadata.weights_file.name)
        },
    }
    ran_on = launcher_for(package.board, boot).tools(boot)
    tools = {"compiling": dict(package.metadata.tools), "validating": library_versions() | ran_on}
    record: dict[str, Any] = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        **result.to_json(),
        "options": package.options,
        "hash": "XXH3-128",
        "hashes": hashes,
        "tools": tools,
    }
    page = _page(result, hashes, tools)
    try:
        write_whole(folder / HTML_FILE, page.html())
        write_whole(folder / MARKDOWN_FILE, page.markdown())
        write_whole(folder / JSON_FILE, strict_json(record, indent=1) + "\n")
    except BaseException:
        withdraw(folder)
        raise


def _page(
    result: Validation,
    hashes: Mapping[str, Mapping[str, str]],
    tools: Mapping[str, Mapping[str, str]],
) -> Page:
    package, page = result.package, Page(f"Validation against {result.model}")
    page.banner(result.verdict, summary.reason(result), _TONES[result.verdict])
    for remark in summary.remarks(result):
        page.paragraph(remark)
    if result.outputs:
        page.heading("Outputs")
        for question, outputs in summary.questions(result).items():
            page.paragraph(question)
            failed = [index for index, output in enumerate(outputs) if output.failure]
            page.table(*summary.output_table(outputs), marked=failed)
    if table := summary.text_table(result):
        page.heading("Text")
        page.table(*table)
    if result.nodes:
        _add_layers(page, result.nodes, result.first_divergence)

    page.heading("Timing")
    where = f"{package.board.name}, {counted(package.harts, 'hart')}"
    names = {"guest": f"{where}, {package.options.get('numerics')}", "reference": result.reference}
    page.table(("run", "time"), [(names[k], duration_text(v)) for k, v in result.seconds.items()])

    page.heading("Memory map")
    page.chart(bar_chart(list(region_sizes(package.memory_map).items()), "Memory", size_text))
    page.table(MEMORY_HEADER, memory_rows(package.memory_map))

    page.heading("Provenance")
    for header, groups, folded in (
        (("step", "tool", "version"), tools, ""),
        (("of", "name", "XXH3-128"), hashes, "Hashes"),
    ):
        rows = [(group, *item) for group, items in groups.items() for item in items.items()]
        page.table(header, rows, folded=folded)
    return page


def _add_layers(page: Page, nodes: Sequence[NodeCheck], first: NodeCheck | None) -> None:
    def points(field: str) -> list[Point]:
        return [
            Point(index, error / (node.scale or 1), f"{node.module or node.node}: {error:.2e}")
            for index, node in enumerate(nodes)
            if (error := getattr(node, field)) is not None
        ]

    fields = {"own": "error", "inherited": "inherited_error", "at padded positions": "padded_error"}
    series = [Series(name, found) for name, field in fields.items() if (found := points(field))]
    starts = {node.layer: index for index, node in reversed(list(enumerate(nodes)))}
    ticks = {float(index): str(layer) for layer, index in starts.items() if layer is not None}
    page.heading("Error by layer")
    page.chart(
        line_chart(
            series,
            "layer" if ticks else "node",
            "largest error / largest value",
            log=True,
            x_ticks=dict(sorted(ticks.items())),
            mark=series[0].points[nodes.index(first)] if first and first in nodes else None,
        )
    )
    page.paragraph("In each layer, the first node that departs, or else the nearest to it:")
    for shown, folded in ((summary.worst_by_layer(nodes), ""), (nodes, "Every node")):
        departing = [index for index, node in enumerate(shown) if node.departs]
        page.table(*summary.node_table(shown), marked=departing, folded=folded)
