"""Turns what plugin.c writes into the cycles of each span between two marks.

llvm-mca runs over each stretch, and an edge costs what it took there on average. So the work grows
with the code that ran, and hardly with how long it ran.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import IO, NamedTuple

from tvm_qwen.system.errors import InputError
from tvm_qwen.target.cores import InstructionCost
from tvm_qwen.timing.llvm import Llvm, UnmodelledError

# For one run of llvm-mca, which takes 5 KB a line, and time for each pair of a line and a vsetvli.
_MOST_LINES, _MOST_PAIRS = 1 << 14, 1 << 20


class _Block(NamedTuple):
    # Those that LLVM is to model, and the cycles that the board gives for the rest.
    lines: list[str]
    given_cycles: float


class _Stretch(NamedTuple):
    warm: int
    vset: int
    edges: Sequence[int]


class SpanCounter:
    """Follows the plugin's `output` as it grows. Here every instruction costs 1."""

    def __init__(self, output: IO[bytes]) -> None:
        self._output, self._offset = output, 0
        self._block_of: dict[int, int] = {}
        self._lengths: dict[int, int] = {}

    def new_spans(self) -> list[int]:
        """The cost of each span that has ended since the last call. The guest must be waiting."""
        records = defaultdict(list)
        self._output.seek(self._offset)
        for kind, *numbers in map(bytes.split, self._output.readlines()):
            records[kind].append([int(number, 16) for number in numbers])
        self._offset = self._output.tell()
        self._learn_blocks({block: words for block, *words in records[b"block"]})
        self._block_of |= {edge[0]: edge[1] for edge in records[b"edge"]}
        self._learn_edges([_Stretch(each[0], each[1], each[2:]) for each in records[b"stretch"]])
        return [
            round(sum(n * self._mean(edge) for edge, n in zip(span[::2], span[1::2], strict=True)))
            for span in records[b"span"]
        ]

    def _mean(self, edge: int) -> float:
        return self._lengths[self._block_of[edge]]

    def _learn_blocks(self, blocks: dict[int, list[int]]) -> None:
        self._lengths |= {block: len(words) for block, words in blocks.items()}

    def _learn_edges(self, stretches: Sequence[_Stretch]) -> None:
        """A count does not depend on what ran before."""


class CycleModel(SpanCounter):
    """Here an instruction costs what it adds to the time of a core's pipeline."""

    def __init__(self, output: IO[bytes], llvm: Llvm, costs: Sequence[InstructionCost]) -> None:
        super().__init__(output)
        self._llvm, self._costs = llvm, costs
        self._texts: dict[int, str] = {}
        self._blocks: dict[int, _Block] = {}
        self._cycles, self._samples = Counter[int](), Counter[int]()

    def _mean(self, edge: int) -> float:
        given = self._blocks[self._block_of[edge]].given_cycles
        return self._cycles[edge] / self._samples[edge] + given

    def _learn_blocks(self, blocks: dict[int, list[int]]) -> None:
        if new := {word for words in blocks.values() for word in words} - self._texts.keys():
            self._texts |= self._llvm.disassemble(new)
        for block, words in blocks.items():
            lines, given = [], 0.0
            for word in words:
                text = self._texts.get(word)
                if cost := next((each for each in self._costs if each.fits(word, text)), None):
                    given += cost.cycles
                elif text:
                    lines.append(text)
                else:
                    raise _without_cost(
                        f"LLVM does not know the instruction {word:#010x}",
                        f"match = {word & 0x707F:#x}, mask = 0x707f",
                    )
            self._blocks[block] = _Block(lines, given)

    def _learn_edges(self, stretches: Sequence[_Stretch]) -> None:
        for batch in self._batches(stretches):
            try:
                timelines = self._llvm.finishing_cycles([lines for _, lines in batch])
            except UnmodelledError as error:
                raise _without_cost(
                    f"LLVM's model of {self._llvm.core} has no cost for `{error}`",
                    f'name = "{str(error).split()[0]}"',
                    "give --mtune a core that has it, or ",
                ) from None
            for ((warm, _, edges), _), timeline in zip(batch, timelines, strict=True):
                lengths = (len(self._lines(edge)) for edge in edges)
                ends = [timeline[last] for last in accumulate(lengths, initial=0)]
                for n in range(warm, len(edges)):
                    self._cycles[edges[n]] += ends[n + 1] - ends[n]
                    self._samples[edges[n]] += 1

    def _lines(self, edge: int) -> list[str]:
        return self._blocks[self._block_of[edge]].lines

    def _batches(self, stretches: Sequence[_Stretch]) -> Iterator[list[tuple[_Stretch, list[str]]]]:
        """Each stretch with its text, which opens with one line that belongs to no edge."""
        batch, length, vsets = [], 0, 0
        for n, stretch in enumerate(stretches, 1):
            lines = [self._texts.get(stretch.vset, "nop")]
            lines += [line for edge in stretch.edges for line in self._lines(edge)]
            batch.append((stretch, lines))
            length += len(lines)
            vsets += sum(line.startswith("vset") for line in lines)
            if length > _MOST_LINES or length * vsets > _MOST_PAIRS or n == len(stretches):
                yield batch
                batch, length, vsets = [], 0, 0


def _without_cost(cause: str, keys: str, other_remedy: str = "") -> InputError:
    return InputError(
        f"{cause}; {other_remedy}give its cost at the top of board.toml, as in "
        f"instructions = [{{ {keys}, cycles = 1 }}]"
    )
