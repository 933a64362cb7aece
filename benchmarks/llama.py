"""llama.cpp for RV64GC under user-mode QEMU, in turns with the current build."""

import json
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import llama_build
from harness import Harness, command, required
from seeded_gguf import as_gguf
from two_layers import seeded_prompt

_LEAST_SPEEDUP = 6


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

    for numerics, kind, prompt_tokens, decoded in _WIDTHS:
        prompt, file = seeded_prompt(0, prompt_tokens), as_gguf(model, kind)
        flags = "--prompt-ids", prompt, "--max-new-tokens", 1 + decoded, "--greedy"
        with h.compiled(model, "--numerics", numerics) as compiled:
            for qemu, program in emulators.items():
                ours, theirs = [], []
                for _ in range(h.long_rounds):
                    package = compiled.result["package"]
                    ours.append(command("generate", package, *flags, "--qemu", qemu.path).result)
                    theirs.append(_answer(program, driver, file, decoded, *prompt))
                if kind == "F32" and ours[0]["token_ids"] != theirs[0]["token_ids"]:
                    raise SystemExit("llama.cpp does not give our tokens, so it has another model")
                for phase, tokens in {"prefill": prompt_tokens, "decode": decoded}.items():
                    times = ([a[f"{phase}_seconds"] / tokens for a in s] for s in (ours, theirs))
                    name = f"{phase} a token, {numerics}"
                    h.race(name, f"llama.cpp's {kind}", qemu, *times, at_least=_LEAST_SPEEDUP)


def _answer(*words: object) -> dict[str, Any]:
    return dict(json.loads(subprocess.check_output([*map(str, words)])))
