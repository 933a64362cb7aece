"""Questions that patterns ask of a graph."""

from collections.abc import Sequence

from tvm_qwen.compiler.ir.function import Var
from tvm_qwen.compiler.ir.graph import Graph, shape_of
from tvm_qwen.compiler.ir.operator import Operator
from tvm_qwen.compiler.ir.shapes import same


def operands(graph: Graph, var: Var, operator: Operator) -> tuple[Var, ...]:
    """The operands of `var` if `operator` gives it, and else none."""
    node = graph.node(var)
    return node.arguments if node is not None and node.operator == operator else ()


def both_ways(pair: Sequence[Var]) -> list[tuple[Var, Var]]:
    """The operands of a commutative operator, in either order."""
    return [(pair[0], pair[1]), (pair[1], pair[0])] if pair else []


def scalar(graph: Graph, var: Var) -> float | None:
    """The value of a constant that has one element."""
    if graph.is_constant(var) and all(same(extent, 1) for extent in shape_of(var)):
        return float(graph.value(var).item())
    return None
