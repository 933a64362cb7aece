"""metadata.json: what it holds, and how it is written and read back."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import msgspec
import xxhash

from tvm_qwen.package.checksum import Checksum
from tvm_qwen.package.program import Program, Tensor
from tvm_qwen.system.schema import Natural, SchemaError, Table, decode, json_object, require
from tvm_qwen.target.board import BoardSpec, check_features, check_vlen
from tvm_qwen.target.memory_map import MemoryMap

JSON = Any

FORMAT = "tvm-qwen package"
# Version 2 added `vlen`, the weights' hashes, and `image_id` with the protocol that it stands for.
# Version 3 added operators to kernels.json that no earlier release can read, and memories.
FORMAT_VERSION = 3
METADATA, IMAGE, WEIGHTS = "metadata.json", "model.elf", "weights.bin"
# The key of the extras that holds the options of --cc.
CC_OPTIONS = "cc_options"

_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_MAX_RANK = 64
_SEAL = re.compile(rb',\n "checksum": "([0-9a-f]{32})"\n}\n\Z')


class NewerFormatError(SchemaError):
    """The package is sound, for all we know, but a later release wrote it."""


class Picture(NamedTuple):
    """A file that holds the bytes of a guest's memory from an address on."""

    name: str
    address: int


def dense_weights(memory_map: MemoryMap) -> Picture:
    """The weights region alone. Its name carries the address, so that the two cannot part."""
    return Picture(f"weights-{memory_map.weights.address:#x}.bin", memory_map.weights.address)


def weights_file(memory_map: MemoryMap) -> Picture:
    """Where a package keeps the weights: in the picture of RAM, if they lie there."""
    is_in_ram = memory_map.ram.contains(memory_map.weights)
    return Picture(WEIGHTS, memory_map.ram.address) if is_in_ram else dense_weights(memory_map)


@dataclass(frozen=True)
class Metadata:
    """All that a package says of itself. A stranger may have written it, so it is checked whole."""

    board: BoardSpec
    # The board's features as --mcpu changed them.
    cpu_features: tuple[str, ...]
    bundle_id: str
    options: Mapping[str, JSON]
    tools: Mapping[str, str]
    files: Mapping[str, Checksum]
    memory_map: MemoryMap
    extras: Mapping[str, JSON]
    program: Program
    # The bits in a vector register that the image insists on. None is scalar kernels.
    vlen: int | None = None
    # What the image answers to HELLO. None is one that speaks version 1's protocol.
    image_id: str | None = None

    def __post_init__(self) -> None:
        check_features(self.cpu_features)
        check_vlen(self.vlen)
        require(re.fullmatch(r"[0-9a-f]{32}", self.bundle_id), "bundle_id is malformed")
        require(re.fullmatch(r"([0-9a-f]{32})?", self.image_id or ""), "image_id is malformed")
        for name in self.files:
            require(is_inner_path(name), f"the file {name!r} lies outside the package")
        require({IMAGE, WEIGHTS} <= self.files.keys(), f"files must list {IMAGE} and {WEIGHTS}")
        require(
            self.files[WEIGHTS].size == self.memory_map.ram.size, f"{WEIGHTS} is not RAM's size"
        )
        is_as_board = {*self.memory_map.memories} <= {*self.board.memory}
        require(is_as_board, "the memory map has a memory that the board lacks")
        if apart := self.weights_apart:
            listed = self.files.get(apart.name)
            is_whole = listed and listed.size == self.memory_map.weights.size
            require(is_whole, f"files must list {apart.name}, with the size of the weights")
        require(self.program.entries, "the program has no entry")
        for entry in self.program.entries:
            results = (call.result for call in entry.calls if call.result)
            for tensor in (*entry.inputs, *entry.outputs, *results):
                self.address_of(tensor)

    @property
    def weights_file(self) -> Picture:
        return weights_file(self.memory_map)

    @property
    def weights_apart(self) -> Picture | None:
        """What a machine must load beside the picture of RAM."""
        return self.weights_file if self.weights_file.name != WEIGHTS else None

    def address_of(self, tensor: Tensor) -> int:
        """Where a tensor lies in the guest, once it is known to fit its arena."""
        require(_DTYPE.fullmatch(tensor.dtype), f"{tensor.name!r} has the type {tensor.dtype!r}")
        require(tensor.per_row <= len(tensor.shape) <= _MAX_RANK, f"{tensor.name!r} has a bad rank")
        # NumPy refuses such a shape even where a zero makes it empty.
        require(math.prod(filter(None, tensor.shape)) < 2**56, f"{tensor.name!r} is too large")
        arena = self.memory_map.regions[tensor.arena]
        inside = 0 <= tensor.offset <= arena.size - tensor.nbytes
        require(inside, f"{tensor.name!r} lies outside the {tensor.arena} arena")
        return arena.address + tensor.offset


def is_inner_path(name: str) -> bool:
    """Whether a name, taken from a folder, stays inside it and is fit to print."""
    path = PurePosixPath(name)
    is_relative = bool(path.parts) and not path.is_absolute() and ".." not in path.parts
    return is_relative and str(path) == name and name.isprintable()


def encode(metadata: Metadata) -> bytes:
    """The file's bytes. The last field is a checksum of all the text before it."""
    fields = msgspec.to_builtins(metadata)
    first = fields["program"]["entries"][0]
    summary = {
        side: [{key: tensor[key] for key in ("name", "dtype", "shape")} for tensor in first[side]]
        for side in ("inputs", "outputs")
    }
    return seal({"format": FORMAT, "format_version": FORMAT_VERSION, **summary, **fields})


def seal(document: Mapping[str, JSON]) -> bytes:
    """Writes out a JSON object, closed by its checksum."""
    text = json.dumps(document, indent=1).removesuffix("\n}").encode()
    return text + b',\n "checksum": "%s"\n}\n' % xxhash.xxh3_128_hexdigest(text).encode()


def parse(text: bytes) -> Metadata:
    """The inverse of `encode`. Raises `SchemaError` for any other text."""
    # Git on Windows, or an editor, may have saved the same text another way.
    text = text.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    document = json_object(text)
    require(document.get("format") == FORMAT, f"it is no {FORMAT}")
    version = document.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormatError(f"has format version {version}, newer than {FORMAT_VERSION}")
    found = _SEAL.search(text)
    is_sound = found and found[1].decode() == xxhash.xxh3_128_hexdigest(text[: found.start()])
    require(is_sound, "its checksum does not match")
    require(
        version in range(1, FORMAT_VERSION + 1), f"format_version must be 1 to {FORMAT_VERSION}"
    )
    return decode(Metadata, document)


class TileUse(Table, frozen=True):
    """A tile that a kernel calls, as the `tiles` of the extras list it."""

    # The C function, and last the file of the package that defines it.
    name: str
    numerics: str
    rows: Natural
    columns: Natural
    file: str


def tile_extras(uses: Mapping[str, Sequence[TileUse]]) -> dict[str, JSON]:
    return {"tiles": msgspec.to_builtins(uses)}


def tiles_by_kernel(extras: Mapping[str, JSON]) -> dict[str, tuple[TileUse, ...]]:
    """Empty for a package of the first release, which did not say. Raises `SchemaError`."""
    return decode(dict[str, tuple[TileUse, ...]], extras.get("tiles", {}))
