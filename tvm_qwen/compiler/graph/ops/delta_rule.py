"""The gated delta rule: a matrix S for each head, which learns to map keys to values.

For each token, S decays, S += beta k (v - k S), and the result is q S / sqrt(key_dim). Both forms
round in one order, so their NumPy gives the bits of their kernels.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tvm_qwen.compiler.graph.kernel import (
    Operand,
    c_call,
    clear,
    lanes,
    let,
    literal,
    local,
    loop,
    store,
    tasks,
    variable,
)
from tvm_qwen.compiler.graph.ops.fixed import CHECK_FINITE
from tvm_qwen.compiler.graph.ops.recurrence import Recurrence, each_row
from tvm_qwen.compiler.graph.shapes import Dim, Expr, Index, TensorType
from tvm_qwen.system.arrays import Array

# In fixed point, 1 is 2^_BITS. The upper half of a product lacks _LOST of those bits.
_BITS = 61
_LOST = 64 - _BITS
_PRODUCT_STEP = 2.0 ** (_LOST - _BITS)
# Keeps a divisor from zero. It is the least float32.
_TINY = 2.0**-149
_finite = CHECK_FINITE.scalar


class _Token(NamedTuple):
    """One head's part of one row, in TensorIR. The scalars are float64."""

    # Where the head's state, and its value and its result, begin.
    state_at: Index
    at: Index
    query: Operand
    key: Operand
    decay: Expr
    beta: Expr


