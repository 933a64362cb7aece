"""A schedule as plain data: the decisions that a rule sampled, and the steps that it took.

Commands that only run a package import this, so it does not import TVM.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

# A kernel's attribute: the values that `decide` gives in place of its defaults.
DECISIONS = "decisions"
_NAMED = "decision."


def decide(sch: Any, name: str, options: Iterable[int], default: int) -> Any:
    """A sampling instruction, which takes `default` unless a record or the tuner knows better."""
    value = int(sch.mod["main"].attrs.get(DECISIONS, {}).get(name, default))
    values = sorted({*map(int, options), value})
    sample = sch.sample_categorical(values, [1 / len(values)] * len(values), values.index(value))
    # Not on the root block: TVM would then change the loops under it in place, in the original too.
    sch.annotate(sch.get_sblock("result"), _NAMED + name, sample)
    return sample


class Step(NamedTuple):
    """One of TVM's instructions. A string among the inputs names an output or a decision."""

    primitive: str
    inputs: tuple[str | int | None, ...]
    attributes: tuple[str | int, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Trace:
    """Without steps, it stands for what our own rule does with these decisions."""

    choices: tuple[tuple[str, int], ...] = ()
    steps: tuple[Step, ...] = ()

    @property
    def decisions(self) -> dict[str, int]:
        return dict(self.choices)

    def deciding(self, decisions: Mapping[str, int]) -> "Trace":
        merged = {name: int(value) for name, value in {**self.decisions, **decisions}.items()}
        return Trace(tuple(merged.items()), self.steps)

    @classmethod
    def of(cls, trace: Any) -> Self:
        """A sample that `decide` did not name is called by its number."""
        instructions, sampled = trace.simplified(remove_postproc=False).as_json()
        names = {
            inputs[1]: attributes[0].removeprefix(_NAMED)
            for kind, inputs, attributes, _ in instructions
            if kind == "Annotate" and attributes[0].startswith(_NAMED)
        }
        named, picks = set(names), {int(index): pick for index, pick in sampled}
        decisions: dict[str, int] = {}
        steps = []
        for index, (kind, inputs, attributes, outputs) in enumerate(instructions):
            if kind in ("SampleCategorical", "SamplePerfectTile"):
                pick = picks[index]
                values = pick if isinstance(pick, list) else [attributes[0][int(pick)]]
                for output, value in zip(outputs, values, strict=True):
                    name = names.setdefault(output, f"sample{len(names) - len(named)}")
                    decisions[name] = int(value)
            elif kind != "EnterPostproc" and not (kind == "Annotate" and inputs[1] in named):
                given = (None if x == "None" else names.get(x, x) for x in map(_plain, inputs))
                steps.append(Step(kind, (*given,), (*map(_plain, attributes),), (*outputs,)))
        used = {name for step in steps for name in step.inputs}
        needed = (
            step for step in steps if step.primitive != "GetSBlock" or step.outputs[0] in used
        )
        return cls(tuple(decisions.items()), tuple(needed))


def _plain(value: Any) -> Any:
    value = getattr(value, "value", value)
    return int(value) if isinstance(value, int) else str(value)
