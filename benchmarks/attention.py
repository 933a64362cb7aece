"""Paged attention at a long context, in turns with the last release's."""

import contextlib
import dataclasses

import numpy as np

from harness import Harness
from release import released
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.package.package import Package
from tvm_qwen.runner.guest import Guest
from two_layers import kernel_times

_POSITION, _VOCABULARY, _TURNS = 2048, 2048, 200


def attention(h: Harness) -> None:
    """One layer of Qwen3-0.6B, whose weights push its cache out of the host's between tokens."""
    model = dataclasses.replace(h.models, layers=1, vocabulary=_VOCABULARY).checkpoint()
    flags = "--max-length", _POSITION + 1, "--chunk-rows", 16
    earlier = h.scratch / "released-attention"
    released(h, "compile", model, "-o", earlier, "--harts", 1, *flags)
    with h.compiled(model, *flags) as compiled, contextlib.ExitStack() as stack:
        packages = map(Package.open, (earlier, compiled.result["package"]))
        guests = [stack.enter_context(Guest(package)) for package in packages]
        chunks = np.arange(_POSITION).reshape(-1, flags[-1])
        prefill = np.array([[_step(guest, "prefill", rows) for guest in guests] for rows in chunks])
        last = np.array([_POSITION])
        decode = np.array([[_step(g, "decode", last) for g in guests] for _ in range(_TURNS)])
        if len({_logits(guest) for guest in guests}) > 1:
            raise SystemExit("the logits are not the release's")

    for name, seconds, target in (
        (f"a token at position {_POSITION:,}", decode, 2 / 3),
        (f"prefill of {_POSITION:,} tokens", prefill, 1),
    ):
        before, now = np.median(seconds, axis=0) * 1e3
        ratio = float(np.median(seconds[:, 1] / seconds[:, 0]))
        note = f"{now:.1f} and {before:.1f} ms a call, in the median"
        h.figure(f"attention for {name}", ratio, "x release", at_most=target, note=note)


def _step(guest: Guest, entry: str, positions: np.ndarray) -> float:
    """Runs the layer, and returns the seconds of its attention."""
    blocks = range(_POSITION // LanguageModel.of(guest.package).block_tokens + 1)
    times = kernel_times(guest, entry, positions, blocks)
    return sum(seconds for kernel, seconds in times if kernel.startswith("attention"))


def _logits(guest: Guest) -> bytes:
    guest.call("decode_head")
    return guest.read(guest.package.program.entry("decode_head").outputs[0]).tobytes()
