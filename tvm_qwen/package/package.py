"""A package on disk, and the checks that it passes before anything uses it."""

import os
import stat
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvm_qwen.package.checksum import Checksum, checksum
from tvm_qwen.package.metadata import JSON, METADATA, Metadata, NewerFormatError, parse
from tvm_qwen.package.program import Program, Tensor
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError, TvmQwenError, reading
from tvm_qwen.system.schema import SchemaError
from tvm_qwen.target.board import BoardSpec
from tvm_qwen.target.cpu import resolve_tune
from tvm_qwen.target.memory_map import MemoryMap

_MAX_METADATA_BYTES = 256 * 2**20
_REMEDY = "copy the package again, or compile it again"


@dataclass(frozen=True)
class Package:
    """A folder that `compile` wrote, and that is known to be whole."""

    path: Path
    metadata: Metadata

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Package":
        """Reads the metadata, and checks every file against it."""
        package = _open_but_for_weights(Path(path))
        _verify_weights(package)
        return package

    def read_file(self, name: str) -> bytes | None:
        """One of the files that were checked, or None if the package was built without it."""
        return (self.path / name).read_bytes() if name in self.metadata.files else None

    @property
    def program(self) -> Program:
        return self.metadata.program

    @property
    def memory_map(self) -> MemoryMap:
        return self.metadata.memory_map

    @property
    def board(self) -> BoardSpec:
        return self.metadata.board

    @property
    def vlen(self) -> int | None:
        """The bits in a vector register that the image needs, or None if its kernels are scalar."""
        return self.metadata.vlen

    @property
    def mtune(self) -> str | None:
        """The core that it was scheduled for."""
        mcpu, mtune = (self.options.get(name) for name in ("mcpu", "mtune"))
        return resolve_tune(self.board, mcpu and str(mcpu), mtune and str(mtune))

    @property
    def harts(self) -> int:
        return self.memory_map.harts

    @property
    def options(self) -> Mapping[str, JSON]:
        return self.metadata.options

    @property
    def extras(self) -> Mapping[str, JSON]:
        return self.metadata.extras

    def weight(self, tensor: Tensor) -> Array:
        """A view of its place in the file."""
        name, base = self.metadata.weights_file
        start = self.metadata.address_of(tensor) - base
        content = np.memmap(self.path / name, np.uint8, "r", start, tensor.nbytes)
        return np.asarray(content).view(tensor.dtype).reshape(tensor.shape)


@contextmanager
def opening(path: str | os.PathLike[str]) -> Iterator[tuple[Package, Callable[[], None]]]:
    """As `Package.open`, but the weights are hashed while the guest boots and begins its work.

    The function waits for that, and must be called before any result is passed on. If the block
    fails, damaged weights are named as the cause.
    """
    package = _open_but_for_weights(Path(path))
    with ThreadPoolExecutor(1) as pool:
        verified = pool.submit(_verify_weights, package).result
        try:
            yield package, verified
        except TvmQwenError:
            verified()
            raise
        verified()


def _open_but_for_weights(folder: Path) -> Package:
    with reading(folder):
        metadata = read_metadata(folder)
        for name, expected in metadata.files.items():
            _verify(folder, name, expected, by_size_alone=name == metadata.weights_file.name)
    return Package(folder, metadata)


def _verify_weights(package: Package) -> None:
    name = package.metadata.weights_file.name
    with reading(package.path):
        _verify(package.path, name, package.metadata.files[name])


def read_metadata(folder: Path) -> Metadata:
    """A package's metadata, with no look at its other files."""
    path = folder / METADATA
    if not os.path.lexists(path):
        problem = f"is not a package: it has no {METADATA}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}; `tvm-qwen compile MODEL -o PACKAGE` makes one")
    if _size_of(folder, METADATA) > _MAX_METADATA_BYTES:
        raise InputError(
            f"{path} is damaged: it is over {_MAX_METADATA_BYTES >> 20} MiB; {_REMEDY}"
        )
    try:
        return parse(path.read_bytes())
    except NewerFormatError as error:
        raise InputError(f"{path} {error}; upgrade tvm-qwen, or compile the model again") from None
    except SchemaError as error:
        raise InputError(f"{path} is damaged: {error}; {_REMEDY}") from None


def _verify(folder: Path, name: str, expected: Checksum, *, by_size_alone: bool = False) -> None:
    path, size = folder / name, _size_of(folder, name)
    if size != expected.size:
        problem = f"it has {size:,} bytes instead of {expected.size:,}"
    elif not by_size_alone and checksum(path) != expected:
        problem = f"its checksum is not the one in {METADATA}"
    else:
        return
    raise InputError(f"{path} is damaged or from another package: {problem}; {_REMEDY}")


def _size_of(folder: Path, name: str) -> int:
    """Refuses links out of the package, and devices and pipes, which could be read for ever."""
    path = folder / name
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise InputError(
            f"{path} is a link that leads out of the package; put the file itself there"
        )
    try:
        status = path.stat()
    except FileNotFoundError:
        raise InputError(f"{path} is missing; {_REMEDY}") from None
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not an ordinary file; {_REMEDY}")
    return status.st_size
