"""Two seeded layers of Qwen3-0.6B's shapes, which are few enough to count instructions on."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness import Harness, command
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.package.package import Package
from tvm_qwen.runner.guest import Guest
from tvm_qwen.runner.step_inputs import write_step

PROMPT_TOKENS = 64
COUNTED_VLEN = 256
_LAYERS, _VOCABULARY = 2, 2048


@contextlib.contextmanager
def compiled(
    h: Harness, numerics: str, vlen: int | None, *flags: object, max_length: int = 256
) -> Iterator[Package]:
    models = dataclasses.replace(h.models, layers=_LAYERS, vocabulary=_VOCABULARY)
    flags += "--numerics", numerics, "--max-length", max_length
    flags += ("--vlen", vlen) if vlen else ()
    with h.compiled(models.checkpoint(), *flags) as finished:
        yield Package.open(finished.result["package"])


def seeded_prompt(seed: int, tokens: int) -> list[int]:
    return [*map(int, np.random.default_rng(seed).integers(0, _VOCABULARY, tokens))]


def kernel_times(
    guest: Guest, entry: str, positions: np.ndarray, blocks: Sequence[int]
) -> list[tuple[str, float]]:
    """Runs seeded tokens at these positions. Gives each call's kernel and its seconds."""
    zeros = np.zeros_like(positions)
    write_step(
        guest,
        LanguageModel.of(guest.package),
        token_ids=np.array(seeded_prompt(0, positions.max() + 1))[positions],
        positions=positions,
        sequences=zeros,
        picks=zeros[:1],
        blocks=[(0, blocks)],
    )
    calls = guest.package.program.entry(entry).calls
    timings = guest.call(entry, len(positions), profile=True).profile
    return [(call.kernel, t.end - t.start) for call, t in zip(calls, timings, strict=True)]


def counts(package: Package, qemu: Path) -> dict[str, Any]:
    """What `generate --count-instructions` gives for a prompt and one decoded token."""
    prompt = "--prompt-ids", seeded_prompt(0, PROMPT_TOKENS), "--max-new-tokens", 2, "--seed", 0
    return command("generate", package.path, *prompt, "--count-instructions", "--qemu", qemu).result
