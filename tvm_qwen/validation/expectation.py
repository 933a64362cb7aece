"""The two references of a validation: the model as it is, and as its numerics mode rounds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from tvm_qwen.package.importances import read_importances
from tvm_qwen.package.package import Package
from tvm_qwen.reference.matrix import Rounding, unrounded
from tvm_qwen.schedules.formats import FORMATS
from tvm_qwen.schedules.formats.format import QuantizedFormat
from tvm_qwen.schedules.modes import mode_of
from tvm_qwen.validation.difference import errors
from tvm_qwen.validation.reference import Computation, Expected, Reference
from tvm_qwen.validation.rounding import ModeRounding
from tvm_qwen.validation.trial import Trial


@dataclass(frozen=True)
class Expectation:
    exact: Expected
    # What was compiled. `fixed` rounds more finely than float32 does, so it is the same there.
    computation: Computation
    rounded: Expected
    # By output: how far rounding the activations and the cache moves it.
    drift: Mapping[str, float] = field(default_factory=dict)
    # The exact model with the rounded one's choice of experts, where rounding changed that.
    same_experts: Expected | None = None

    @classmethod
    def of(cls, reference: Reference, package: Package, trial: Trial) -> Self:
        exact = reference.outputs(trial.inputs)
        as_compiled = _rounding(reference, package)
        cache_bits = package.options.get("cache_bits", 32)
        if as_compiled is None and cache_bits == 32:
            return cls(exact, reference, exact)
        computation = reference.variant(as_compiled or unrounded, {}, cache_bits)
        rounded, routes = computation.outputs(trial.inputs), computation.routes

        def routed_alike(rounding: Rounding) -> Expected:
            return reference.variant(rounding, routes).outputs(trial.inputs)

        smooth = routed_alike(replace(as_compiled, rounds_rows=False) if as_compiled else unrounded)

        def drift(name: str) -> float:
            parts = (errors(rounded(name, rows), smooth(name, rows)) for rows in trial.pieces)
            return max(float(part.max(initial=0)) for part in parts)

        drifts = {name: drift(name) for name in reference.output_names}
        if all(np.array_equal(routes[path], reference.routes[path]) for path in routes):
            return cls(exact, computation, rounded, drifts)
        return cls(exact, computation, rounded, drifts, routed_alike(unrounded))


def _rounding(reference: Reference, package: Package) -> ModeRounding | None:
    mode = mode_of(str(package.options.get("numerics")), package.options.get("activation_bits"))
    if not mode or not isinstance(FORMATS.get(mode), QuantizedFormat):
        return None
    version = package.extras.get("numerics_version", 1)
    return ModeRounding(mode, version, reference.uses, importance=read_importances(package))
