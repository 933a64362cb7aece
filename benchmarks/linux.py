"""`linux` under user-mode QEMU, against `qemu-virt` under the same QEMU's whole machine."""

import contextlib
import shutil
from functools import partial
from pathlib import Path

import numpy as np

from harness import Harness, NotRunError, command, required
from time_slices import in_turns
from turns import Turns, speedup
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.package.package import Package
from tvm_qwen.runner.guest import Guest
from two_layers import seeded_prompt

_NUMERICS = "fixed", "int8"
_TARGETS = "qemu-virt", "linux"
_PROMPT_TOKENS, _DECODED_TOKENS = 16, 8


def linux(h: Harness) -> None:
    """Qwen3-0.6B on `linux` against `qemu-virt`, and two threads against two separate runs."""
    if required("qemu-user") is None:
        raise NotRunError("qemu-riscv64 is missing")
    folder = h.scratch / "linux"
    compile_all(h.models.checkpoint(), folder)
    race(h, folder)
    threads(h, folder)
    shutil.rmtree(folder)


def compile_all(model: Path, folder: Path) -> None:
    builds = [(target, numerics, 1) for numerics in _NUMERICS for target in _TARGETS]
    for target, numerics, harts in (*builds, ("linux", "int8", 2)):
        flags = "--target", target, "--numerics", numerics, "--harts", harts, "--max-length", 256
        command("compile", model, "-o", folder / f"{target}-{numerics}-{harts}", *flags)


def race(h: Harness, folder: Path) -> None:
    for numerics in _NUMERICS:
        virt, ours = (Package.open(folder / f"{target}-{numerics}-1") for target in _TARGETS)
        # The first round also brings the weights into memory.
        turns = Turns(1 + h.rounds, _PROMPT_TOKENS, _DECODED_TOKENS)
        speedup(h, numerics, virt, ours, None, turns, {"prefill": 1.25, "decode": 1.25})


def threads(h: Harness, folder: Path) -> None:
    one, two = (Package.open(folder / f"linux-int8-{harts}") for harts in (1, 2))
    tensors, ids = LanguageModel.of(one).tensors, seeded_prompt(0, _PROMPT_TOKENS)
    with contextlib.ExitStack() as cleanup:
        left, right, both = guests = [cleanup.enter_context(Guest(p)) for p in (one, one, two)]
        for guest in guests:
            guest.write(tensors["block_table"], np.arange(tensors["block_table"].shape[1])[None])
            guest.write(tensors["token_ids"], ids)
            guest.write(tensors["positions"], np.arange(len(ids)))
            _steps(guest, "decode", 1, 1)  # brings the weights into memory
        for entry, rows, count in (("prefill", len(ids), 1), ("decode", 1, _DECODED_TOKENS)):
            work = partial(_steps, entry=entry, rows=rows, count=h.rounds * count)
            apart, (together,) = in_turns([[left, right], [both]], work)
            share = 100 / together / sum(1 / seconds for seconds in apart)
            note = f"{together:.2f} s, against {apart[0]:.2f} s and {apart[1]:.2f} s"
            h.figure(f"two threads in int8, {entry}", share, "%", at_least=90, note=note)


def _steps(guest: Guest, entry: str, rows: int, count: int) -> None:
    """Each with the logits of one row, as in generation."""
    for _ in range(count):
        guest.call(entry, rows)
        guest.call(f"{entry}_head")
