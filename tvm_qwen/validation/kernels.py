"""Judges every kernel call on its own inputs, against its definition evaluated in NumPy.

Integers must be equal, which covers packed operands, shifts and the cache. A float may differ by
what the roundings inside that one kernel can come to.
"""

from collections.abc import Callable

import numpy as np

from tvm_qwen.compiler.codegen.definitions import Definitions, Place
from tvm_qwen.compiler.graph.function import Node, Var
from tvm_qwen.compiler.graph.ops.recurrence import Recurrence
from tvm_qwen.compiler.graph.shapes import TensorType
from tvm_qwen.kernels.definition import KernelDefinition
from tvm_qwen.kernels.tensor_ir import UndefinedError
from tvm_qwen.package.program import Entry, Tensor
from tvm_qwen.runner.guest import Guest
from tvm_qwen.system.arrays import Array, errors
from tvm_qwen.validation.result import NodeCheck


class KernelComparison:
    """`observe` watches a run from boot on, up to the first kernel that departs."""

    def __init__(self, guest: Guest, definitions: Definitions, cache_blocks: int) -> None:
        self._guest, self._definitions, self._cache_blocks = guest, definitions, cache_blocks
        # What kernels have stored. Later ones are held to that, and not to what memory holds by
        # then, so a stray write shows too.
        self._stored: dict[Place, Array] = {}
        self._kernels: dict[tuple[str, int], KernelDefinition] = {}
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
            self._kernels[call.kernel, rows] = KernelDefinition(function, rows)
        kernel = self._kernels[call.kernel, rows]
        places = self._definitions.places[entry.name][index]
        recurrence = _recurrence(kernel)
        buffers = zip(kernel.buffers.items(), places, strict=False)
        tensors = {var: self._tensor(ty, at, is_paged=not recurrence) for (var, ty), at in buffers}
        inputs = {var: self._operand(tensor) for var, tensor in tensors.items()}
        is_in_place = len(places) == len(kernel.buffers)
        result = self._tensor(kernel.result_type, places[0 if is_in_place else -1], is_paged=True)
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
        _measure(check, actual, values[kernel.result], lambda: kernel.slack(values))
        if recurrence and not check.departs:
            operator, arguments = recurrence
            state, operands = tensors[arguments[0]], [values[each] for each in arguments]
            after = self._stored[state.arena, state.offset] = self._guest.read(state)
            expected = operator.scan(*operands)[0]
            of_state = NodeCheck.of(entry, call)
            _measure(
                of_state, after, expected, lambda: operator.state_deviation(expected, *operands)
            )
            check = max(check, of_state, key=lambda each: each.excess)
        if check.kernel not in self._worst or check.excess > self._worst[check.kernel].excess:
            self._worst[check.kernel] = check
        self.fault = check if check.departs else None

    def _tensor(self, ty: TensorType, place: Place, *, is_paged: bool) -> Tensor:
        arena, offset = place
        shape = (self._cache_blocks, *ty.shape[1:]) if is_paged and arena == "state" else ty.shape
        return Tensor("", ty.dtype, shape, arena, offset)

    def _operand(self, tensor: Tensor) -> Array:
        if tensor.arena == "weights":
            return self._guest.package.weight(tensor)
        if (stored := self._stored.get((tensor.arena, tensor.offset))) is not None:
            return stored.reshape(tensor.shape)
        if tensor.arena == "state":
            return np.zeros(tensor.shape, tensor.dtype)
        return self._guest.read(tensor)


def _recurrence(kernel: KernelDefinition) -> tuple[Recurrence, tuple[Var, ...]] | None:
    match kernel.steps.get(kernel.result):
        case Node(Recurrence() as operator, arguments):
            return operator, arguments
    return None


def _measure(
    check: NodeCheck, actual: Array, expected: Array, slack: Callable[[], Array | None]
) -> None:
    check.scale = float(
        np.abs(expected, dtype=np.float32).max(where=np.isfinite(expected), initial=0)
    )
    if np.array_equal(actual, expected, equal_nan=True):
        return
    error = np.where(np.isnan(actual) & np.isnan(expected), 0, errors(actual, expected))
    with np.errstate(all="ignore"):
        allowed = slack()
        excess = np.where(error == 0, 0, error / (0 if allowed is None else allowed))
    at = np.unravel_index(excess.argmax(), excess.shape)
    check.error, check.excess, check.at = float(error[at]), float(excess[at]), tuple(map(int, at))
