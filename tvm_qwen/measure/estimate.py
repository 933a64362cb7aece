"""The work in a prefill and in a decoded token, and the most that a chip could make of it.

A kernel takes as long as the slower of its arithmetic and its reading. The first is its modelled
cycles, or else its products at a rate that the user gives. The second is one reading of each weight
and cached token that a step needs, as the package stores it and at the rate of the memory that
holds it.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from tvm import relax

from tvm_qwen.compiler.codegen.definitions import Definitions, Place, source_of, steps_of
from tvm_qwen.compiler.graph.function import Node, Var
from tvm_qwen.compiler.graph.graph import dtype_of, shape_of
from tvm_qwen.compiler.graph.operator import Kind
from tvm_qwen.compiler.graph.ops.attention import CachedAttention
from tvm_qwen.compiler.graph.ops.indexing import Gather
from tvm_qwen.compiler.graph.ops.packing import GatherPacked
from tvm_qwen.compiler.graph.ops.paged import BLOCK_TOKENS, CacheStore
from tvm_qwen.compiler.graph.ops.recurrence import Recurrence
from tvm_qwen.compiler.graph.ops.tiled import TiledMatMul
from tvm_qwen.compiler.graph.shapes import at_rows
from tvm_qwen.measure.kernel_cycles import SAMPLER, Costs
from tvm_qwen.measure.profile import owner_of
from tvm_qwen.package.program import Entry, Program
from tvm_qwen.runner.cycles import CycleSource
from tvm_qwen.system.errors import InputError
from tvm_qwen.target.chip import Chip

Bound = Literal["compute", "memory"]


@dataclass(frozen=True)
class Work:
    macs: int = 0
    # Read from the weights and a graph's inputs, and from the cache.
    weight_bytes: int = 0
    cache_bytes: int = 0
    # The inputs' part of `weight_bytes`.
    input_bytes: int = 0

    @property
    def bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes

    @property
    def bytes_by_source(self) -> dict[str, int]:
        weights = self.weight_bytes - self.input_bytes
        return {"weights": weights, "cache": self.cache_bytes, "inputs": self.input_bytes}

    def __add__(self, other: "Work") -> "Work":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Work(*map(sum, pairs))


@dataclass(frozen=True)
class KernelWork:
    """All of one kernel's calls in a phase."""

    name: str
    computes: str
    calls: int
    work: Work
    # Modelled cycles, by the most harts that can share them. Empty with no model.
    cycles_by_tasks: Mapping[int, float]

    @property
    def cycles(self) -> int:
        return round(sum(self.cycles_by_tasks.values()))

    @property
    def macs_per_cycle(self) -> float | None:
        return self.work.macs / self.cycles if self.work.macs and self.cycles else None

    def seconds(self, chip: Chip) -> dict[Bound, float]:
        """What each would take alone, where the chip's figures tell."""
        seconds: dict[Bound, float] = {}
        if chip.clock_hz and chip.core:
            shared = (
                n / min(max(tasks, 1), chip.harts) for tasks, n in self.cycles_by_tasks.items()
            )
            seconds["compute"] = sum(shared) / chip.clock_hz
        elif chip.clock_hz and chip.macs_per_cycle:
            seconds["compute"] = self.work.macs / chip.macs_per_cycle / chip.clock_hz
        reads = [(size, chip.rate_of(source)) for source, size in self.work.bytes_by_source.items()]
        if known := [size / rate for size, rate in reads if rate]:
            seconds["memory"] = sum(known)
        return seconds

    def bound(self, chip: Chip) -> Bound | None:
        seconds = self.seconds(chip)
        return max(seconds, key=seconds.__getitem__, default=None)


