"""Two seeded layers of Qwen3-0.6B's shapes, which are few enough to count instructions on."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness import Harness, command
from tvm_qwen.package.package import Package

PROMPT_TOKENS = 64
COUNTED_VLEN = 256
_LAYERS, _VOCABULARY = 2, 2048


@contextlib.contextmanager
def compiled(h: Harness, numerics: str, vlen: int | None, *flags: object) -> Iterator[Package]:
    models = dataclasses.replace(h.models, layers=_LAYERS, vocabulary=_VOCABULARY)
    flags += "--numerics", numerics, "--max-length", 256, *(("--vlen", vlen) if vlen else ())
    with h.compiled(models.checkpoint(), *flags) as finished:
        yield Package.open(finished.result["package"])


def seeded_prompt(seed: int, tokens: int) -> list[int]:
    return [*map(int, np.random.default_rng(seed).integers(0, _VOCABULARY, tokens))]


def counts(package: Package, qemu: Path) -> dict[str, Any]:
    """What `generate --count-instructions` gives for a prompt and one decoded token."""
    prompt = "--prompt-ids", seeded_prompt(0, PROMPT_TOKENS), "--max-new-tokens", 2, "--seed", 0
    return command("generate", package.path, *prompt, "--count-instructions", "--qemu", qemu).result
