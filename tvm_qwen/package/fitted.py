"""fitted.json: the weights that calibration rounded, which `validate` cannot round again.

It reads them from the package instead, and knows by a digest that they are the right ones.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np
import xxhash

from tvm_qwen.package.package import Package
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError

FITTED = "fitted.json"


@dataclass(frozen=True)
class FittedPlace:
    # Of the packed weight, among the weights.
    offset: int
    digest: str


def digest(original: Array, rounded: Array) -> str:
    """Of a weight's float32 values before and after it was rounded."""
    both = xxhash.xxh3_128()
    for values in (original, rounded):
        both.update(np.add(values, 0, dtype=np.float32, order="C").data)  # -0 becomes 0
    return both.hexdigest()


def fitted_files(places: Mapping[str, FittedPlace]) -> dict[str, bytes]:
    return {FITTED: msgspec.json.encode(places)} if places else {}


def read_fitted(package: Package) -> dict[str, FittedPlace]:
    """By a weight's key. Empty if the package was not calibrated."""
    try:
        return msgspec.json.decode(package.read_file(FITTED) or b"{}", type=dict[str, FittedPlace])
    except msgspec.DecodeError:
        raise InputError(f"{package.path / FITTED} is damaged; compile again") from None