@dataclass(frozen=True)
class Phase:
    """`kernels` are for all of `tokens`."""

    tokens: int
    kernels: Sequence[KernelWork]
    chip: Chip

    @property
    def work(self) -> Work:
        return sum((kernel.work for kernel in self.kernels), Work())

    @property
    def cycles(self) -> int:
        """Of one hart that does it all, if they were modelled."""
        return sum(kernel.cycles for kernel in self.kernels)

    @property
    def limits(self) -> dict[Bound, float]:
        """The most tokens a second that each allows, where the chip's figures tell."""
        totals = defaultdict[Bound, float](float)
        for kernel in self.kernels:
            for by, seconds in kernel.seconds(self.chip).items():
                totals[by] += seconds
        return {by: self.tokens / seconds for by, seconds in totals.items() if seconds}

    @property
    def bound(self) -> Bound | None:
        return min(self.limits, key=self.limits.__getitem__, default=None)

    @property
    def tokens_per_second(self) -> float | None:
        """A rate that the user gives is an average, and so says nothing of any one kernel."""
        if self.chip.core and self.limits:
            return self.tokens / sum(self._times)
        return min(self.limits.values(), default=None)

    @property
    def _times(self) -> list[float]:
        return [max(kernel.seconds(self.chip).values(), default=0) for kernel in self.kernels]

    @property
    def shares(self) -> list[tuple[KernelWork, float]]:
        """Of the time, or with no clock of the cycles or the products. The largest comes first."""
        sizes = (
            self._times if self.chip.clock_hz else [k.cycles or k.work.macs for k in self.kernels]
        )
        total = sum(sizes) or 1
        pairs = zip(self.kernels, (size / total for size in sizes), strict=True)
        return sorted(pairs, key=lambda pair: -pair[1])

    @property
    def doubling(self) -> dict[str, float]:
        """The tokens a second with twice the clock, the harts or the bandwidth."""
        phases = {k: dataclasses.replace(self, chip=chip) for k, chip in self.chip.doubled.items()}
        return {what: rate for what, phase in phases.items() if (rate := phase.tokens_per_second)}

    def to_json(self) -> dict[str, Any]:
        def cycles(of: Phase | KernelWork) -> dict[str, int]:
            return {"cycles": of.cycles} if self.chip.core else {}

        fields = {"tokens": self.tokens, "bytes": self.work.bytes, **dataclasses.asdict(self.work)}
        if bound := self.bound:
            fields |= {f"{name}_tokens_per_second": rate for name, rate in self.limits.items()}
            fields |= {"tokens_per_second": self.tokens_per_second, "bound": bound}
            fields["tokens_per_second_with_twice"] = self.doubling
        kernels = [
            {"name": each.name, "computes": each.computes, "calls": each.calls, "share": share}
            | {"macs": each.work.macs, "bytes": each.work.bytes, "bound": each.bound(self.chip)}
            | cycles(each)
            for each, share in self.shares
        ]
        return fields | cycles(self) | {"kernels": kernels}


@dataclass(frozen=True)
class Estimate:
    prefill: Phase
    # The token that follows the prefill.
    decode: Phase
    # Of the cycles, if there are any.
    source: CycleSource | None = None

    @property
    def phases(self) -> dict[str, Phase]:
        return {"prefill": self.prefill, "decode": self.decode}

    def to_json(self) -> dict[str, Any]:
        return {
            "upper_bound": True,
            **(self.source.to_json() if self.source else {}),
            "chip": dataclasses.asdict(self.decode.chip),
            **{name: phase.to_json() for name, phase in self.phases.items()},
        }


class Step(NamedTuple):
    """One call of an entry, with a row for each position."""

    entry: Entry
    positions: range


@dataclass(frozen=True)
class Workload:
    """What a prompt and the token after it ask of a program."""

    tokens: int
    prefill: Sequence[Step]
    decode: Sequence[Step]
    # Of the logits that each phase picks a token from. None is a graph, which picks none.
    vocab_size: int | None = None

    @classmethod
    def of(
        cls, program: Program, facts: Mapping[str, Any] | None, prompt_tokens: int | None
    ) -> "Workload":
        """`facts` are those of a language model. Any other graph runs whole for each new token."""
        if facts is None:
            if prompt_tokens is not None:
                raise InputError(
                    "--prompt-tokens is for checkpoints; a graph's shapes set its length"
                )
            entry = program.entries[0]
            ids = (math.prod(t.shape) for t in entry.inputs if t.dtype in ("int32", "int64"))
            whole = [Step(entry, range(entry.max_rows))]
            return cls(next(ids, 1), whole, whole)

        chunk, length = program.entry("prefill").max_rows, facts["max_length"]
        tokens = min(chunk, length) if prompt_tokens is None else prompt_tokens
        if not 1 <= tokens <= length:
            raise InputError(f"--prompt-tokens {tokens}: give a number from 1 to {length}")
        chunks = [range(start, min(start + chunk, tokens)) for start in range(0, tokens, chunk)]
        # The runtime gives any step of one row to the entry that is made for that.
        prefill = [Step(program.entry("prefill" if len(c) > 1 else "decode"), c) for c in chunks]
        head, position = Step(program.entry("decode_head"), range(1)), min(tokens, length - 1)
        decode = Step(program.entry("decode"), range(position, position + 1))
        return cls(tokens, [*prefill, head], [decode, head], facts["vocab_size"])

    @property
    def entries(self) -> list[Entry]:
        return list({s.entry.name: s.entry for s in (*self.prefill, *self.decode)}.values())


