"""Any static-shape Relax module as entries. What we cannot lower goes through TVM's LegalizeOps."""

import contextlib
import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm_ffi
from tvm import IRModule, ir, relax, tirx

from tvm_qwen.compiler.frontend.relax.converters import CONVERTERS, RelaxCall
from tvm_qwen.compiler.frontend.relax.legalize import is_one_kernel, legalize
from tvm_qwen.compiler.frontend.relax.model import (
    FORWARD,
    MAIN,
    NUM_INPUT,
    OUTPUT_NAMES,
    STATE_NAMES,
    UPPER_BOUNDS,
    Provenance,
    RelaxModel,
    spellings,
)
from tvm_qwen.compiler.graph.function import Function, Origin, Var
from tvm_qwen.compiler.graph.graph import Graph, dtype_of, shape_of
from tvm_qwen.compiler.graph.operator import decode, is_ours, is_setting
from tvm_qwen.compiler.graph.ops.generic import TirCall
from tvm_qwen.compiler.graph.shapes import ROWS, Dim, TensorType, dim, same_shape
from tvm_qwen.compiler.graph.weight import Weight
from tvm_qwen.package.signature import is_language_model
from tvm_qwen.system.errors import InputError, last_line

# A tensor's variable in the graph, a tuple of values, or a shape or a scalar as Relax has it.
Value = Any

_LANGUAGE_ENTRIES = ("prefill", "prefill_head", "decode", "decode_head")
_INTEGERS = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_DTYPES = ("bool", "float16", "float32", "float64", *_INTEGERS)


def check_module(module: IRModule) -> None:
    try:
        relax.analysis.well_formed(module)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the module is not well formed: {last_line(error)}") from None


def read_module(model: RelaxModel) -> list[Function]:
    functions = {var.name_hint: function for var, function in model.module.functions_items()}
    # `export_tvm` names the entry after its method.
    single = FORWARD if FORWARD in functions and MAIN not in functions else MAIN
    names = _LANGUAGE_ENTRIES if is_language_model(model.extras) else (single,)
    for name in names:
        if not isinstance(functions.get(name), relax.Function):
            hint = "; give `compile` all that `load` returned" * ("prefill" in functions)
            raise InputError(f"the module has no Relax function {name!r}{hint}")
    _check_assigned(model, [functions[name] for name in names])
    weights = model.weights.current()
    return [_read_entry(model, weights, name, functions[name]) for name in names]


def _port_names(model: RelaxModel) -> dict[str, str]:
    return spellings([*model.input_names, *model.weights])


