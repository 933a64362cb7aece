"""All that the passes go by, besides the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tvm_qwen.compiler.fitting import Fitted
from tvm_qwen.compiler.graph.weight import Weight
from tvm_qwen.numerics.formats import Format
from tvm_qwen.numerics.modes import Mode
from tvm_qwen.schedules.choices import Choice, Planner, TaskKey
from tvm_qwen.schedules.rules import Rule
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.target.target import Target

# Gives a constant matrix's balance, if it needs one.
Balancer = Callable[[Weight, Format], Array | None]


@dataclass(frozen=True)
class Context:
    target: Target
    mode: Mode
    planner: Planner
    # By the name of an entry of one operator: its choice, in place of the planner's.
    given: Mapping[str, tuple[TaskKey, Choice]] = field(default_factory=dict)
    # A plugin's, which come before ours.
    rules: Sequence[Rule] = ()
    progress: Progress = SILENT
    cache_bits: int = 32
    # By the name of a stored weight: its levels, if calibration chooses them.
    fitted: Mapping[str, Fitted] = field(default_factory=dict)
    # A plan that is only made for its size reads no weight, and assumes each one's balance.
    assumed_balance: Balancer | None = None

    def choice(self, entry: str, key: TaskKey) -> Choice | None:
        """The trace for a kernel of `entry`. A pass reads from it how to write the kernel."""
        own, choice = self.given.get(entry, (None, None))
        return choice if type(own) is type(key) else self.planner.choice(key)
