"""Tunes Qwen3-0.6B, and puts each task's best record into tuning_logs/."""

import argparse
import sys
from pathlib import Path

import tvm_qwen
from seeded_models import DEFAULT_FOLDER, ROOT, SeededModels
from tvm_qwen.cli.console import Console
from tvm_qwen.cli.main import guarded
from tvm_qwen.system.whole_file import write_whole
from tvm_qwen.tuning.result import HEADER

TRIALS = {"forward-fixed": 144, "generate-fixed": 72, "generate-int8": 72}


def retune(console: Console) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=DEFAULT_FOLDER, metavar="DIR")
    parser.add_argument("--only", choices=TRIALS, nargs="+", default=TRIALS)
    parser.add_argument("--trials", type=int, help="for each file, to search longer")
    parser.add_argument("--log", type=Path, default=ROOT / "build/tuning", help="to resume from")
    args = parser.parse_args()
    models = SeededModels(args.models.absolute())
    for name in args.only:
        use, _, numerics = name.partition("-")
        log, file = args.log / name, f"qwen3-0.6b-{name}.jsonl"
        result = tvm_qwen.tune(
            models.onnx() if use == "forward" else models.checkpoint(),
            log / file,
            trials=args.trials or TRIALS[name],
            report=log,
            harts=1,
            numerics=numerics,
            progress=console,
        )
        console.table(result.table(), HEADER)
        best = b"".join(task.best.encode() for task in result.tasks if task.best)
        write_whole(ROOT / "tuning_logs" / file, best.decode())
    return 0


if __name__ == "__main__":
    sys.exit(guarded(retune))
