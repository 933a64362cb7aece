"""The weights alone in one file, for a boot loader or JTAG to place in RAM."""

from pathlib import Path

from tvm_qwen.package.metadata import WEIGHTS
from tvm_qwen.package.package import Package

_PART_BYTES = 2**20


def dense_weights_name(package: Package) -> str:
    """It carries the load address, so that the two cannot part."""
    return f"weights-{package.memory_map.weights.address:#x}.bin"


def write_dense_weights(package: Package, folder: Path) -> None:
    """Writes the weights region: the header, the weights and their hashes."""
    region, path = package.memory_map.weights, folder / dense_weights_name(package)
    with (package.path / WEIGHTS).open("rb") as ram, path.open("wb") as dense:
        ram.seek(region.address - package.memory_map.ram.address)
        for done in range(0, region.size, _PART_BYTES):
            dense.write(ram.read(min(_PART_BYTES, region.size - done)))
