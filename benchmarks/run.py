"""Measures the figures of the performance page, each beside the FMA floor and its target."""

import argparse
import tempfile
from pathlib import Path

from attention import attention
from decoding import batch, decode, int8, large, memory
from forward import baseline, forward, fp32, harts, startup
from harness import Harness
from modes import modes, modes_timed, modes_untimed
from seeded_models import DEFAULT_FOLDER, FULL_LAYERS, ROOT, SeededModels
from tiles import tiles
from tuners import searching, shipped, trials, tuning
from tvm_qwen.measure.floor import fma_floor
from tvm_qwen.measure.host import measured_on
from tvm_qwen.target.board import load_board
from tvm_qwen.target.toolchain import Toolchain
from vectors import vectors

DEFAULT = (
    startup,
    tiles,
    forward,
    harts,
    baseline,
    decode,
    int8,
    memory,
    batch,
    large,
    vectors,
    modes,
    attention,
    tuning,
    trials,
    searching,
    shipped,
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
    args = parser.parse_args()
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"no section {min(unknown)}; choose from {', '.join(SECTIONS)}")

    toolchain, models = Toolchain(load_board("qemu-virt")), args.models.absolute()
    print("QEMU {qemu}; {cc}; {host}".format(**measured_on(toolchain, None)))
    models.mkdir(parents=True, exist_ok=True)
    # Beside the models, since the system's temporary folder may be memory.
    with tempfile.TemporaryDirectory(dir=models) as scratch, fma_floor(toolchain) as floor:
        harness = Harness(
            SeededModels(models, args.layers), Path(scratch), floor, args.qemu10, args.seed
        )
        print(f"FMA floor {floor.sample():.1f} ns; models of {args.layers} layers")
        for section in [SECTIONS[name] for name in args.sections] or DEFAULT:
            print(f"\n{section.__name__}: {section.__doc__}", flush=True)
            section(harness)
    failures = {"Missed": harness.missed, "Not run": harness.not_run}
    lines = [f"{kind}: {'; '.join(names)}" for kind, names in failures.items() if names]
    print("", *(lines or ["Every target is met."]), sep="\n")
    return 1 if lines else 0


if __name__ == "__main__":
    raise SystemExit(main())
