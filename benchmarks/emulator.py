"""The speed on QEMU that the kernels for chips must not cost, and what QEMU 10 adds to it."""

import shutil
from pathlib import Path

import numpy as np

from harness import Harness, command, required
from release import SECOND, released
from turns import Turns, speedup
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.package.package import Package
from tvm_qwen.runner.guest import Guest
from tvm_qwen.runner.qemu import find_qemu
from two_layers import seeded_prompt

_SCALAR = {numerics: ("--numerics", numerics) for numerics in ("fixed", "int8", "int4")}
_NARROW = "--numerics", "int4", "--activation-bits", 8
_OURS = {**_SCALAR, "narrow": _NARROW, "vector": (*_NARROW, "--vlen", 1024)}
_FLAGS = "--harts", 1, "--max-length", 256
_PROMPT_TOKENS, _DECODED_TOKENS = 16, 8


def emulator(h: Harness) -> None:
    """Qwen3-0.6B against commit 1c555a3: scalar code on the installed QEMU, and vectors on 10."""
    model, folder = h.models.checkpoint(), h.scratch / "emulator"
    for name, flags in _SCALAR.items():
        place = "-o", folder / "theirs" / name
        released(h, "compile", model, *place, *_FLAGS, *flags, commit=SECOND)
    compile_ours(model, folder)
    race(h, folder)
    shutil.rmtree(folder)


def compile_ours(model: Path, folder: Path) -> None:
    for name, flags in _OURS.items():
        command("compile", model, "-o", folder / "ours" / name, *_FLAGS, *flags)


def race(h: Harness, folder: Path) -> None:
    ours = {name: Package.open(folder / "ours" / name) for name in _OURS}
    theirs = {name: Package.open(folder / "theirs" / name) for name in _SCALAR}
    # The first round also brings the weights into memory.
    turns = Turns(1 + h.rounds, _PROMPT_TOKENS, _DECODED_TOKENS)
    if qemu10 := required("qemu10", h.qemu10_folder):
        if _logits(ours["vector"], qemu10) != _logits(ours["narrow"], qemu10):
            raise SystemExit("the vector build does not give the scalar build's logits")
        pair, least = (theirs["int4"], ours["vector"]), {"decode": 1.6}
        speedup(h, "int4 at VLEN 1024", *pair, qemu10, turns, least, same_tokens=False)
    else:
        h.skip("int4 at VLEN 1024 on QEMU 10", "QEMU 10 is missing")
    for name in _SCALAR:
        pair, least = (theirs[name], ours[name]), {"prefill": 0.95, "decode": 0.95}
        speedup(h, name, *pair, Path(find_qemu()), turns, least, same_tokens=name == "fixed")


def _logits(package: Package, qemu: Path) -> bytes:
    """Of a token that is decoded after a prompt, and so of both sets of kernels."""
    tensors, ids = LanguageModel.of(package).tensors, np.array(seeded_prompt(0, _PROMPT_TOKENS))
    with Guest(package, qemu=qemu) as guest:
        guest.write(tensors["block_table"], np.arange(tensors["block_table"].shape[1])[None])
        for entry, positions in zip(
            ("prefill", "decode"), np.split(np.arange(len(ids)), [-1]), strict=True
        ):
            guest.write(tensors["token_ids"], ids[positions])
            guest.write(tensors["positions"], positions)
            guest.call(entry, len(positions))
        guest.call("decode_head")
        return guest.read(package.program.entry("decode_head").outputs[0]).tobytes()
