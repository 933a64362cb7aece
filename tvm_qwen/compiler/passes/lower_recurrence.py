"""Gives the delta rule its numerics, and with them the elements and the layout of its state."""

from collections.abc import Sequence

from tvm_qwen.compiler.graph.function import Function, Node, Var
from tvm_qwen.compiler.graph.graph import Graph, rewrite, shape_of
from tvm_qwen.compiler.graph.ops.delta_rule import DeltaRule, FixedDeltaRule
from tvm_qwen.compiler.passes.context import Context


def lower_recurrence(functions: Sequence[Function], context: Context) -> Sequence[Function]:
    # 8-bit activations are for chips, where 64-bit products would take as long as all the MatMuls.
    is_float = context.mode.at_run_time.is_float or context.mode.activation_bits == 8
    return functions if is_float else list(map(_in_integers, functions))


def _in_integers(function: Function) -> Function:
    names = {var: name for name, var in function.state.items()}

    def rule(graph: Graph, var: Var, node: Node) -> Var | None:
        match node:
            case Node(DeltaRule(epsilon), [floats, *operands]):
                slots, heads, key_dim, value_dim = shape_of(floats)
                name, shape = names[function.nodes[var].arguments[0]], (value_dim, key_dim + 1)
                state = graph.state(name, (slots, heads, *shape), "int64")
                return graph.apply(FixedDeltaRule(epsilon), state, *operands)
        return None

    return rewrite(function, rule) if names else function
