"""Lowers the loops that a schedule has vectorised to RVV, since TVM would print them as invalid C.

A loop runs in strips of whole vectors, and its last strip is shorter, so no edge is scalar. Each
lane does what one round of the loop did, and a reduction of floats takes its lanes in order, so no
bit changes. A loop with anything in it that has no vector form stays as it is.
"""

from collections.abc import Sequence

import tvm_ffi
from tvm import ir, sym, tirx

from tvm_qwen.compiler.codegen.rvv import (
    BINARY,
    BITS_A_LANE,
    NoVectorFormError,
    Vectors,
    dtype_of,
    vector_functions,
)
from tvm_qwen.compiler.graph.shapes import Expr
from tvm_qwen.schedules.walk import find, substituted

_COMMUTATIVE = tirx.Add, tirx.Mul
# Steps that keep the largest of some integers.
_MAXIMA = "tq_raise_exponent", "tq_maximum_signed"


def vectorize(function: tirx.PrimFunc, vlen: int) -> tirx.PrimFunc:
    """`function` is a result of `lowering.to_flat`."""

    def lower(loop: tirx.For) -> tirx.Stmt:
        if loop.kind != tirx.ForKind.VECTORIZED:
            return loop
        try:
            return _in_strips(loop, vlen // BITS_A_LANE)
        except NoVectorFormError:
            return loop

    return tvm_ffi.structural_map(function, (tirx.For, lower))


def _in_strips(loop: tirx.For, lanes: int) -> tirx.Stmt:
    counter, extent = loop.loop_var, loop.extent
    most = tirx.const(lanes, dtype_of(counter))
    if isinstance(extent, tirx.IntImm) and (extent.value < lanes or extent.value % lanes == 0):
        strip = _Strip(loop, tirx.min(extent, most), most)
        body = strip.statement(loop.body)
    else:
        vl = tirx.Var("vl", dtype_of(counter))
        left = sym.Analyzer().simplify(loop.min + extent) - counter
        strip = _Strip(loop, vl, most)
        body = tirx.stmt_seq(tirx.Bind(vl, tirx.min(left, most)), strip.statement(loop.body))
    strips = tirx.For(counter, loop.min, extent, tirx.ForKind.SERIAL, body, step=most)
    return tirx.stmt_seq(*strip.before, strips, *strip.after)


def _is_call(node: object, name: str) -> bool:
    return isinstance(node, ir.Call) and node.op.name == name


class _Strip:
    """Translates a loop's body for `vl` rounds at once. The counter is that of the first."""

    def __init__(self, loop: tirx.For, vl: Expr, lanes: tirx.IntImm) -> None:
        self._loop, self._counter, self._vectors = loop, loop.loop_var, Vectors(vl)
        self._lanes = lanes
        # The body's own variables that differ from lane to lane.
        self._named: dict[Expr, Expr] = {}
        # What goes around the loop.
        self.before: list[tirx.Stmt] = []
        self.after: list[tirx.Stmt] = []

    def statement(self, node: tirx.Stmt) -> tirx.Stmt:
        match node:
            case tirx.BufferStore(indices=[index]):
                return self._store(node, index) if self._varies(index) else self._reduction(node)
            case tirx.SeqStmt():
                return tirx.stmt_seq(*map(self.statement, node.seq))
            case tirx.Bind() if not self._varies(node.value):
                return node
            case tirx.Bind():
                self._named[node.var] = self._vector(node.value)
                return self._vectors.then()
            case tirx.IfThenElse() if not self._varies(node.condition):
                other = None if node.else_case is None else self.statement(node.else_case)
                return tirx.IfThenElse(node.condition, self.statement(node.then_case), other)
            case tirx.For(kind=tirx.ForKind.SERIAL) if not self._varies(node.min + node.extent):
                body = self.statement(node.body)
                return tirx.For(
                    node.loop_var, node.min, node.extent, node.kind, body, step=node.step
                )
        raise NoVectorFormError(node)

    def _store(self, store: tirx.BufferStore, index: Expr) -> tirx.Stmt:
        value = self._vector(store.value)
        if (stride := self._stride(index)) is None:
            return self._vectors.scatter(store.buffer, self._vector(index), value)
        return self._vectors.store(store.buffer[index], stride, value)

    def _reduction(self, store: tirx.BufferStore) -> tirx.Stmt:
        """total = f(total, ...), where nothing else in the loop touches the total."""
        body, total = self._loop.body, store.buffer[store.indices[0]]
        uses = [var for var in find(body, tirx.Var) if var.same_as(store.buffer)]
        if len(uses) != 2 or find(body, tirx.For):
            raise NoVectorFormError(store)
        if isinstance(value := store.value, tirx.Add):
            name = f"tq_sum_{dtype_of(value)}"
            arguments = sorted([value.a, value.b], key=self._varies)
        elif _is_call(value, "tirx.call_pure_extern"):
            name, arguments = value.args[0].value, list(value.args[1:])
        else:
            raise NoVectorFormError(store)
        if not arguments or not tvm_ffi.structural_equal(arguments[0], total):
            raise NoVectorFormError(store)
        form, given = self._form([f"{name}_fold_vx", f"{name}_fold"], arguments)
        is_sum = name.startswith(("tq_sum_int", "tq_sum_uint"))
        if (is_sum or (name in _MAXIMA and form.endswith("_fold"))) and self._can_carry(total):
            return self._carried(store, None if is_sum else name, given[1:])
        folded = tirx.call_pure_extern(dtype_of(value), form, *given, self._vectors.vl)
        return self._vectors.then(tirx.BufferStore(store.buffer, folded, store.indices))

    def _can_carry(self, total: Expr) -> bool:
        """Whether there may be several strips, and the total has one place for all of them."""
        extent, body = self._loop.extent, self._loop.body
        if isinstance(extent, tirx.IntImm) and extent.value <= self._lanes.value:
            return False
        bound = {each.var for each in find(body, tirx.Bind)}
        return not find(body, tirx.IfThenElse) and bound.isdisjoint(find(total, tirx.Var))

    def _carried(
        self, store: tirx.BufferStore, maximum: str | None, terms: Sequence[Expr]
    ) -> tirx.Stmt:
        """Each lane keeps a sum or a `maximum` of its own, and those are folded only once."""
        total, whole, vectors = store.buffer[store.indices[0]], Vectors(self._lanes), self._vectors
        dtype = dtype_of(total)
        partial = whole.splat(total if maximum else tirx.const(0, dtype))
        self.before.append(whole.then())
        if maximum:
            fold, last = "tq_maximum_signed_fold", whole.cast(partial, "int64")
        else:
            fold, last = f"tq_sum_{dtype}_fold", partial
        folded = tirx.call_pure_extern(dtype_of(last), fold, total, last, self._lanes)
        self.after.append(
            whole.then(tirx.BufferStore(store.buffer, folded.astype(dtype), store.indices))
        )
        step = vectors.call(dtype, f"{maximum}_v" if maximum else "__riscv_vadd", partial, *terms)
        return vectors.carry(partial, step)

    def _varies(self, node: Expr) -> bool:
        return any(var.same_as(self._counter) or var in self._named for var in find(node, tirx.Var))

    def _stride(self, index: Expr) -> Expr | None:
        if any(var in self._named for var in find(index, tirx.Var)):
            return None
        terms = sym.detect_linear_equation(index, [self._counter])
        return terms[0] if terms else None

    def _vector(self, node: Expr) -> Expr:
        vectors = self._vectors
        if not self._varies(node):
            return vectors.splat(node)
        match node:
            case tirx.Var():
                return self._named[node] if node in self._named else vectors.count_from(node)
            case ir.TensorLoad(indices=[index]):
                if (stride := self._stride(index)) is None:
                    return vectors.gather(node.source, self._vector(index))
                return vectors.load(node, stride)
            case tirx.Cast():
                return vectors.cast(self._vector(node.value), dtype_of(node))
            case tirx.Not() | tirx.BitwiseNot():
                return vectors.invert(self._vector(node.a))
            case tirx.Let():
                return self._vector(substituted(node.body, node.var, node.value))
            case tirx.Select() if self._varies(node.condition):
                parts = node.condition, node.true_value, node.false_value
                return vectors.select(*map(self._vector, parts))
            case tirx.Select():
                return self._choice(node.condition, node.true_value, node.false_value)
            # Unlike a Select it may guard a load, and so must not compute both sides.
            case ir.Call() if _is_call(node, "prim.if_then_else") and not self._varies(
                node.args[0]
            ):
                return self._choice(*node.args)
            case ir.Call() if _is_call(node, "tirx.call_pure_extern"):
                name, *arguments = node.args
                form, given = self._form([f"{name.value}_vx", f"{name.value}_v"], arguments)
                return vectors.call(dtype_of(node), form, *given)
            case _ if isinstance(node, BINARY):
                a, b = node.a, node.b
                if isinstance(node, _COMMUTATIVE) and not self._varies(a):
                    a, b = b, a
                is_scalar = not self._varies(b)
                b = b if is_scalar else self._vector(b)
                return vectors.binary(node, self._vector(a), b, b_is_scalar=is_scalar)
        raise NoVectorFormError(node)

    def _choice(self, condition: Expr, chosen: Expr, other: Expr) -> Expr:
        with self._vectors.lazily():
            return tirx.Select(condition, self._vector(chosen), self._vector(other))

    def _form(self, forms: Sequence[str], arguments: Sequence[Expr]) -> tuple[str, list[Expr]]:
        """The first of the runtime's `forms` that takes a vector for each argument that varies."""
        for form in forms:
            pairs = list(zip(arguments, vector_functions().get(form, ()), strict=False))
            if pairs and all(each.is_vector or not self._varies(x) for x, each in pairs):
                return form, [
                    self._vector(x.astype(each.dtype)) if each.is_vector else x for x, each in pairs
                ]
        raise NoVectorFormError(forms)
