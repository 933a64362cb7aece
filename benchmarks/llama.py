"""llama.cpp for RV64GC under user-mode QEMU, in turns with ours there and on bare metal."""

import json
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import llama_build
from harness import Harness, Qemu, command, required
from seeded_gguf import as_gguf
from turns import check_same
from two_layers import seeded_prompt

_LEAST_SPEEDUP = 6

_Words = tuple[object, ...]


class _Width(NamedTuple):
    numerics: str
    kind: str
    prompt_tokens: int
    decoded_tokens: int


# A token of its F32 takes half a minute, so there both sides get fewer.
_WIDTHS = _Width("fixed", "F32", 4, 1), _Width("int8", "Q8_0", 16, 4), _Width("int4", "Q4_0", 16, 4)


def llama(h: Harness) -> None:
    """Prefill and decoding of Qwen3-0.6B in 32, 8 and 4 bits, against llama.cpp."""
    driver, model = h.scratch / "llama_driver", h.models.checkpoint()
    try:
        built = llama_build.build(h.models.folder)
        llama_build.link(built, Path(__file__).with_name("llama_driver.c"), driver)
    except (OSError, subprocess.CalledProcessError) as error:
        h.skip("llama.cpp", f"it could not be built: {error}")
        return
    emulators = {}
    for qemu in h.qemus:
        words = ("qemu10-user", h.qemu10_folder) if qemu.is_fetched else ("qemu-user",)
        if program := required(*words):
            emulators[qemu] = program
        else:
            h.skip(f"llama.cpp on {qemu}", "its user-mode program is missing")

    for width in _WIDTHS:
        flags = "--numerics", width.numerics
        with (
            h.compiled(model, *flags, "--target", "linux") as linux,
            h.compiled(model, *flags) as bare,
        ):
            for qemu, program in emulators.items():
                ours = {
                    "Linux": (linux.result["package"], "--qemu", program),
                    "bare metal": (bare.result["package"], "--qemu", qemu.path),
                }
                _race(h, width, qemu, ours, (program, driver, as_gguf(model, width.kind)))


def _race(h: Harness, width: _Width, qemu: Qemu, ours: Mapping[str, _Words], rival: _Words) -> None:
    numerics, kind, prompt_tokens, decoded = width
    prompt = seeded_prompt(0, prompt_tokens)
    flags = "--prompt-ids", prompt, "--max-new-tokens", 1 + decoded, "--greedy"
    answers: dict[str, list[dict[str, Any]]] = {side: [] for side in ours}
    theirs = []
    for _ in range(h.long_rounds):
        for side, words in ours.items():
            answers[side].append(command("generate", *words, *flags).result)
        theirs.append(_answer(*rival, decoded, *prompt))
    check_same(*(each[0]["token_ids"] for each in answers.values()))
    for side, own in answers.items():
        if kind == "F32" and own[0]["token_ids"] != theirs[0]["token_ids"]:
            raise SystemExit("llama.cpp does not give our tokens, so it has another model")
        for phase, tokens in {"prefill": prompt_tokens, "decode": decoded}.items():
            times = ([a[f"{phase}_seconds"] / tokens for a in s] for s in (own, theirs))
            name = f"{phase} in {numerics}, {side}"
            h.race(name, f"llama.cpp's {kind}", qemu, *times, at_least=_LEAST_SPEEDUP)


def _answer(*words: object) -> dict[str, Any]:
    return dict(json.loads(subprocess.check_output([*map(str, words)])))
