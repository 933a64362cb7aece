"""importances.npz: what guided the rounding of a version 2 package's weights.

By the key of a weight [..., N, K], it holds a byte for each input feature [..., K]: an E5M2 float.
"""

import ml_dtypes

from tvm_qwen.package.package import Package
from tvm_qwen.system.arrays import Array, read_npz

_IMPORTANCES = "importances.npz"


def read_importances(package: Package) -> dict[str, Array]:
    """Empty if the package has none."""
    if _IMPORTANCES not in package.metadata.files:
        return {}
    arrays = read_npz(package.path / _IMPORTANCES)
    return {key: values.view(ml_dtypes.float8_e5m2) for key, values in arrays.items()}
