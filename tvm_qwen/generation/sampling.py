"""How tokens are chosen and when an answer ends: the user's word, or else the checkpoint's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import Progress
from tvm_qwen.system.text import flag

_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class SamplerSettings:
    """`struct tq_sampling`, field for field. A temperature of 0 is greedy."""

    repetition_penalty: float
    temperature: float
    top_k: int
    top_p: float


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The options of a generation. None leaves a choice to the checkpoint.

    Giving `temperature`, `top_k` or `top_p` turns sampling on, and `greedy` or a temperature of 0
    turns it off. With no `seed` each prompt gets a random one; with no `max_new_tokens` an answer
    may fill the context.
    """

    max_new_tokens: int | None = None
    greedy: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._require("max_new_tokens", 1, float("inf"), "1 or more")
        self._require("temperature", 0, _LARGEST, "a finite number, 0 or more")
        self._require("top_k", 0, float("inf"), "1 or more, or 0 to keep every token")
        self._require("top_p", _SMALLEST, 1, "a number above 0 and at most 1")
        self._require("repetition_penalty", _SMALLEST, _LARGEST, "a finite number above 0")
        self._require("seed", 0, 2**64 - 1, "a whole number from 0 to 2^64 - 1")
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        if "" in stop:
            raise InputError("--stop is empty; give the text to stop at")
        object.__setattr__(self, "stop", stop)

    def resolve(self, defaults: Mapping[str, Any], vocab_size: int) -> SamplerSettings:
        """Fills the gaps from a checkpoint's generation defaults."""

        def chosen(name: str) -> Any:
            return defaults[name] if getattr(self, name) is None else getattr(self, name)

        asked = any(value is not None for value in (self.temperature, self.top_k, self.top_p))
        samples = (asked or defaults["do_sample"]) and not self.greedy
        return SamplerSettings(
            repetition_penalty=float(np.float32(chosen("repetition_penalty"))),
            temperature=chosen("temperature") if samples else 0.0,
            top_k=chosen("top_k") if chosen("top_k") < vocab_size else 0,
            top_p=chosen("top_p"),
        )

    def _require(self, name: str, least: float, most: float, wanted: str) -> None:
        value = getattr(self, name)
        if value is not None and not least <= value <= most:
            raise InputError(f"{flag(name)} {value}: give {wanted}")


def note_not_applied(names: Sequence[str], progress: Progress) -> None:
    """Names the generation settings of a checkpoint that `Sampling` has no counterpart for."""
    if names:
        progress.note(
            f"The checkpoint's generation config sets {', '.join(names)}, "
            "which will not be applied."
        )