def estimate_of(
    workload: Workload,
    definitions: Definitions,
    chip: Chip,
    costs: Costs | None = None,
    source: CycleSource | None = None,
) -> Estimate:
    def phase(tokens: int, steps: Sequence[Step]) -> Phase:
        calls = [call for step in steps for call in _calls(step, definitions)]
        if workload.vocab_size is None:
            size = sum(tensor.nbytes for tensor in steps[0].entry.inputs)
            inputs = Work(weight_bytes=size, input_bytes=size)
            calls[:1] = [first._replace(work=first.work + inputs) for first in calls[:1]]
        elif costs:
            calls.append(_Call(SAMPLER, SAMPLER, range(1), Work()))
        by_kernel = defaultdict(list)
        for call in calls:
            by_kernel[call.kernel].append(call)
        return Phase(tokens, [_summed(each, costs) for each in by_kernel.values()], chip)

    return Estimate(phase(workload.tokens, workload.prefill), phase(1, workload.decode), source)


class _Call(NamedTuple):
    kernel: str
    computes: str
    positions: range
    work: Work


def _summed(calls: Sequence[_Call], costs: Costs | None) -> KernelWork:
    cycles = defaultdict[int, float](float)
    for cost in [costs(call.kernel, call.positions) for call in calls] if costs else ():
        cycles[cost.tasks] += cost.cycles
    work = sum((call.work for call in calls), Work())
    return KernelWork(calls[0].kernel, calls[0].computes, len(calls), work, cycles)


def _calls(step: Step, definitions: Definitions) -> Iterator[_Call]:
    """What several calls read counts for the first."""
    entry, positions = step
    names = {call.kernel for call in entry.calls}
    kernels = {name: _Reading(definitions.functions[name], positions) for name in names}
    read = dict[Place, int]()
    for call, places in zip(entry.calls, definitions.places[entry.name], strict=True):
        kernel, new = kernels[call.kernel], defaultdict[str, int](int)
        for (arena, offset), size in zip(places, kernel.bytes_read.values(), strict=False):
            before = read.get((arena, offset), 0)
            read[arena, offset] = max(before, size)
            new[arena] += read[arena, offset] - before
        macs = kernel.attention_macs or call.macs * len(positions) // entry.max_rows
        work = Work(macs, new["weights"], new["state"])
        yield _Call(call.kernel, owner_of(call), positions, work)


class _Reading:
    """How much of each buffer a kernel reads."""

    def __init__(self, function: relax.Function, positions: range) -> None:
        self._positions = positions
        self.attention_macs = 0
        self.bytes_read = dict.fromkeys(function.params, 0)
        steps = steps_of(function)
        for var, node in steps.items():
            if node.operator.kind is not Kind.VIEW:
                for argument, share in zip(node.arguments, self._shares(var, node), strict=True):
                    self._read(source_of(argument, steps), argument, share)
        self._read(source_of(function.body.body, steps), function.body.body, 1)

    def _read(self, buffer: Var, view: Var, share: float) -> None:
        if buffer in self.bytes_read:
            count = min(self._count(buffer), round(self._count(view) * share))
            size = count * np.dtype(dtype_of(buffer)).itemsize
            self.bytes_read[buffer] = max(self.bytes_read[buffer], size)

    def _count(self, var: Var) -> int:
        return math.prod(at_rows(shape_of(var), len(self._positions)))

    def _shares(self, result: Var, node: Node) -> Iterator[float]:
        """The part of each operand that is read."""
        # What is computed again is too little to count.
        first = node.operator.first_pointer
        shares = dict[Var, float].fromkeys(node.arguments[first:] if first else (), 0.0)
        match node:
            case Node(Gather(axis), [table, indices]):
                extent = at_rows(shape_of(table), len(self._positions))[axis]
                shares[table] = self._count(indices) / extent
            case Node(GatherPacked() as gather, [table, indices]):
                shares[table] = self._count(indices) / gather.vectors
            case Node(TiledMatMul(), [_, experts, chosen]):
                shares[experts] = self._count(chosen) / shape_of(experts)[0]
            case Node(CacheStore(), [cache, *_]):
                shares[cache] = 0
            case Node(Recurrence(), [state, *_]):
                shares[state] = 1 / shape_of(state)[0]
            case Node(CachedAttention() as attention, [_, keys, *_]):
                window = attention.window or self._positions.stop
                seen = [min(position + 1, window) for position in self._positions]
                self.attention_macs = 2 * self._count(result) // len(seen) * sum(seen)
                tokens = seen[0] + len(seen) - 1
                shares = dict.fromkeys(node.arguments, tokens / (shape_of(keys)[0] * BLOCK_TOKENS))
        return (shares.get(argument, 1) for argument in node.arguments)
