"""Judges every kernel call on its own inputs, against its definition evaluated in NumPy.

Integers must be equal, which covers packed operands, shifts and the cache. A float may differ by
what the roundings inside that one kernel can come to.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from tvm import ir

from tvm_qwen.compiler.codegen.definitions import Definitions, Place
from tvm_qwen.compiler.ir.function import Node, Var
from tvm_qwen.compiler.ir.operator import Operator
from tvm_qwen.compiler.ir.shapes import Expr, TensorType, at_rows
from tvm_qwen.package.metadata import WEIGHTS
from tvm_qwen.package.program import Entry, Tensor
from tvm_qwen.runner.guest import Guest
from tvm_qwen.system.arrays import Array
from tvm_qwen.validation.difference import errors
from tvm_qwen.validation.node_check import NodeCheck
from tvm_qwen.validation.tensor_ir import UndefinedError, deviation_of, result_of


class KernelComparison:
    """`observe` watches a run from boot on, up to the first kernel that departs."""

    def __init__(self, guest: Guest, definitions: Definitions, cache_blocks: int) -> None:
        self._guest, self._definitions, self._cache_blocks = guest, definitions, cache_blocks
        # What kernels have stored. Later ones are held to that, and not to what memory holds by
        # then, so a stray write shows too.
        self._stored: dict[Place, Array] = {}
        self._kernels: dict[tuple[str, int], _Kernel] = {}
        self._worst: dict[str, NodeCheck] = {}
        self.fault: NodeCheck | None = None
        # Kernels whose TensorIR cannot be evaluated in NumPy.
        self.unjudged: dict[str, None] = {}

    @property
    def checks(self) -> tuple[NodeCheck, ...]:
        """For each kernel, its call that came nearest to departing."""
        return tuple(self._worst.values())

    def observe(self, entry: Entry, rows: int, index: int) -> None:
        if self.fault:
            return
        call = entry.calls[index]
        if (call.kernel, rows) not in self._kernels:
            function = self._definitions.functions[call.kernel]
            self._kernels[call.kernel, rows] = _Kernel(function, rows)
        kernel = self._kernels[call.kernel, rows]
        places = self._definitions.places[entry.name][index]
        buffers = zip(kernel.buffers.items(), places, strict=False)
        inputs = {var: self._operand(self._tensor(ty, place)) for (var, ty), place in buffers}
        is_in_place = len(places) == len(kernel.buffers)
        result = self._tensor(kernel.result_type, places[0 if is_in_place else -1])
        actual = self._guest.read(result)
        if result.arena != "io":
            self._stored[result.arena, result.offset] = actual

        if call.kernel in self.unjudged:
            return
        try:
            values = kernel.complete(inputs)
        except UndefinedError:
            self.unjudged[call.kernel] = None
            return
        check = NodeCheck.of(entry, call)
        _measure(check, actual, kernel, values)
        if check.kernel not in self._worst or check.excess > self._worst[check.kernel].excess:
            self._worst[check.kernel] = check
        self.fault = check if check.departs else None

    def _tensor(self, ty: TensorType, place: Place) -> Tensor:
        arena, offset = place
        shape = (self._cache_blocks, *ty.shape[1:]) if arena == "state" else ty.shape
        return Tensor("", ty.dtype, shape, arena, offset)

    def _operand(self, tensor: Tensor) -> Array:
        package = self._guest.package
        if tensor.arena == "weights":
            start = package.metadata.address_of(tensor) - package.memory_map.ram.address
            content = np.memmap(package.path / WEIGHTS, np.uint8, "r", start, tensor.nbytes)
            return np.asarray(content).view(tensor.dtype).reshape(tensor.shape)
        if (stored := self._stored.get((tensor.arena, tensor.offset))) is not None:
            return stored.reshape(tensor.shape)
        if tensor.arena == "state":
            return np.zeros(tensor.shape, tensor.dtype)
        return self._guest.read(tensor)


class _Kernel:
    """A kernel's definition at one row count."""

    def __init__(self, function: Expr, rows: int) -> None:
        def type_of(var: Var) -> TensorType:
            shape, dtype = TensorType.of(var)
            return TensorType(at_rows(shape, rows), dtype)

        self.result = function.body.body
        self.result_type = type_of(self.result)
        self.buffers = {var: type_of(var) for var in function.params}
        self._steps: dict[Var, Node] = {}
        self._scalars: dict[Var, Array] = {}
        for binding in (each for block in function.body.blocks for each in block.bindings):
            if isinstance(binding.value, ir.Call):
                operator, arguments = Node.of(binding.value)
                self._steps[binding.var] = Node(_at_rows(operator, rows), arguments)
            else:
                self._scalars[binding.var] = binding.value.value.numpy()

    def complete(self, known: Mapping[Var, Array]) -> dict[Var, Array]:
        """All values, given the inputs and any others."""
        values = {**self._scalars, **known}
        for var, (operator, arguments) in self._steps.items():
            if var not in values:
                values[var] = result_of(operator, [values[argument] for argument in arguments])
        return values

    def slack(self, values: Mapping[Var, Array]) -> Array:
        """How far the result moves, in sum, when each step in turn is off by its deviation."""
        total = np.zeros(values[self.result].shape)
        earlier = {var: values[var] for var in self.buffers}
        for var, (operator, arguments) in self._steps.items():
            value = earlier[var] = values[var]
            deviation = deviation_of(operator, value, [values[each] for each in arguments])
            if deviation is not None:
                tried = (
                    self.complete(earlier | {var: _moved(value, d)})
                    for d in (deviation, -deviation)
                )
                spreads = (errors(each[self.result], values[self.result]) for each in tried)
                total += np.nan_to_num(np.maximum(*spreads), posinf=0)
        return total


def _measure(check: NodeCheck, actual: Array, kernel: _Kernel, values: Mapping[Var, Array]) -> None:
    expected = values[kernel.result]
    check.scale = float(
        np.abs(expected, dtype=np.float32).max(where=np.isfinite(expected), initial=0)
    )
    if np.array_equal(actual, expected, equal_nan=True):
        return
    error = np.where(np.isnan(actual) & np.isnan(expected), 0, errors(actual, expected))
    with np.errstate(all="ignore"):
        excess = np.where(error == 0, 0, error / kernel.slack(values))
    at = np.unravel_index(excess.argmax(), excess.shape)
    check.error, check.excess, check.at = float(error[at]), float(excess[at]), tuple(map(int, at))


def _moved(value: Array, change: Array) -> Array:
    limit = np.finfo(value.dtype).max
    moved = np.clip(value + change, -limit, limit).astype(value.dtype)
    return np.where(np.isfinite(value), moved, value)


def _at_rows(operator: Any, rows: int) -> Operator:
    """The operator with numbers for the extents in it that depend on the row count."""

    def bound(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(bound, value))
        is_extent = isinstance(value, ir.Expr) and isinstance(value.ty, ir.PrimType)
        return at_rows((value,), rows)[0] if is_extent else value

    fields = {field.name: getattr(operator, field.name) for field in dataclasses.fields(operator)}
    changes = {name: new for name, old in fields.items() if repr(new := bound(old)) != repr(old)}
    result: Operator = dataclasses.replace(operator, **changes) if changes else operator
    return result
