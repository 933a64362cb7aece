"""What a package is compared with: ONNX Runtime for a graph, and NumPy for a checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

from tvm_qwen.errors import InputError
from tvm_qwen.ir.weight import Array
from tvm_qwen.package.package import Package
from tvm_qwen.progress import Progress
from tvm_qwen.running.signature import is_language_model
from tvm_qwen.validation.rounding import Rounding

RUNNING = "Running the reference"

# Takes an intermediate value under the model's name for it.
Keep = Callable[[str, Array], None]
# Gives an output by its name: whole, or some rows of a checkpoint's.
Expected = Callable[[str, slice], Array]
# By the path of a mixture: the experts [rows, k] that each row goes to.
Routes = Mapping[str, Array]


class ReferenceFailedError(Exception):
    """The reference cannot compute this model, so there is nothing to compare with."""


class Computation(Protocol):
    # Those that `outputs` took.
    routes: Routes

    @property
    def not_run(self) -> list[str]:
        """The parts of the model that `outputs` did not reach."""

    def outputs(self, inputs: Mapping[str, Array]) -> Expected:
        """Runs the model."""

    def intermediates(
        self, inputs: Mapping[str, Array], sizes: Mapping[str, int], keep: Keep
    ) -> Iterator[int]:
        """Hands over those of the values in `sizes` that it has, yielding how many are done."""


class Reference(Computation, Protocol):
    name: str
    output_names: tuple[str, ...]

    def variant(self, rounding: Rounding, routes: Routes) -> Computation:
        """The same model, with its MatMuls by constants rounded, and held to any `routes`."""

    def index_bound(self, input_name: str) -> int | None:
        """The extent of what an input indexes, if it is used as an index."""


def open_reference(model: Path, package: Package, progress: Progress) -> Reference:
    if model.is_dir() != is_language_model(package.extras):
        kind = "an ONNX file" if model.is_dir() else "a checkpoint"
        raise InputError(
            f"{package.path} was compiled from {kind}, and --reference {model} is not one; "
            "give the model that it was compiled from"
        )
    if model.is_dir():
        from tvm_qwen.validation.checkpoint_reference import CheckpointReference

        return CheckpointReference(model, package, progress)

    from tvm_qwen.validation.onnx_reference import OnnxReference

    return OnnxReference(model, package)
