"""An imported graph in NumPy, with its constant MatMuls rounded, which ONNX Runtime cannot do."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from tvm_qwen.compiler.ir.function import Function, Node, Var
from tvm_qwen.compiler.ir.ops.indexing import Gather
from tvm_qwen.compiler.ir.ops.matmul import MatMul
from tvm_qwen.compiler.ir.weight_uses import as_matrix
from tvm_qwen.reference.matrix import Rounding
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError
from tvm_qwen.validation.reference import Expected, Keep, ReferenceFailedError, Routes
from tvm_qwen.validation.tensor_ir import result_of


class GraphReference:
    def __init__(self, function: Function, rounding: Rounding) -> None:
        self._function, self._rounding = function, rounding
        self.routes: Routes = {}
        self.not_run: list[str] = []

    def outputs(self, inputs: Mapping[str, Array]) -> Expected:
        wanted = set(self._function.outputs.values())
        values = {var: value for var, value in self._run(inputs) if var in wanted}
        return lambda name, _: self._read(self._function.outputs[name], values)

    def intermediates(
        self, inputs: Mapping[str, Array], sizes: Mapping[str, int], keep: Keep
    ) -> Iterator[int]:
        left = set(sizes)
        for var, value in self._run(inputs):
            if (label := self._function.names.get(var)) and label.name in left:
                left.remove(label.name)
                keep(label.name, value.reshape(label.shape))
                yield len(sizes) - len(left)
        yield len(sizes)

    def _run(self, inputs: Mapping[str, Array]) -> Iterator[tuple[Var, Array]]:
        """Yields every value, and holds each only until its last reader."""
        function = self._function
        values = {var: inputs[name] for name, var in function.inputs.items()}
        yield from values.items()
        reads = Counter(var for node in function.nodes.values() for var in node.arguments)
        for var, node in function.nodes.items():
            try:
                values[var] = self._compute(node, values)
            except (ValueError, InputError) as error:
                raise ReferenceFailedError(f"{function.origins[var]}: {error}") from None
            yield var, values[var]
            reads.subtract(node.arguments)
            for argument in node.arguments:
                if not reads[argument]:
                    values.pop(argument, None)

    def _compute(self, node: Node, values: Mapping[Var, Array]) -> Array:
        weights = self._function.weights
        operands = [self._read(var, values) for var in node.arguments]
        match node:
            case Node(MatMul(), [_, rhs]) if rhs in weights:
                return self._rounding(operands[1].mT, weights[rhs].name).project(
                    operands[0], np.float32
                )
            case Node(Gather(0), [table, _]) if table in weights and (
                matrix := as_matrix(weights[table])
            ):
                operands[0] = self._rounding(operands[0], matrix.name).vectors
        return result_of(node.operator, operands)

    def _read(self, var: Var, values: Mapping[Var, Array]) -> Array:
        return values[var] if var in values else self._function.weights[var].load()
