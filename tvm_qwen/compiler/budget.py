"""Whether a model may outgrow its memory, and the flags that make one fit that has.

Each way that is offered has been planned in full, as if every matrix had to be balanced, so no
weight needs to be read for it to hold.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_qwen.compiler.frontend.checkpoint.entries import blocks_for
from tvm_qwen.compiler.frontend.model import Model
from tvm_qwen.compiler.graph.ops.paged import BLOCK_TOKENS
from tvm_qwen.compiler.graph.weight import Weight
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.passes.context import Balancer
from tvm_qwen.numerics.modes import MODES
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import Progress
from tvm_qwen.system.text import flag, mib_text
from tvm_qwen.target.board import RAM
from tvm_qwen.target.demand import Demand, DoesNotFitError
from tvm_qwen.target.memory_map import MemoryMap

# Plans a model's memory with the balances that it is given, or raises DoesNotFitError.
Mapper = Callable[[Model, CompileOptions, Balancer], MemoryMap]

# A board with this many times the bytes of the weights is not worth planning for twice.
_AMPLE = 8
_STAGE = "Looking for flags that fit"


def check_early(model: Model, options: CompileOptions, plan: Mapper) -> None:
    """Raises DoesNotFitError for a model that is too large even if nothing has to be balanced."""
    weights = {each.name: each for entry in model.entries for each in entry.weights.values()}
    ample = _AMPLE * sum(weight.nbytes for weight in weights.values())
    board = options.resolve_target().board.spec
    least = min([board.ram.max_bytes, *(memory.size for memory in board.memory)])
    if options.flags["memory"] is not None or least < ample:
        plan(model, options, lambda matrix, format: None)


def advice(
    model: Model,
    options: CompileOptions,
    plan: Mapper,
    refusal: DoesNotFitError,
    progress: Progress,
) -> str:
    search = _Search(model, options, plan)
    modes = [options.flags["numerics"], *_smaller_modes(options.flags["numerics"])]
    ways: list[_Way] = []
    for done, mode in enumerate(modes):
        progress.advance(_STAGE, done, len(modes), mode)
        # Another mode may not go with the other flags.
        with contextlib.suppress(InputError):
            first = (
                search.attempt({"numerics": mode}) if done else _Way({}, overfull=refusal.overfull)
            )
            way = search.with_less_cache(first)
            # Smaller weights buy nothing where the cache lies in another memory.
            if way.fits and not any(way.cache_flags == each.cache_flags for each in ways):
                ways.append(way)
                if way.cache_flags.keys() <= {"cache_bits"}:
                    break
    progress.advance(_STAGE, len(modes), len(modes))
    if ways:
        return f"it fits with {', or with '.join(map(str, ways))}"
    if "language_model" in model.extras:
        verdict = "no --numerics or smaller cache makes it fit"
    else:
        verdict = "no --numerics makes it fit at these input shapes"
    if names := [each.memory for each in refusal.overfull if each.memory != RAM]:
        verdict += f", so take something out of the `holds` of {' and '.join(names)} in board.toml"
    return verdict


def _smaller_modes(numerics: str) -> list[str]:
    """The largest first."""
    bits = {mode.numerics: mode.format.weights.bits for mode in MODES}
    smaller = (each for each in bits if bits[each] < bits[numerics])
    return sorted(smaller, key=bits.__getitem__)[::-1]


@dataclass(frozen=True)
class _Way:
    flags: Mapping[str, Any]
    ram_bytes: int = 0
    overfull: Sequence[Demand] = ()

    @property
    def fits(self) -> bool:
        return not self.overfull

    @property
    def cache_flags(self) -> dict[str, Any]:
        return {name: value for name, value in self.flags.items() if name != "numerics"}

    @property
    def cache_share(self) -> float:
        """What would fit of the cache. It is 0 where cutting that is of no use."""
        match self.overfull:
            case [only] if only.excess < (cache := only.parts.get("state", 0)):
                return 1 - only.excess / cache
        return 0

    def __str__(self) -> str:
        words = " ".join(f"{flag(name)} {value}" for name, value in self.flags.items())
        return f"{words} ({mib_text(self.ram_bytes)} of RAM)"


@dataclass(frozen=True)
class _Search:
    model: Model
    options: CompileOptions
    plan: Mapper

    def attempt(self, flags: Mapping[str, Any]) -> _Way:
        options, model = self.options.replace(**flags), self.model
        if model.resized and flags.keys() & {"max_length", "cache_blocks"}:
            model = model.resized(options)
        try:
            return _Way(flags, self.plan(model, options, _always_uneven()).ram.size)
        except DoesNotFitError as error:
            return _Way(flags, overfull=error.overfull)

    def with_less_cache(self, way: _Way) -> _Way:
        """Gives up its low bits first, then room for a batch, and then context."""
        if self.options.flags["cache_bits"] == 32 and way.cache_share > 0:
            way = self.attempt({**way.flags, "cache_bits": 16})
        if not self.model.resized:
            return way
        facts = self.model.extras["language_model"]
        blocks = facts["cache_blocks"]
        while blocks := int(blocks * way.cache_share):
            flags = dict(way.flags)
            if blocks < blocks_for(facts["max_length"]):
                flags["max_length"] = blocks * BLOCK_TOKENS
            if facts["max_batch"] > 1 or self.options.flags["cache_blocks"]:
                flags["cache_blocks"] = blocks
            way = self.attempt(flags)
        return way


def _always_uneven() -> Balancer:
    """The most that balancing can cost: no two matrices have the same balance."""
    generator = np.random.default_rng(0)

    def balance(matrix: Weight, format: object) -> Array:
        *batch, features, _ = matrix.shape
        return generator.integers(2, size=(*batch, 1, features), dtype=np.int32)

    return balance
