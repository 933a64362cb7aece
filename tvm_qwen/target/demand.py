"""What a model asks of each memory, and the refusal of one that asks too much."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm_qwen.system.errors import InputError
from tvm_qwen.system.text import counted, mib_text, size_text

_PART_NAMES = {
    "weights": "weights",
    "state": "KV cache",
    "io": "inputs and outputs",
    "workspace": "workspace",
    "image": "room for code",
    "stacks": "stacks",
}


@dataclass(frozen=True)
class Demand:
    memory: str
    # The bytes of each part of the memory map that lies there.
    parts: Mapping[str, int]
    needed: int
    limit: int
    # Who sets the limit, in words that it can follow.
    bound: str

    @property
    def excess(self) -> int:
        return max(0, self.needed - self.limit)

    def __str__(self) -> str:
        text = mib_text if min(self.needed, self.limit) >= 2**20 else size_text
        parts = {name: self.parts.get(part, 0) for part, name in _PART_NAMES.items()}
        parts["reserved and alignment"] = self.needed - sum(parts.values())
        breakdown = ", ".join(f"{name} {text(size)}" for name, size in parts.items() if size)
        words = f"{text(self.needed)} of {self.memory} ({breakdown})"
        if not self.excess:
            return words
        is_close = text(self.needed) == text(self.limit)
        short = f", which is {counted(self.excess, 'byte')} less" if is_close else ""
        return f"{words}, but {self.bound} {text(self.limit)}{short}"


class DoesNotFitError(InputError):
    def __init__(self, demands: Sequence[Demand]) -> None:
        self.overfull = [each for each in demands if each.excess]
        others = " and ".join(str(each) for each in demands if not each.excess)
        super().__init__(
            f"the model needs {', and '.join(map(str, self.overfull))}"
            + (f"; there is room for its {others}" if others else "")
        )
