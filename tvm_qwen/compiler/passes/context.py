"""All that the passes go by, besides the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tvm_qwen.schedules.choices import Chooser, MatmulPlan, Numerics, RowPlan
from tvm_qwen.schedules.rules import RULES, Rule
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.target.target import Target


@dataclass(frozen=True)
class Context:
    target: Target
    numerics: Numerics
    chooser: Chooser
    # By the name of an entry of one operator: its plan, in place of the chooser's.
    plans: Mapping[str, MatmulPlan | RowPlan] = field(default_factory=dict)
    # The first that gives a schedule is used.
    rules: Sequence[Rule] = RULES
    progress: Progress = SILENT
