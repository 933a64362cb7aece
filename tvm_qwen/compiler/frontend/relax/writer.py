"""Entries as a well-formed module, in Relax's own operators wherever it has one."""

import itertools
from collections.abc import Container, Sequence

import numpy as np
from tvm import ir, relax
from tvm.relax import op

from tvm_qwen.compiler.frontend.relax.legalize import call_of
from tvm_qwen.compiler.frontend.relax.model import (
    FORWARD,
    MAIN,
    NUM_INPUT,
    OUTPUT_NAMES,
    STATE_NAMES,
    UPPER_BOUNDS,
    Provenance,
    RelaxModel,
    printable_call,
)
from tvm_qwen.compiler.graph.function import Function, Node, Var
from tvm_qwen.compiler.graph.graph import dtype_of, shape_of
from tvm_qwen.compiler.graph.operator import Operator
from tvm_qwen.compiler.graph.ops import functions
from tvm_qwen.compiler.graph.ops.elementwise import MULTIPLY
from tvm_qwen.compiler.graph.ops.generic import TirCall
from tvm_qwen.compiler.graph.ops.indexing import CheckIndex, Concat, Gather, GatherElements
from tvm_qwen.compiler.graph.ops.layers import RmsNorm, Softmax
from tvm_qwen.compiler.graph.ops.matmul import MatMul
from tvm_qwen.compiler.graph.ops.reductions import ArgExtreme, PrefixSum, Reduce
from tvm_qwen.compiler.graph.ops.views import Slice
from tvm_qwen.compiler.graph.shapes import ROWS, TensorType
from tvm_qwen.compiler.graph.weight import Weight
from tvm_qwen.system.arrays import Array

_REDUCTIONS = {"sum": op.sum, "mean": op.mean, "product": op.prod, "max": op.max, "min": op.min}
_ACTIVATIONS = {
    functions.GELU: op.nn.gelu,
    functions.GELU_TANH: op.nn.gelu_tanh,
    functions.SOFTPLUS: op.nn.softplus,
}


def write_module(entries: Sequence[Function]) -> RelaxModel:
    model, builder = RelaxModel(None), relax.BlockBuilder()
    model.input_names = tuple(name for e in entries for name in (*e.inputs, *e.state))
    taken = set(model.input_names)
    weight_names: dict[str, str] = {}
    sources: dict[tuple[str, str], Provenance] = {}

    def public_name(weight: Weight) -> str:
        if weight.name not in weight_names:
            name = weight_names[weight.name] = _unique(weight.plain_name, taken)
            taken.add(name)
            model.weights.lazy[name] = weight
        return weight_names[weight.name]

    for entry in entries:
        name = MAIN if entry.name == FORWARD else entry.name
        stored = {var: weight.permuted or weight for var, weight in entry.weights.items()}
        names = {w.name: public_name(w) for w in stored.values() if w.size > 1}
        writer = _Writer(builder, entry, names)
        builder.add_func(writer.function().with_attr("global_symbol", name), name)
        sources |= {(name, var): source for var, source in writer.sources.items()}
    model.module, model.sources = builder.get(), sources
    return model


