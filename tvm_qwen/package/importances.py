"""importances.npz: what guided the rounding of a package's weights, for `validate` to repeat it.

By the key of a weight [..., N, K], it holds a byte for each input feature [..., K]: an E5M2 float.
"""

import io
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from tvm_qwen.package.package import Package
from tvm_qwen.system.arrays import Array, read_npz, save_npz

IMPORTANCES = "importances.npz"
_BYTE = ml_dtypes.float8_e5m2
_LEAST, _MOST = 2.0**-14, 2.0**15


def coarse(importance: Array) -> Array:
    """Rounded to three significant bits, as the file holds it."""
    return np.asarray(np.clip(importance, _LEAST, _MOST).astype(_BYTE))


def importance_files(importances: Mapping[str, Array]) -> dict[str, bytes]:
    if not importances:
        return {}
    file = io.BytesIO()
    save_npz(file, {key: values.view(np.uint8) for key, values in importances.items()})
    return {IMPORTANCES: file.getvalue()}


def read_importances(package: Package) -> dict[str, Array]:
    """Empty if the package was not calibrated."""
    if IMPORTANCES not in package.metadata.files:
        return {}
    arrays = read_npz(package.path / IMPORTANCES)
    return {key: values.view(_BYTE) for key, values in arrays.items()}
