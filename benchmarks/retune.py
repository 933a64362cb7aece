"""Tunes Qwen3-0.6B, and puts the records that beat the default rules into tuning_logs/."""

import argparse
import itertools
import sys
from pathlib import Path
from typing import Any

import tvm_qwen
from seeded_models import DEFAULT_FOLDER, FULL_LAYERS, ROOT, SeededModels
from tvm_qwen.cli.console import Console
from tvm_qwen.cli.main import guarded
from tvm_qwen.system.whole_file import write_whole
from tvm_qwen.tuning.result import HEADER

# For each use of the model, its trials.
TRIALS = {"forward-fixed": 240, "generate-fixed": 320, "generate-int8": 320}
TARGETS: dict[str, dict[str, Any]] = {
    "scalar": {"objective": "time"},
    "vlen256": {"objective": "instructions", "vlen": 256},
}


def retune(console: Console) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=DEFAULT_FOLDER, metavar="DIR")
    parser.add_argument("--only", choices=TRIALS, nargs="+", default=TRIALS)
    parser.add_argument("--targets", choices=TARGETS, nargs="+", default=TARGETS)
    parser.add_argument(
        "--layers", type=int, default=FULL_LAYERS, help="fewer have the same kernels"
    )
    parser.add_argument("--trials", type=int, help="for each file, to search longer")
    parser.add_argument("--log", type=Path, default=ROOT / "build/tuning", help="to resume from")
    args = parser.parse_args()
    models = SeededModels(args.models.absolute(), args.layers)
    for what, target in itertools.product(args.only, args.targets):
        (use, _, numerics), name = what.partition("-"), f"{what}-{target}"
        log, file = args.log / name, f"qwen3-0.6b-{name}.jsonl"
        result = tvm_qwen.tune(
            models.onnx() if use == "forward" else models.checkpoint(),
            log / file,
            trials=args.trials or TRIALS[what],
            report=log,
            harts=1,
            numerics=numerics,
            progress=console,
            **TARGETS[target],
        )
        console.table(result.table(), HEADER)
        console.print(result.summary())
        wins = [task.best.encode() for task in result.tasks if task.best and task.best.ratio < 1]
        if wins:
            write_whole(ROOT / "tuning_logs" / file, b"".join(wins).decode())
        else:
            (ROOT / "tuning_logs" / file).unlink(missing_ok=True)
    return 0


if __name__ == "__main__":
    sys.exit(guarded(retune))