def _check_assigned(model: RelaxModel, entries: Sequence[relax.Function]) -> None:
    """Only now can it be told from the weight of a parameter that the user has yet to add."""
    known = _port_names(model)
    spelt = (str(parameter.name) for entry in entries for parameter in entry.params)
    parameters = {known.get(name, name) for name in spelt}
    for name in sorted(model.weights.assigned - parameters):
        close = difflib.get_close_matches(name, parameters, 1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise InputError(f"weights[{name!r}] was set, but the module has no such parameter{hint}")


def _read_entry(
    model: RelaxModel, weights: Mapping[str, Weight], name: str, function: relax.Function
) -> Function:
    attributes = function.attrs
    has_rows = is_language_model(model.extras)
    rows = int(attributes[UPPER_BOUNDS][ROWS.name]) if has_rows else 1
    graph = Graph(FORWARD if name == MAIN else name, rows)
    sources = {var: source for (owner, var), source in model.sources.items() if owner == name}
    sources = {spelt: sources[var] for spelt, var in spellings(sources).items()}
    reader = Reader(graph, model.module, sources, has_rows=has_rows)

    # Without values for them, weights are inputs like any other. `from_onnx` may hand them along.
    count = int(attributes.get(NUM_INPUT, len(function.params)))
    handed = dict(zip(function.params[count:], attributes.get("params", ()), strict=False))
    arguments, inputs, known = [], set(), _port_names(model)
    state = set(map(str, attributes.get(STATE_NAMES, ())))
    for parameter in function.params:
        port = known.get(str(parameter.name), str(parameter.name))
        with reader.at(Origin(port)):
            ty = reader.type_of(parameter.ty)
            if not isinstance(ty, TensorType):
                raise ValueError("a parameter must be a tensor")
            if parameter in handed:
                arguments.append(graph.constant(handed[parameter].numpy()))
            elif weight := weights.get(port):
                if (weight.shape, weight.dtype) != ty:
                    raise ValueError(f"its weight is {weight.dtype} {list(weight.shape)}")
                arguments.append(graph.weight(weight))
            elif port in inputs:
                raise ValueError("two parameters have this name")
            else:
                inputs.add(port)
                arguments.append((graph.state if port in state else graph.input)(port, *ty))

    results = list(_flattened(reader.apply(function, arguments)))
    names = list(map(str, attributes.get(OUTPUT_NAMES, ())))
    if len(names) != len(results):
        names = [f"output_{n}" for n in range(len(results))]
    for output, result in zip(names, results, strict=True):
        if not _is_tensor(result):
            raise InputError(f"the module's result {output!r} is not a tensor")
        if output in inputs and graph.node(result):
            raise InputError(f"the module's parameter {output!r} has the name of an output")
    return graph.finish(dict(zip(names, results, strict=True)))


class Reader:
    """Evaluates Relax functions into a graph. `sources` places variables, by their names.

    `stands_for` is the source model's operator, if TVM made the whole module for one.
    """

    def __init__(
        self,
        graph: Graph,
        module: IRModule,
        sources: Mapping[str, Provenance] | None = None,
        *,
        has_rows: bool = False,
        stands_for: str = "",
    ) -> None:
        self._graph, self._module, self._sources = graph, module, sources
        self._has_rows, self._stands_for = has_rows, stands_for
        self._values: dict[Var, Value] = {}
        # In a module that LegalizeOps wrote: the function of one call that it was given.
        self._original: relax.Function | None = None

    def apply(self, function: relax.Function, arguments: Sequence[Value]) -> Value:
        self._values |= zip(function.params, arguments, strict=True)
        # Those that it calls belong to the node of the call.
        sources, self._sources = self._sources, None
        bindings = [binding for block in function.body.blocks for binding in block.bindings]
        places = _places([str(binding.var.name) for binding in bindings], sources or {})
        for binding, (origin, label, stands_for) in zip(bindings, places, strict=True):
            if sources is not None:
                self._stands_for = stands_for
            with self.at(origin) if sources is not None else contextlib.nullcontext():
                value = self._values[binding.var] = self._value(binding.value)
            if label and _is_tensor(value) and not self._graph.is_constant(value):
                self._graph.label(value, label.name, tuple(map(self._dim, label.shape)))
        return self._value(function.body.body)

    @contextlib.contextmanager
    def at(self, origin: Origin) -> Iterator[None]:
        self._graph.origin = origin
        try:
            yield
        except ValueError as error:
            raise InputError(f"the module's {origin}: {last_line(error)}") from None

    def type_of(self, ty: ir.Type) -> Any:
        """A TensorType, a tuple of types, or None for anything else."""
        if isinstance(ty, relax.TupleType):
            return tuple(map(self.type_of, ty.fields))
        if not isinstance(ty, relax.TensorType):
            return None
        if not isinstance(ty.shape, relax.ShapeExpr) or ty.dtype is None:
            raise ValueError("its shape or its element type is not known before it runs")
        if (dtype := str(ty.dtype.dtype)) not in _DTYPES:
            raise ValueError(f"the element type {dtype} is not supported")
        return TensorType(tuple(map(self._dim, ty.shape.values)), dtype)

    def _dim(self, extent: Dim) -> Dim:
        if isinstance(extent := dim(extent), int):
            return extent
        if not self._has_rows:
            raise ValueError(f"its extent {extent} is symbolic, and shapes must be static")
        return dim(tvm_ffi.structural_map(extent, (tirx.Var, lambda _: ROWS)))

    def _value(self, expr: relax.Expr) -> Value:
        match expr:
            case ir.Var() if expr in self._values:
                return self._values[expr]
            case ir.GenericConst() if isinstance(expr.ty, relax.TensorType):
                self.type_of(expr.ty)
                return self._graph.constant(expr.value.numpy())
            case ir.Tuple():
                return tuple(map(self._value, expr.fields))
            case ir.TupleGetItem():
                return self._value(expr.tuple_value)[expr.index]
            case ir.GlobalVar():
                return self._module[expr]
            case relax.If():
                raise ValueError("an `if` is not supported; compute both sides and use `where`")
            case ir.Call():
                return self._call(expr)
        return expr

    def _call(self, call: ir.Call) -> Value:
        if isinstance(call.ty, relax.ShapeType) and call.ty.values is not None:
            return relax.ShapeExpr(call.ty.values)
        arguments = list(map(self._value, call.args))
        if not isinstance(call.op, ir.Op):
            if not isinstance(callee := self._value(call.op), relax.Function):
                raise ValueError("it calls a function that is not in the module")
            return self.apply(callee, arguments)
        result = self.type_of(call.ty)
        if call.op.name == "relax.call_tir":
            return self._call_tir(str(call.args[0].name_hint), arguments[0], arguments[1], result)
        if call.op.name.startswith("relax.call_"):
            raise ValueError(f"{call.op.name} is not supported; give a PrimFunc to `call_tir`")
        with contextlib.suppress(ValueError):
            return self._lowered(call, arguments, result)
        return self._legalized(call, arguments)

    def _lowered(self, call: ir.Call, arguments: Sequence[Value], result: Any) -> Value:
        """Our operators compute in float32, so halves are widened around them."""
        graph, name = self._graph, str(call.op.name)
        dtypes = {dtype_of(x) for x in _flattened(tuple(arguments)) if _is_tensor(x)}
        if "float64" in dtypes | {ty.dtype for ty in _types(result)}:
            raise ValueError("we have no lowering for float64")
        operands = [_mapped(self._widened, argument) for argument in arguments]
        if name in CONVERTERS:
            value = CONVERTERS[name](graph, RelaxCall(call.attrs, result), *operands)
        elif is_ours(name) and all(_is_tensor(x) or is_setting(x) for x in operands):
            value = graph.apply(decode(call), *filter(_is_tensor, operands))
        else:
            raise ValueError(f"we have no lowering for {name}")
        types = iter(_types(result))
        return _mapped(lambda x: self._narrowed(x, next(types)), value)

    def _widened(self, x: Value) -> Value:
        is_half = _is_tensor(x) and dtype_of(x) == "float16"
        return self._graph.cast(x, "float32") if is_half else x

    def _narrowed(self, x: Var, ty: TensorType) -> Var:
        x = self._graph.cast(x, ty.dtype) if ty.dtype == "float16" else x
        if dtype_of(x) != ty.dtype or not same_shape(shape_of(x), ty.shape):
            raise ValueError("our lowering would give another type")
        return x

    def _call_tir(self, name: str, function: object, given: Sequence[Value], result: Any) -> Value:
        if not isinstance(function, tirx.PrimFunc):
            raise ValueError(f"{name} is not a PrimFunc of the module")
        scalars = {p: x for p, x in zip(function.params, given, strict=False) if not _is_tensor(x)}
        if not all(isinstance(x, tirx.IntImm | tirx.FloatImm) for x in scalars.values()):
            raise ValueError(f"{name} must be given only tensors and constants")
        function = function.specialize(scalars) if scalars else function
        arguments, types = list(filter(_is_tensor, given)), list(_types(result))
        operands = [TensorType.of(x) for x in arguments]
        calls = TirCall.for_each_result(name, function, operands, types, self._stands_for)
        if self._original is not None and is_one_kernel(self._module) and not self._has_rows:
            calls = (replace(each, original=self._original) for each in calls)
        values = tuple(self._graph.apply(each, *arguments) for each in calls)
        return values[0] if isinstance(result, TensorType) else values

    def _legalized(self, call: ir.Call, arguments: Sequence[Value]) -> Value:
        """Gives TVM's passes a module of this one call, and reads what they make of it."""
        graph, name = self._graph, str(call.op.name)
        if self._original is not None:
            raise ValueError(f"neither we nor TVM's LegalizeOps can lower {name}")
        parameters: dict[Var, Var] = {}

        def operand(x: Value) -> relax.Expr:
            if isinstance(x, tuple):
                return relax.Tuple(list(map(operand, x)))
            if not _is_tensor(x):
                return x
            if graph.is_constant(x) and not shape_of(x):
                return relax.const(graph.value(x), dtype_of(x))
            return parameters.setdefault(x, relax.Var(f"operand{len(parameters)}", x.ty))

        alone = ir.Call(call.op, list(map(operand, arguments)), call.attrs, call.ty_args)
        original, module = legalize(alone, list(parameters.values()))
        reader = Reader(graph, module, has_rows=self._has_rows, stands_for=self._stands_for or name)
        reader._original = original
        return reader.apply(module[MAIN], list(parameters))


def _places(names: Sequence[str], sources: Mapping[str, Provenance]) -> list[Provenance]:
    """A variable that a pass has added is part of the next one that the source model has."""
    places, origin = [], None
    for name in reversed(names):
        origin = sources[name].origin if name in sources else origin
        places.append(sources.get(name) or Provenance(origin or Origin(name)))
    return places[::-1]


def _is_tensor(value: Value) -> bool:
    return isinstance(value, ir.Var) and isinstance(value.ty, relax.TensorType)


def _flattened(value: Value) -> Iterator[Value]:
    if isinstance(value, tuple):
        for item in value:
            yield from _flattened(item)
    else:
        yield value


def _types(ty: Any) -> Iterator[TensorType]:
    if isinstance(ty, TensorType):
        yield ty
    else:
        for item in ty or ():
            yield from _types(item)


def _mapped(change: Any, value: Value) -> Value:
    return tuple(_mapped(change, x) for x in value) if isinstance(value, tuple) else change(value)