class _Writer:
    def __init__(
        self, builder: relax.BlockBuilder, entry: Function, weight_names: dict[str, str]
    ) -> None:
        self._builder, self._entry, self._weight_names = builder, entry, weight_names
        ports = {**entry.inputs, **entry.state}
        self._parameters = {name: relax.Var(name, var.ty) for name, var in ports.items()}
        self._values: dict[Var, relax.Expr] = {
            var: self._parameters[name] for name, var in ports.items()
        }
        self._bindings: list[relax.VarBinding] = []
        self._taken = {*ports, *weight_names.values()}
        self.sources: dict[str, Provenance] = {}

    def function(self) -> relax.Function:
        entry = self._entry
        for var, node in entry.nodes.items():
            if not self._is_scaled_norm(var):
                label, origin = entry.names.get(var), entry.origins[var]
                hint = label.name if label else origin.node or node.operator.label
                value = self._values[var] = self._bind(self._call(var, node), hint)
                stands_for = node.operator.stands_for if isinstance(node.operator, TirCall) else ""
                self.sources[str(value.name)] = Provenance(origin, label, stands_for)
        results = [self._value(var) for var in entry.outputs.values()]
        result = self._builder.normalize(relax.Tuple(results) if results[1:] else results[0])
        output = relax.Var(_unique("output", self._taken), result.ty)
        block = relax.DataflowBlock([*self._bindings, relax.VarBinding(output, result)])
        count = len(entry.inputs) + len(entry.state)
        attributes = {NUM_INPUT: count, OUTPUT_NAMES: list(entry.outputs)}
        if entry.state:
            attributes[STATE_NAMES] = list(entry.state)
        if any(not isinstance(d, int) for v in entry.inputs.values() for d in shape_of(v)):
            attributes[UPPER_BOUNDS] = {ROWS.name: entry.max_rows}
        body = self._builder.normalize(relax.SeqExpr([block], output))
        function = relax.Function(list(self._parameters.values()), body, output.ty)
        # Each function must have a row count of its own.
        return relax.utils.copy_with_new_vars(function.with_attrs(attributes))

    def _bind(self, call: ir.Call, hint: str) -> Var:
        call, name = self._builder.normalize(call), _unique(hint, self._taken)
        self._taken.add(name)
        self._bindings.append(relax.VarBinding(relax.DataflowVar(name, call.ty), call))
        return self._bindings[-1].var

    def _value(self, var: Var) -> relax.Expr:
        if var not in self._values:
            self._values[var] = self._weight(self._entry.weights[var])
        return self._values[var]

    def _weight(self, weight: Weight) -> relax.Expr:
        """Scalars are written out, and a transposed weight is shown as its file has it."""
        if weight.size <= 1:
            return self._literal(weight.load())
        stored = weight.permuted or weight
        name = self._weight_names[stored.name]
        ty = TensorType(stored.shape, stored.dtype).to_relax()
        parameter = self._parameters.setdefault(name, relax.Var(name, ty))
        if stored is weight:
            return parameter
        return self._bind(op.permute_dims(parameter, weight.axes), f"{name}.transposed")

    def _literal(self, values: Array) -> relax.Expr:
        """Made of a finite scalar, since TVMScript reads no other constant back."""
        value = np.resize(values, ())
        scalar = relax.const(value, str(value.dtype))
        if not np.isfinite(value):
            sides = np.nan_to_num(value, posinf=1, neginf=-1), np.zeros_like(value)
            operands = (relax.const(side, str(value.dtype)) for side in sides)
            scalar = self._bind(op.divide(*operands), "constant")
        if values.shape == ():
            return scalar
        return self._bind(op.broadcast_to(scalar, values.shape), "constant")

    def _is_scaled_norm(self, var: Var) -> bool:
        """Whether the one reader of an RmsNorm scales it, as Relax's own operator does."""
        entry = self._entry
        match entry.nodes.get(var), [entry.nodes[reader] for reader in entry.readers[var]]:
            case Node(RmsNorm()), [Node(operator, [first, scale])] if operator is MULTIPLY:
                is_vector = scale in entry.weights and shape_of(scale) == shape_of(var)[-1:]
                is_seen = var in entry.names or var in set(entry.outputs.values())
                return first.same_as(var) and is_vector and not is_seen
        return False

    def _call(self, var: Var, node: Node) -> relax.Expr:
        if node.arguments and self._is_scaled_norm(node.arguments[0]):
            norm = self._entry.nodes[node.arguments[0]]
            node = Node(norm.operator, (*norm.arguments, node.arguments[1]))
        return self._standard(node.operator, list(map(self._value, node.arguments)), var)

    def _standard(self, operator: Operator, operands: list[relax.Expr], result: Var) -> relax.Expr:
        is_real = dtype_of(result) == "float32"
        match operator, operands:
            case MatMul("general"), _:
                return op.matmul(*operands)
            case Softmax(), [x]:
                return op.nn.softmax(x)
            case RmsNorm(epsilon), [x, scale]:
                return op.nn.rms_norm(x, scale, -1, epsilon)
            case Gather(axis), [data, indices]:
                return op.take(data, self._checked(indices, shape_of(data)[axis]), axis)
            case GatherElements(axis), [data, indices]:
                return op.gather_elements(data, self._checked(indices, shape_of(data)[axis]), axis)
            case Concat(axis), _:
                return op.concat(operands, axis)
            case Slice(axis, start, count, step), [x]:
                # An end of -1 would count from the other side.
                end = end if (end := start + count * step) >= 0 else -shape_of(x)[axis] - 1
                return op.strided_slice(x, [axis], [start], [end], [step])
            case Reduce(how), [x] if how in _REDUCTIONS and (how != "mean" or is_real):
                return _REDUCTIONS[how](x, -1, keepdims=True)
            case ArgExtreme(how), [x]:
                return (op.argmax if how == "max" else op.argmin)(x, -1, keepdims=True)
            case PrefixSum(), [x]:
                return op.expand_dims(self._bind(op.cumsum(x, -1), "sums"), -1)
            case TirCall(original=relax.Function() as original), _:
                return call_of(original, operands)
            case TirCall(), _:
                function = self._builder.add_func(operator.function, operator.label)
                return relax.call_tir(function, operands, result.ty)
            case _ if operator in _ACTIVATIONS:
                return _ACTIVATIONS[operator](*operands)
        call = operator.to_relax(operands, TensorType.of(result))
        if isinstance(call.attrs, ir.DictAttrs):
            return printable_call(operator, operands)
        return ir.Call(call.op, call.args, attrs=call.attrs)

    def _checked(self, indices: relax.Expr, extent: int) -> relax.Expr:
        """Relax's own operators neither check an index nor count a negative one from the end."""
        return self._bind(printable_call(CheckIndex(extent), [indices]), "indices")


def _unique(name: str, taken: Container[str]) -> str:
    names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
    return next(each for each in names if each not in taken)
