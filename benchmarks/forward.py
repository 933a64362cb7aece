"""One pass of the ONNX export, at 256 positions."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import onnxruntime

import tvm_qwen
from harness import GIB, Finished, Harness, command
from release import released
from seeded_models import ROOT
from time_slices import in_turns
from tvm_qwen.runner.guest import Guest
from tvm_qwen.system.arrays import Array

_POSITIONS = 256


def forward(h: Harness) -> None:
    """Compiling and running the export with default flags, in turns with the last release."""
    earlier = h.scratch / "released-forward"
    before = released(h, "compile", h.models.onnx(), "-o", earlier, "--harts", 1)
    with h.compiled(h.models.onnx()) as compiled:
        h.figure("compile time", compiled.seconds, "s", note=f"the release {before.seconds:.1f} s")
        h.figure("compile memory", compiled.peak_bytes / GIB, "GiB", at_most=4)
        h.figure("model.elf", compiled.result["image_bytes"] / 1e6, "MB", at_most=2)
        for qemu in h.qemus:
            ours, theirs, flags = [], [], ("--qemu", qemu.path)
            for _ in range(h.long_rounds):
                ours.append(_run(h, compiled, "one", *flags))
                output = h.scratch / "released.npz"
                theirs.append(released(h, "run", earlier, "-i", _inputs(h), "-o", output, *flags))
            times = ([run.seconds for run in side] for side in (ours, theirs))
            h.race("run, a forward pass", "the release", qemu, *times, at_least=1.2)
            h.figure(f"run memory, {qemu}", ours[0].peak_bytes / GIB, "GiB", at_most=3)
    shutil.rmtree(earlier)
    error, earlier_error = _errors(h, "one", "released")
    note = f"the release {earlier_error:.4g}"
    h.figure("largest error against ONNX Runtime", error, at_most=1e-3, note=note)


def harts(h: Harness) -> None:
    """Two harts, against two separate runs of one hart at once."""
    with contextlib.ExitStack() as cleanup, np.load(_inputs(h)) as inputs:
        compiled = [cleanup.enter_context(h.compiled(h.models.onnx(), harts=n)) for n in (1, 2)]
        one, two = (tvm_qwen.Package.open(_package(each)) for each in compiled)
        left, right, both = guests = [cleanup.enter_context(Guest(p)) for p in (one, one, two)]
        for guest in guests:
            for tensor in guest.package.program.entries[0].inputs:
                guest.write(tensor, inputs[tensor.name])
        apart, (together,) = in_turns([[left, right], [both]], lambda guest: guest.call("forward"))
        first, second = (g.read(g.package.program.entries[0].outputs[0]) for g in (left, both))
    share = 100 / together / sum(1 / seconds for seconds in apart)
    note = f"{together:.1f} s, against {apart[0]:.1f} s and {apart[1]:.1f} s"
    h.figure("throughput of two harts", share, "%", at_least=90, note=note)
    differing = first.view(np.uint32) != second.view(np.uint32)
    h.figure("logits that differ between 1 and 2 harts", int(differing.sum()), at_most=0)


def startup(h: Harness) -> None:
    """The whole run command on a tiny package."""
    with h.compiled(ROOT / "tests/data/onnx/dynamo-eager-18/model.onnx") as compiled:
        runs = [command("run", _package(compiled), "--fill-mode", "zeros") for _ in range(5)]
    h.figure("run, median of 5", float(np.median([run.seconds for run in runs])), "s", at_most=1)


def baseline(h: Harness) -> None:
    """`tvm-qwen bench`: the export's MatMuls and Softmax, beside the hand-written ones."""
    for row in command("bench", h.models.onnx(), "--harts", 1, "--repeat", 21).result["results"]:
        note = f"{row['times_floor']:.2f}x floor, spread {row['spread']:.0%}"
        target = 1 if row["build"].startswith("fp32") else None
        h.figure(row["build"], row["times_rival"], "x by hand", at_least=target, note=note)


def fp32(h: Harness) -> None:
    """The export in fp32, on two harts. At full size it takes half an hour."""
    with h.compiled(h.models.onnx(), "--numerics", "fp32", harts=2) as compiled, h.floor.sampling():
        seconds, macs = _run(h, compiled, "fp32").result["seconds"], _macs(compiled)
    h.speed("the forward pass on two harts", macs, seconds)
    h.figure("largest error against ONNX Runtime", _errors(h, "fp32")[0], at_most=1e-3)


def _package(compiled: Finished) -> str:
    return str(compiled.result["package"])


def _macs(compiled: Finished) -> int:
    (entry,) = tvm_qwen.Package.open(_package(compiled)).program.entries
    return sum(call.macs for call in entry.calls)


def _inputs(h: Harness) -> Path:
    path = h.scratch / "inputs.npz"
    if not path.exists():
        ids = np.random.default_rng(0).integers(0, 151_000, (1, _POSITIONS))
        mask = np.triu(np.full((_POSITIONS, _POSITIONS), np.finfo(np.float32).min), 1)
        np.savez(path, input_ids=ids, attention_mask=mask[None, None])
    return path


def _run(h: Harness, compiled: Finished, name: str, *flags: object) -> Finished:
    files = "-i", _inputs(h), "-o", h.scratch / f"{name}.npz"
    return command("run", _package(compiled), *files, *flags)


def _logits(h: Harness, name: str) -> Array:
    with np.load(h.scratch / f"{name}.npz") as outputs:
        return np.asarray(outputs["logits"])


def _errors(h: Harness, *names: str) -> list[float]:
    onnxruntime.set_default_logger_severity(3)
    with np.load(_inputs(h)) as inputs:
        (right,) = onnxruntime.InferenceSession(h.models.onnx()).run(["logits"], dict(inputs))
    return [float(np.abs(_logits(h, name) - right).max()) for name in names]
