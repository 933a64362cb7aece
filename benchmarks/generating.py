"""Whole commands on the Qwen3-0.6B checkpoint, in turns with the last release's."""

import shutil
from collections.abc import Callable
from functools import partial

from harness import GIB, Finished, Harness, Qemu, command
from release import released

_PROMPT = "--prompt-ids", "785,6722,315,9625,374"
_DECODED_TOKENS = 8
_SAMPLINGS = {"sampled": ("--seed", 0), "greedy": ("--greedy",)}
# Our numerics, the release's that they meet, and the least speed over that.
_DECODING = (("fixed", "fixed", 1.3), ("int8", "int8", 1.2), ("int4", "int8", 1.4))


def generating(h: Harness) -> None:
    """Compiling the checkpoint, its first token and its later ones, against the last release."""
    folder = h.scratch / "generating"
    sides: dict[str, Callable[..., Finished]] = {"ours": command, "release": partial(released, h)}

    def compile_as(side: str, numerics: str) -> float:
        shutil.rmtree(package := folder / f"{side}-{numerics}", ignore_errors=True)
        flags = "-o", package, "--harts", 1, "--numerics", numerics
        return sides[side]("compile", h.models.checkpoint(), *flags).seconds

    def generate(side: str, numerics: str, qemu: Qemu, tokens: int, *flags: object) -> Finished:
        flags += *_PROMPT, "--qemu", qemu.path, "--max-new-tokens", tokens
        return sides[side]("generate", folder / f"{side}-{numerics}", *flags)

    rounds = [[compile_as(side, "fixed") for side in sides] for _ in range(h.rounds)]
    h.race("compile", "the release", None, *zip(*rounds, strict=True), at_least=2)
    for side, numerics in (("ours", "int8"), ("ours", "int4"), ("release", "int8")):
        h.figure(f"compile in {numerics}, {side}", compile_as(side, numerics), "s")

    for qemu in h.qemus:
        # The first round only brings the weights into the page cache.
        _, *firsts = ([generate(s, "fixed", qemu, 1) for s in sides] for _ in range(1 + h.rounds))
        times = ([run.seconds for run in runs] for runs in zip(*firsts, strict=True))
        h.race("generate, to the first token", "the release", qemu, *times, at_least=1.5)
        for sampling, flags in _SAMPLINGS.items():
            # In the order that keeps each package next to its rival.
            packages = dict.fromkeys(
                each for own, rival, _ in _DECODING for each in (("ours", own), ("release", rival))
            )
            runs = [
                {each: generate(*each, qemu, 1 + _DECODED_TOKENS, *flags) for each in packages}
                for _ in range(h.rounds)
            ]
            for own, rival, least in _DECODING:
                pair = ("ours", own), ("release", rival)
                times = ([_token_seconds(run[each]) for run in runs] for each in pair)
                name = f"a {sampling} token, {own}"
                h.race(name, f"the release's {rival}", qemu, *times, at_least=least)
            if len({tuple(runs[0][side, "fixed"].result["token_ids"]) for side in sides}) > 1:
                raise SystemExit("`fixed` does not give the release's tokens")
        for side, numerics in () if qemu.is_fetched else packages:
            peak = max(run[side, numerics].peak_bytes for run in runs) / GIB
            most = {"fixed": 1.5, "int8": 1}.get(numerics) if side == "ours" else None
            h.figure(f"generate memory in {numerics}, {side}", peak, "GiB", at_most=most)
    shutil.rmtree(folder)


def _token_seconds(run: Finished) -> float:
    return float(run.result["decode_seconds"] / (len(run.result["token_ids"]) - 1))
