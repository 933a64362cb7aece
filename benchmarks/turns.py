"""Two packages of one language model, which answer the same prompts in turns."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from harness import Harness
from tvm_qwen.generation.answer import Completion
from tvm_qwen.generation.engine import Engine
from tvm_qwen.generation.sampling import Sampling
from tvm_qwen.package.package import Package
from tvm_qwen.runner.qemu import qemu_version_text
from two_layers import seeded_prompt


class Turns(NamedTuple):
    rounds: int
    prompt_tokens: int
    decoded_tokens: int


def speedup(
    h: Harness,
    name: str,
    rival: Package,
    ours: Package,
    qemu: Path | None,
    turns: Turns,
    least: Mapping[str, float],
    *,
    same_tokens: bool = True,
) -> None:
    """The fastest of each build's turns, by the host's clock. New prompts find nothing cached."""
    sampling, rounds = Sampling(max_new_tokens=1 + turns.decoded_tokens, seed=0), []
    with Engine(rival, qemu=qemu) as first, Engine(ours, qemu=qemu) as second:
        for seed in range(turns.rounds):
            prompt = seeded_prompt(seed, turns.prompt_tokens)
            rounds.append([next(each.generate([prompt], sampling)) for each in (first, second)])
            if same_tokens:
                check_same(*(answer.token_ids for answer in rounds[-1]))
    before, after = map(_fastest, zip(*rounds, strict=True))
    for phase, tokens in {"prefill": turns.prompt_tokens, "decode": turns.decoded_tokens}.items():
        title = f"{name}, {phase}, QEMU {qemu_version_text(qemu)}"
        note = f"{after[phase] / tokens:.3g} s a token against {before[phase] / tokens:.3g} s"
        h.figure(title, before[phase] / after[phase], "x", at_least=least.get(phase), note=note)


def _fastest(answers: Sequence[Completion]) -> dict[str, float]:
    whole = (answer for answer in answers if answer.finish_reason == "length")
    return {
        "prefill": min(answer.prefill_seconds for answer in answers),
        "decode": min(answer.decode_seconds for answer in whole),
    }


def check_same(rivals: Sequence[int], ours: Sequence[int]) -> None:
    if rivals != ours:
        raise SystemExit("two builds that must agree give different tokens")
