"""The tuner itself, on a MatMul that no shipped record covers."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from harness import Harness, command
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.records import read_records
from tvm_qwen.schedules.choices import Chooser, Overridden
from tvm_qwen.system.progress import SILENT
from tvm_qwen.target.target import Target
from tvm_qwen.tuning.trials import TrialSetup, time_candidates

_ROWS, _DEPTH, _COLUMNS = 90, 768, 1200
_TRIALS = 48
_ROUNDS = 41


def tuning(h: Harness) -> None:
    """48 trials of XGBoost and of random search, and then their results side by side."""
    model, found = _one_matmul(h.scratch / "matmul.onnx"), {}
    for tuner in ("xgb", "random"):
        path = h.scratch / f"{tuner}.jsonl"
        flags = "--trials", _TRIALS, "--tuner", tuner, "--harts", 1
        seconds = command("tune", model, "-o", path, *flags).seconds
        *trials, found[tuner] = read_records(path, SILENT)
        ratios = [trial.ratio for trial in trials]
        note = (
            f"trials take {np.median(ratios):.2f}x the default's time, the best {min(ratios):.2f}x"
        )
        h.figure(f"{_TRIALS} trials of {tuner}", seconds, "s", at_most=180, note=note)

    shapes = found["xgb"].shapes
    narrow = tuple(Overridden(Chooser(Target.of()), (1, 4), original=False).matmuls(shapes))
    batch = [narrow, *(record.plans for record in found.values())]
    outcomes = time_candidates(
        TrialSetup(CompileOptions(harts=1)), shapes, batch, _ROUNDS, hopeless=math.inf
    )
    slow, *others = (outcome.record for outcome in outcomes)
    for (tuner, recorded), record in zip(found.items(), others, strict=True):
        tile = "{}x{}".format(*record.plans[0])
        note = f"{tile}, {'the default' if recorded.ratio == 1 else 'a new schedule'}"
        h.figure(f"{tuner} against a 1x4 tile", slow.ratio / record.ratio, "x", at_least=1.3)
        # The default against itself is 1 but for noise, which is no loss.
        target = None if recorded.ratio == 1 else 1
        h.figure(f"{tuner} against the default", 1 / record.ratio, "x", at_least=target, note=note)


def _one_matmul(path: Path) -> Path:
    weight = np.random.default_rng(0).standard_normal((_DEPTH, _COLUMNS), np.float32)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "matmul",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [_ROWS, _DEPTH])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [_ROWS, _COLUMNS])],
        [numpy_helper.from_array(weight, "w")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path
