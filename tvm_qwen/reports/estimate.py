"""An estimate in tables and words, and the page of `inspect --report`."""

from pathlib import Path

from markupsafe import Markup

from tvm_qwen.measure.estimate import Estimate, Phase
from tvm_qwen.reports.charts import Point, Series, bar_chart, line_chart
from tvm_qwen.reports.page import Page
from tvm_qwen.system.text import counted
from tvm_qwen.system.whole_file import write_whole

REPORT = "estimate.html"
Table = tuple[list[tuple[str, ...]], tuple[str, ...]]


def rate_text(rate: float) -> str:
    return f"{rate:,.1f}" if rate >= 10 else f"{rate:.3g}"


def summary_table(estimate: Estimate) -> Table:
    def cells(name: str, phase: Phase) -> dict[str, str]:
        work, rate = phase.work, phase.tokens_per_second
        counts = {"tokens": phase.tokens, "multiply-accumulates": work.macs}
        counts |= {"bytes read": work.bytes, "of the cache": work.cache_bytes}
        counts |= {"cycles": phase.cycles} if phase.chip.core else {}
        return {
            "estimate": name,
            **{title: f"{count:,}" for title, count in counts.items()},
            **{f"tokens/s by {by}": rate_text(limit) for by, limit in phase.limits.items()},
            **({"tokens/s": rate_text(rate), "bound": str(phase.bound)} if rate else {}),
        }

    return _table([cells(*each) for each in estimate.phases.items()])


def kernel_table(name: str, phase: Phase, most: int | None = None) -> Table:
    """Where the time goes, the slowest first."""
    rows, chip = [], phase.chip
    for kernel, share in phase.shares[:most]:
        row = {f"{name}: kernel": kernel.name, "calls": f"{kernel.calls:,}"}
        row |= {"share": f"{share:.1%}", "bytes read": f"{kernel.work.bytes:,}"}
        if chip.core:
            rate = kernel.macs_per_cycle
            row |= {"cycles": f"{kernel.cycles:,}", "MACs a cycle": f"{rate:.2f}" if rate else "-"}
        rows.append(row | {"bound": kernel.bound(chip) or "-", "computes": kernel.computes})
    return _table(rows)


def doubling_table(estimate: Estimate) -> Table:
    def gains(phase: Phase) -> dict[str, str]:
        now = phase.tokens_per_second or 1
        return {f"the {k}": f"{rate_text(v)} ({v / now:.2f}x)" for k, v in phase.doubling.items()}

    return _table([{"tokens/s with twice": n} | gains(p) for n, p in estimate.phases.items()])


def _table(rows: list[dict[str, str]]) -> Table:
    return [tuple(row.values()) for row in rows], tuple(rows[0]) if rows else ()


def remarks(estimate: Estimate) -> list[str]:
    """What the figures rest on, and which are missing."""
    chip, limits = estimate.decode.chip, estimate.decode.limits
    lines = [estimate.source.remark] if estimate.source else []
    if limits and chip.core:
        lines.append(
            f"Each rate is an upper bound for {counted(chip.harts, 'hart')}: it has every kernel "
            "read memory at full speed while it computes, and tokens chosen greedily."
        )
    elif limits:
        lines.append("Each rate is an upper bound: a model of the chip, and no measurement.")
    lines += [
        f"The memory that holds the {held} gives {rate / 1e6:,g} MB a second."
        for held in ("weights", "cache")
        if (rate := chip.bytes_per_second.get(held))
    ]
    figures = {
        "--mtune (or --macs-per-cycle)": chip.core or chip.macs_per_cycle,
        "--clock-hz": chip.clock_hz,
        "--memory-bytes-per-second": chip.rate_of("weights"),
    }
    if missing := [flag for flag, figure in figures.items() if not figure]:
        lines.append(
            "For tokens a second by both compute and memory, give "
            f"{' and '.join(missing)}, here or in board.toml."
        )
    return lines


def write_report(folder: Path, model: str, estimate: Estimate) -> None:
    """The chip's clock and bandwidth must be known."""
    chip = estimate.decode.chip
    assert chip.clock_hz
    bandwidth = chip.rate_of("weights")
    assert bandwidth
    page = Page(f"{model} on {counted(chip.harts, 'hart')} of {chip.core or 'a chip'}")
    page.paragraph(
        f"The clock is {chip.clock_hz / 1e6:,g} MHz, and memory gives "
        f"{bandwidth / 1e9:g} GB a second."
    )
    page.table(*summary_table(estimate)[::-1])
    page.paragraph(" ".join(remarks(estimate)))

    page.heading("Roofline")
    page.chart(_roofline(estimate, bandwidth))
    page.paragraph(
        "Each point is a kernel that multiplies. Memory binds those on the slope. The flat roof "
        "is the rate of the best kernel, were memory no limit."
    )
    page.heading("What doubling would buy")
    gains = [
        (f"{name}, twice the {what}", rate / (phase.tokens_per_second or rate))
        for name, phase in estimate.phases.items()
        for what, rate in phase.doubling.items()
    ]
    page.chart(bar_chart(gains, "times as many tokens a second", "{:.2f}x".format))
    page.table(*doubling_table(estimate)[::-1])
    for name, phase in estimate.phases.items():
        page.heading(f"Where the time of {name} goes")
        page.table(*kernel_table(name, phase)[::-1])
    write_whole(folder / REPORT, page.html())
    write_whole(folder / "estimate.md", page.markdown())


def _roofline(estimate: Estimate, bandwidth: float) -> Markup:
    series, peak = [], 0.0
    for name, phase in estimate.phases.items():
        points = []
        for kernel in (each for each in phase.kernels if each.work.macs and each.work.bytes):
            work, seconds = kernel.work, kernel.seconds(phase.chip)
            rate = work.macs / max(seconds.values()) / 1e9
            tip = f"{kernel.name}, {kernel.computes}: {rate:.3g}"
            points.append(Point(work.macs / work.bytes, rate, tip))
            peak = max(peak, work.macs / seconds["compute"])
        series.append(Series(name, points, is_joined=False))
    if peak:
        xs = [peak / bandwidth, *(point.x for each in series for point in each.points)]
        corners = (min(xs) / 2, peak / bandwidth, max(xs) * 2)
        series.append(Series("roof", [Point(x, min(peak, x * bandwidth) / 1e9) for x in corners]))
    labels = "multiply-accumulates for each byte read", "billions of multiply-accumulates a second"
    return line_chart(series, *labels, log=True, log_x=True)
