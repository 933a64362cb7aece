"""Which tiles a package's kernels call, as the `tiles` of its extras."""

from collections.abc import Mapping, Sequence

import msgspec

from tvm_qwen.package.metadata import JSON
from tvm_qwen.system.schema import Natural, Table, decode

_KEY = "tiles"


class TileUse(Table, frozen=True):
    # The C function, and last the file of the package that defines it.
    name: str
    numerics: str
    rows: Natural
    columns: Natural
    file: str


def tile_extras(uses: Mapping[str, Sequence[TileUse]]) -> dict[str, JSON]:
    return {_KEY: msgspec.to_builtins(uses)}


def tiles_by_kernel(extras: Mapping[str, JSON]) -> dict[str, tuple[TileUse, ...]]:
    """Empty for a package of the first release, which did not say. Raises `SchemaError`."""
    return decode(dict[str, tuple[TileUse, ...]], extras.get(_KEY, {}))
