"""The weights that calibration rounded, read back from a package."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from tvm_qwen.compiler.codegen.definitions import Definitions, source_of, steps_of
from tvm_qwen.compiler.graph.ops.tiled import TiledMatMul
from tvm_qwen.compiler.graph.shapes import TensorType
from tvm_qwen.numerics.layout import Stream
from tvm_qwen.package.fitted import digest, read_fitted
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Tensor
from tvm_qwen.system.arrays import Array


class FittedWeights:
    def __init__(self, package: Package) -> None:
        self._package, self._places = package, read_fitted(package)

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def rounded(self, key: str, vectors: Array, shifts: Array) -> Array | None:
        """The package's values for `vectors`, whose `shifts` make integers of them.

        None unless they are, to the bit, what calibration made of these very vectors. So a weight
        that was packed wrongly, or is another model's, is not taken, and shows in the outputs.
        """
        if (place := self._places[key]).offset not in self._packed:
            return None
        stream, tensor = self._packed[place.offset]
        *_, count, depth = vectors.shape
        values = stream.unpack(self._package.weight(tensor))[..., :count, :depth]
        if values.shape != vectors.shape:
            return None
        rounded = np.ldexp(values.astype(np.float32), -shifts)
        return rounded if digest(vectors, rounded) == place.digest else None

    @cached_property
    def _packed(self) -> dict[int, tuple[Stream, Tensor]]:
        return {tensor.offset: (stream, tensor) for stream, tensor in _operands(self._package)}


def _operands(package: Package) -> Iterator[tuple[Stream, Tensor]]:
    """The constant right operand of each call of a MatMul."""
    definitions = Definitions.needed_by("validate", package)
    for entry in package.program.entries:
        for call, places in zip(entry.calls, definitions.places[entry.name], strict=True):
            function = definitions.functions[call.kernel]
            steps, buffers = steps_of(function), dict(zip(function.params, places, strict=False))
            for operator, arguments in steps.values():
                if isinstance(operator, TiledMatMul):
                    arena, offset = buffers[source_of(arguments[1], steps)]
                    if arena == "weights":
                        shape, dtype = TensorType.of(arguments[1])
                        yield operator.packing.rhs, Tensor("", dtype, shape, arena, offset)
