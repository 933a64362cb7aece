"""A finished Relax function, with what Relax has no place for."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from tvm import ir

from tvm_qwen.compiler.ir.operator import Operator, decode
from tvm_qwen.compiler.ir.shapes import Expr, Shape
from tvm_qwen.compiler.ir.weight import Weight

Var: TypeAlias = Any  # a Relax variable of tensor type; hashed by identity


class Origin(NamedTuple):
    """The node of the source model that a call was made for."""

    node: str = ""
    module: str = ""

    def __str__(self) -> str:
        where = f" in {self.module}" if self.module not in ("", self.node) else ""
        return f"node {self.node!r}{where}"


class Label(NamedTuple):
    """A value as the source model has it. Passes may hold its elements in another shape."""

    name: str
    shape: Shape


class Node(NamedTuple):
    """One binding, decoded so that it suits a `match` statement."""

    operator: Operator
    arguments: tuple[Var, ...]

    @classmethod
    def of(cls, call: Expr) -> "Node":
        return cls(decode(call), tuple(a for a in call.args if isinstance(a, ir.Var)))


@dataclass(frozen=True, eq=False)
class Function:
    """One entry of a model. The parameters of `relax` are its inputs, state and weights."""

    name: str
    max_rows: int
    relax: Expr
    inputs: Mapping[str, Var]
    state: Mapping[str, Var]
    weights: Mapping[Var, Weight]
    outputs: Mapping[str, Var]
    origins: Mapping[Var, Origin]
    # The source model's own names for values, by which they are compared with a reference.
    names: Mapping[Var, Label]

    @cached_property
    def calls(self) -> dict[Var, Expr]:
        blocks = self.relax.body.blocks
        return {binding.var: binding.value for block in blocks for binding in block.bindings}

    @cached_property
    def nodes(self) -> dict[Var, Node]:
        """The bindings, each after those that it reads."""
        return {var: Node.of(call) for var, call in self.calls.items()}

    @cached_property
    def readers(self) -> dict[Var, list[Var]]:
        """For each value, the bindings that read it, once for every use."""
        readers: dict[Var, list[Var]] = {var: [] for var in (*self.relax.params, *self.nodes)}
        for var, node in self.nodes.items():
            for argument in node.arguments:
                readers[argument].append(var)
        return readers
