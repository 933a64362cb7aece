"""Qwen3.5-0.8B, in which three layers of four are recurrent."""

import contextlib
import shutil
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from harness import Harness, command
from tvm_qwen.generation.engine import Engine
from tvm_qwen.generation.sampling import Sampling
from tvm_qwen.package.package import Package
from tvm_qwen.reports.memory import region_sizes
from two_layers import seeded_prompt

_PLAIN, _RECURRENT = "0.6b", "3.5-0.8b"
_NEAR, _FAR = 16, 2048
_PROMPT_TOKENS, _DECODED_TOKENS = 2, 4
# A layer alone takes so little time that the fastest of a few would be noise.
_LAYER_TOKENS = 32


def recurrent(h: Harness) -> None:
    """Qwen3.5-0.8B against Qwen3-0.6B, and its first layer early and late in a text."""
    compile_all(h, folder := h.scratch / "recurrent")
    race(h, folder)
    late_in_a_text(h, folder)
    shutil.rmtree(folder)


def compile_all(h: Harness, folder: Path) -> None:
    builds = {size: (h.models.checkpoint(size), 256) for size in (_PLAIN, _RECURRENT)}
    layer = replace(h.models, layers=1, vocabulary=2048).checkpoint(_RECURRENT)
    builds |= {str(length): (layer, length + _LAYER_TOKENS + 1) for length in (_NEAR, _FAR)}
    for name, (model, length) in builds.items():
        command("compile", model, "-o", folder / name, "--harts", 1, "--max-length", length)


def race(h: Harness, folder: Path) -> None:
    prompts = {folder / size: _PROMPT_TOKENS for size in (_PLAIN, _RECURRENT)}
    plain, ours = _token_seconds(h, prompts, _DECODED_TOKENS)
    note = f"{ours:.3g} s against {plain:.3g} s"
    h.figure("a decoded token", ours / plain, "x 0.6B", at_most=2, note=note)


def late_in_a_text(h: Harness, folder: Path) -> None:
    prompts = {folder / str(length): length for length in (_NEAR, _FAR)}
    seconds = _token_seconds(h, prompts, _LAYER_TOKENS)
    sizes = [region_sizes(Package.open(path).memory_map)["state"] / 2**20 for path in prompts]
    for name, (near, far), unit, most in (("time", seconds, "s", 1.1), ("state", sizes, "MiB", 1)):
        title, note = f"a layer's {name} at {_FAR:,}", f"{far:.3g} {unit} against {near:.3g} {unit}"
        h.figure(title, far / near, f"x at {_NEAR}", at_most=most, note=note)


def _token_seconds(h: Harness, prompts: Mapping[Path, int], tokens: int) -> list[float]:
    """For each package, after a prompt of that length: the shortest time between two tokens.

    They take turns, and from the second round on find their prompts cached.
    """

    def shortest(engine: Engine, length: int) -> float:
        sampling = Sampling(max_new_tokens=1 + tokens, seed=0)
        arrivals = [time.monotonic() for _ in engine.stream([seeded_prompt(0, length)], sampling)]
        return float(np.diff(arrivals).min())

    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(Engine(Package.open(path))) for path in prompts]
        rounds = [list(map(shortest, engines, prompts.values())) for _ in range(h.rounds)]
    return list(map(min, zip(*rounds, strict=True)))