class _DeltaRule(Recurrence):
    """(state, slots, q, k [rows, key_heads, key_dim], v [rows, heads, value_dim], odds, beta).

    The last two are [rows, heads]. The decay is 1 / (1 + odds), since a float32 could not tell a
    slow decay from none. q and k are divided by sqrt(their sum of squares + epsilon). Neighbouring
    heads share a head of keys.
    """

    epsilon: float

    def type(
        self,
        state: TensorType,
        slots: TensorType,
        queries: TensorType,
        keys: TensorType,
        values: TensorType,
        odds: TensorType,
        beta: TensorType,
    ) -> TensorType:
        return values

    def macs(self, *shapes: tuple[int, ...]) -> int:
        (rows, heads, value_dim), _, _, (_, _, key_dim), *_ = shapes
        return 3 * rows * heads * value_dim * key_dim

    def step(self, state: Array, row: int, *operands: Array) -> tuple[Array, Array]:
        q, k, v, odds, beta = (each[row] for each in operands)
        q, k = (each.repeat(len(v) // len(k), axis=0) for each in (q, k))
        decay = 1 / (1 + odds.astype(np.float64))
        return self._step(state, q, k, v, decay[:, None], beta[:, None])

    def write(self, operands: Sequence[Operand], result: Operand) -> None:
        state, slots, q, k, v, odds, beta = operands
        heads, group = v.shape[1], v.shape[1] // k.shape[1]
        with tasks(heads) as head, each_row(state, slots, head) as (row, slot):
            query, key = (_vector(each, [row, head // group]) for each in (q, k))
            decay = let("decay", _wide(1) / (_wide(1) + odds[[row, head]].astype("float64")))
            share = let("share", _finite(beta[[row, head]]).astype("float64"))
            token = _Token([slot, head], [row, head], query, key, decay, share)
            self._write(token, state, _vector(v, token.at), result)

    @abstractmethod
    def _step(
        self, state: Array, q: Array, k: Array, v: Array, decay: Array, beta: Array
    ) -> tuple[Array, Array]:
        """For all heads of one row."""

    @abstractmethod
    def _write(self, token: _Token, state: Operand, value: Operand, result: Operand) -> None: ...

    def _norms(self, x: Array, gain: float) -> tuple[Array, Array]:
        """Each vector's length, and the factor that normalises it and applies `gain`."""
        squares = _sum_in_order(np.square(x, dtype=np.float64), -1)[..., None]
        gain, epsilon = float(np.float32(gain)), float(np.float32(self.epsilon))
        return np.sqrt(squares) + _TINY, gain / np.sqrt(squares + epsilon)

    def _write_norms(self, name: str, x: Operand, gain: float) -> tuple[Expr, Expr]:
        squares = variable(f"{name}_squares", _wide(0))
        with lanes("i", x.shape[0]) as i:
            _add(squares, 0, c_call("float64", "tq_square", _finite(x[[i]])))
        factor = _wide(gain) / _root(squares[[0]] + _wide(self.epsilon))
        length = _root(squares[[0]]) + _wide(_TINY)
        return let(f"{name}_length", length), let(f"{name}_factor", factor)


class DeltaRule(_DeltaRule, name="tq.delta_rule"):
    """In float32, as a model writes it. A head's state is [key_dim, value_dim]."""

    def _step(
        self, state: Array, q: Array, k: Array, v: Array, decay: Array, beta: Array
    ) -> tuple[Array, Array]:
        def normalized(x: Array, gain: float) -> Array:
            return np.asarray(x * self._norms(x, gain)[1].astype(np.float32))[..., None]

        q, k, decay = normalized(q, q.shape[-1] ** -0.5), normalized(k, 1), decay.astype(np.float32)
        delta = (v - _sum_in_order(state * k, 1) * decay) * beta
        state = state * decay[..., None] + k * delta[:, None]
        return state, _sum_in_order(state * q, 1)

    def _write(self, token: _Token, state: Operand, value: Operand, result: Operand) -> None:
        key_dim, value_dim = state.shape[-2:]
        q_factor, k_factor = (
            self._write_norms(*each)[1].astype("float32")
            for each in (("query", token.query, key_dim**-0.5), ("key", token.key, 1))
        )
        decay = let("kept", token.decay.astype("float32"))
        recalled, delta, read = (
            local(name, (value_dim,), "float32") for name in ("recalled", "delta", "read")
        )
        clear(recalled)
        clear(read)
        with loop("i", key_dim) as i:
            k = let("k", token.key[[i]] * k_factor)
            with lanes("j", value_dim) as j:
                _add(recalled, j, state[[*token.state_at, i, j]] * k)
        with lanes("j", value_dim) as j:
            store(delta, [j], (value[[j]] - recalled[[j]] * decay) * token.beta.astype("float32"))
        with loop("i", key_dim) as i:
            q, k = let("q", token.query[[i]] * q_factor), let("k", token.key[[i]] * k_factor)
            with lanes("j", value_dim) as j:
                at = [*token.state_at, i, j]
                store(state, at, updated := let("updated", state[at] * decay + k * delta[[j]]))
                _add(read, j, updated * q)
        with lanes("j", value_dim) as j:
            store(result, [*token.at, j], _finite(read[[j]]))


class FixedDeltaRule(_DeltaRule, name="tq.fixed_delta_rule"):
    """In 64-bit integers. A head's state is [value_dim, key_dim + 1]: each column of S as a vector
    no longer than 1, and then the bits of the float64 that it is to be multiplied by, its size.

    The new size is the old column's measured length plus that of the change. So no element
    overflows, by Cauchy-Schwarz no sum does, and a token costs a column about 2^-52 of its length.
    32 bits would lose small features of a key beside large ones, with no floats to turn back to.
    """

    def _step(
        self, state: Array, q: Array, k: Array, v: Array, decay: Array, beta: Array
    ) -> tuple[Array, Array]:
        def direction(x: Array, gain: float) -> tuple[Array, Array]:
            length, factor = self._norms(x, gain)
            return (x * (2.0**_BITS / length)).astype(np.int64)[:, None], length * factor

        def dot(a: Array, b: Array) -> Array:
            return np.asarray(multiply_high(a, b).sum(axis=-1) * _PRODUCT_STEP)

        (q, q_size), (k, k_size) = direction(q, q.shape[-1] ** -0.5), direction(k, 1)
        columns, kept = state[..., :-1], state[..., -1].view(np.float64) * decay
        delta = (v - dot(columns, k) * kept * k_size) * (beta * k_size)
        size = kept * np.sqrt(dot(columns, columns) + 0.25) + np.abs(delta) + _TINY
        old, new = ((x * (2.0**_BITS / size)).astype(np.int64)[..., None] for x in (kept, delta))
        columns = (multiply_high(columns, old) + multiply_high(k, new)) << _LOST
        state = np.concatenate([columns, size.view(np.int64)[..., None]], axis=-1)
        return state, (dot(columns, q) * size * q_size).astype(np.float32)

    def _write(self, token: _Token, state: Operand, value: Operand, result: Operand) -> None:
        (key_dim,), (value_dim,), one = token.key.shape, value.shape, _wide(2.0**_BITS)

        def direction(name: str, x: Operand, gain: float) -> tuple[Operand, Expr]:
            length, factor = self._write_norms(name, x, gain)
            unit, scale = local(name, x.shape, "int64"), let(f"{name}_scale", one / length)
            with loop("i", key_dim) as i:
                store(unit, [i], (x[[i]].astype("float64") * scale).astype("int64"))
            return unit, let(f"{name}_size", length * factor)

        def total(name: str) -> Operand:
            return variable(name, literal(0, "int64"))

        def real(total: Operand) -> Expr:
            return total[[0]].astype("float64") * _wide(_PRODUCT_STEP)

        q, q_size = direction("query", token.query, key_dim**-0.5)
        k, k_size = direction("key", token.key, 1)
        rate = let("rate", token.beta * k_size)
        with loop("j", value_dim) as j:
            column = [*token.state_at, j]
            recalled, squares, read = map(total, ("recalled", "squares", "read"))
            with lanes("i", key_dim) as i:
                x = let("x", state[[*column, i]])
                _add(recalled, 0, _high(x, k[[i]]))
                _add(squares, 0, _high(x, x))
            before = c_call("float64", "tq_double", state[[*column, key_dim]].astype("uint64"))
            kept = let("kept", before * token.decay)
            error = _finite(value[[j]]).astype("float64") - real(recalled) * kept * k_size
            delta = let("delta", error * rate)
            # The quarter lets a short column no more than double, so that `old` has room.
            length = kept * _root(real(squares) + _wide(0.25))
            size = let("size", length + c_call("float64", "__builtin_fabs", delta) + _wide(_TINY))
            scale = let("scale", one / size)
            old = let("old", (kept * scale).astype("int64"))
            new = let("added", (delta * scale).astype("int64"))
            with lanes("i", key_dim) as i:
                at = [*column, i]
                blend = (_high(state[at], old) + _high(k[[i]], new)).astype("uint64")
                store(state, at, x := let("x", (blend << literal(_LOST, "uint64")).astype("int64")))
                _add(read, 0, _high(x, q[[i]]))
            bits = c_call("uint64", "tq_double_bits", size)
            store(state, [*column, key_dim], bits.astype("int64"))
            store(result, [*token.at, j], _finite((real(read) * size * q_size).astype("float32")))


def multiply_high(a: Array, b: Array) -> Array:
    """The upper halves of the products of int64, from their own halves."""
    mask = (1 << 32) - 1
    lowest = (a & mask).view(np.uint64) * (b & mask).view(np.uint64) >> 32
    first = (a >> 32) * (b & mask) + lowest.view(np.int64)
    second = (a & mask) * (b >> 32) + (first & mask)
    return np.asarray((a >> 32) * (b >> 32) + (first >> 32) + (second >> 32))


def _sum_in_order(x: Array, axis: int) -> Any:
    return x.cumsum(axis).take(-1, axis)


def _vector(x: Operand, at: Index) -> Operand:
    return Operand(x.shape[-1:], x.dtype, lambda index: x[[*at, *index]])


def _add(totals: Operand, at: Dim, term: Expr) -> None:
    store(totals, [at], totals[[at]] + term)


def _high(a: Expr, b: Expr) -> Expr:
    return c_call("int64", "tq_multiply_high_wide", a, b)


def _root(x: Expr) -> Expr:
    return c_call("float64", "__builtin_sqrt", x)


def _wide(value: float) -> Expr:
    return literal(value, "float64")
