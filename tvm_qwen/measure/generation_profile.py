"""Where the time of `generate` went, for reading prompts and for decoding apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm_qwen.generation.profiling_loop import ProfiledStep
from tvm_qwen.measure.profile import Profile


@dataclass(frozen=True)
class Phase:
    """`steps` passes through the model, over `tokens` rows in all."""

    steps: int
    tokens: int
    profile: Profile

    @classmethod
    def of(cls, steps: Sequence[ProfiledStep]) -> Self:
        runs = [run for step in steps for run in step.runs]
        return cls(len(steps), sum(step.rows for step in steps), Profile.of(runs))

    def to_json(self) -> dict[str, Any]:
        return {"steps": self.steps, "tokens": self.tokens, **self.profile.to_json()}


@dataclass(frozen=True)
class GenerationProfile:
    """A step of a batch that reads a prompt beside other answers' tokens counts as prefill."""

    steps: tuple[ProfiledStep, ...]

    @property
    def prefill(self) -> Phase:
        return Phase.of([step for step in self.steps if not step.is_decoding])

    @property
    def decode(self) -> Phase:
        return Phase.of([step for step in self.steps if step.is_decoding])

    @property
    def phases(self) -> dict[str, Phase]:
        """Those that had a step: an answer of one token has no decoding."""
        both = {"prefill": self.prefill, "decode": self.decode}
        return {name: phase for name, phase in both.items() if phase.steps}

    def to_json(self) -> dict[str, Any]:
        found = {name: phase.to_json() for name, phase in self.phases.items()}
        return {"prefill": None, "decode": None} | found

    def trace(self) -> dict[str, Any]:
        """All steps end to end, as `Profile.trace` draws them."""
        return Phase.of(self.steps).profile.trace()
