"""Qwen3.5-0.8B, in which three layers of four are recurrent."""

import contextlib
import shutil
import time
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
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(_engine(folder / size)) for size in (_PLAIN, _RECURRENT)]
        rounds = [
            [_token_seconds(engine, seed, _PROMPT_TOKENS, _DECODED_TOKENS) for engine in engines]
            for seed in range(h.rounds)
        ]
    plain, ours = np.min(rounds, axis=0)
    note = f"{ours:.3g} s against {plain:.3g} s"
    h.figure("a decoded token", ours / plain, "x 0.6B", at_most=2, note=note)


def late_in_a_text(h: Harness, folder: Path) -> None:
    seconds, sizes = [], []
    for length in (_NEAR, _FAR):
        with _engine(path := folder / str(length)) as engine:
            seconds.append(_token_seconds(engine, 0, length, _LAYER_TOKENS))
        sizes.append(region_sizes(Package.open(path).memory_map)["state"] / 2**20)
    for name, (near, far), unit, most in (("time", seconds, "s", 1.1), ("state", sizes, "MiB", 1)):
        title, note = f"a layer's {name} at {_FAR:,}", f"{far:.3g} {unit} against {near:.3g} {unit}"
        h.figure(title, far / near, f"x at {_NEAR}", at_most=most, note=note)


def _engine(path: Path) -> Engine:
    return Engine(Package.open(path))


def _token_seconds(engine: Engine, seed: int, prompt_tokens: int, tokens: int) -> float:
    """The shortest time from one token to the next, by the host's clock."""
    prompt = seeded_prompt(seed, prompt_tokens)
    stream = engine.stream([prompt], Sampling(max_new_tokens=1 + tokens, seed=0))
    return float(np.diff([time.monotonic() for _ in stream]).min())
