"""Measures the figures of the performance page, each beside its rivals and its target."""

import argparse
import tempfile
from pathlib import Path

from attention import attention
from chart import speed_chart
from decoding import batch, context, large, memory
from emulator import emulator
from forward import baseline, forward, fp32, harts, startup
from generating import generating
from harness import Harness, NotRunError
from linux import linux
from llama import llama
from matrix_unit import matrix_unit
from modes import modes, modes_timed, modes_untimed
from recurrent import recurrent
from rocket import rocket
from seeded_models import DEFAULT_FOLDER, FULL_LAYERS, ROOT, SeededModels
from shapes import shapes
from tiles import tiles
from tuners import searching, shipped, trials, tuning
from tvm_qwen.measure.floor import fma_floor
from tvm_qwen.measure.host import measured_on
from tvm_qwen.target.board import load_board
from tvm_qwen.target.toolchain import Toolchain
from vectors import vectors
from whole_token import whole_token
from yardstick import yardstick

# The chart is of these.
RACES = (forward, generating, llama)
DEFAULT = (
    *RACES,
    startup,
    tiles,
    harts,
    baseline,
    context,
    memory,
    batch,
    large,
    recurrent,
    vectors,
    emulator,
    linux,
    yardstick,
    whole_token,
    shapes,
    matrix_unit,
    modes,
    attention,
    tuning,
    trials,
    searching,
    shipped,
    rocket,
)
WHEN_NAMED = (fp32, modes_timed, modes_untimed)
SECTIONS = {section.__name__: section for section in (*DEFAULT, *WHEN_NAMED)}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:15}{section.__doc__}" for name, section in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    rest = ", ".join(section.__name__ for section in WHEN_NAMED)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"default: all but {rest}")
    parser.add_argument("--models", type=Path, default=DEFAULT_FOLDER, metavar="DIR")
    parser.add_argument("--layers", type=int, default=FULL_LAYERS, help="fewer, for a quick try")
    parser.add_argument("--qemu10", type=Path, default=ROOT / "build/qemu10", metavar="DIR")
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes that are tuned")
    parser.add_argument("--rounds", type=int, default=3, help="of each race against a rival")
    parser.add_argument("--chart", type=Path, default=ROOT / "benchmarks/speed.svg", metavar="FILE")
    args = parser.parse_args()
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"no section {min(unknown)}; choose from {', '.join(SECTIONS)}")

    toolchain, models = Toolchain(load_board("qemu-virt")), args.models.absolute()
    print("QEMU {qemu}; {cc}; {host}".format(**measured_on(toolchain, {})))
    models.mkdir(parents=True, exist_ok=True)
    # Beside the models, since the system's temporary folder may be memory.
    with tempfile.TemporaryDirectory(dir=models) as scratch, fma_floor(toolchain) as floor:
        seeded, qemu10 = SeededModels(models, args.layers), args.qemu10.absolute()
        harness = Harness(seeded, Path(scratch), floor, qemu10, args.seed, args.rounds)
        print(f"FMA floor {floor.sample():.1f} ns; models of {args.layers} layers")
        for section in (sections := [SECTIONS[name] for name in args.sections] or DEFAULT):
            print(f"\n{section.__name__}: {section.__doc__}", flush=True)
            try:
                section(harness)
            except NotRunError as error:
                harness.skip(section.__name__, str(error))
    if {*RACES} <= {*sections} and args.layers == FULL_LAYERS and not harness.not_run:
        setting = f"Qwen3-0.6B's shapes, one hart of {harness.qemus[0]}"
        args.chart.write_text(speed_chart(harness.races, setting))
        print(f"\nDrew {args.chart}")
    failures = {"Missed": harness.missed, "Not run": harness.not_run}
    lines = [f"{kind}: {'; '.join(names)}" for kind, names in failures.items() if names]
    print("", *(lines or ["Every target is met."]), sep="\n")
    return 1 if lines else 0


if __name__ == "__main__":
    raise SystemExit(main())
