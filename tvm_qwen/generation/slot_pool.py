"""The host's account of recurrent state: who uses each slot, and after which tokens it stands.

Such state cannot be rewound, so a prompt can go on only from a slot that holds a whole prefix of
it. A slot that nobody uses is such a snapshot until its room is needed.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from tvm_qwen.package.language_model import SlotRoute


@dataclass
class Lease:
    """One sequence's slots. It has the route's `kept` only until that holds its snapshot."""

    route: SlotRoute
    is_keeping: bool


class SlotPool:
    """It needs a slot for each running sequence, and one for the prompt that is being read."""

    def __init__(self, count: int) -> None:
        # The empty ones, then the least recently used.
        self._idle = OrderedDict[int, list[int]]((slot, []) for slot in range(count))

    def longest_prefix(self, tokens: list[int]) -> int:
        """How many of `tokens` a snapshot stands for."""
        held = self._idle.values()
        return max((len(each) for each in held if each == tokens[: len(each)]), default=0)

    def lease(self, known: list[int], cut: int) -> Lease:
        """Goes on from the snapshot of `known`, and leaves one of `cut` tokens if that is more.

        The old one may give its slot to either, since it is read before they are written.
        """
        resumed = next((slot for slot, held in self._idle.items() if held == known), 0)
        if known:
            self._idle.move_to_end(resumed)
        kept, cut = (self._take(), cut) if cut > len(known) else (0, 0)
        return Lease(SlotRoute(self._take(), kept, cut, resumed, len(known)), cut > 0)

    def keep(self, lease: Lease, computed: Sequence[int]) -> None:
        """Offers the snapshot to others, once no row of its own sequence will read it."""
        if lease.is_keeping:
            lease.is_keeping = False
            self._give(lease.route.kept, computed[: lease.route.cut])

    def release(self, lease: Lease, computed: Sequence[int], *, is_exact: bool) -> None:
        """Unless `is_exact`, the guest may have gone past the tokens that are `computed`."""
        self.keep(lease, computed)
        is_known = is_exact and len(computed) > lease.route.cut
        self._give(lease.route.own, computed if is_known else ())

    def _take(self) -> int:
        return self._idle.popitem(last=False)[0]

    def _give(self, slot: int, tokens: Sequence[int]) -> None:
        self._idle[slot] = list(tokens)
        self._idle.move_to_end(slot, last=bool(tokens))
