"""Turns generated sources and lazy weights into a package."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

from tvm_qwen.compiler.codegen.bundle import write_bundle
from tvm_qwen.compiler.ir.weight import Weight
from tvm_qwen.package import native_images
from tvm_qwen.package.checksum import checksum
from tvm_qwen.package.metadata import IMAGE, JSON, METADATA, WEIGHTS, Metadata, encode, parse
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Program
from tvm_qwen.package.staging import staged
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.system.versions import version_of
from tvm_qwen.target.memory_map import MemoryMap
from tvm_qwen.target.toolchain import Toolchain, runtime_tree, write_tree

_LIBRARIES = ("tvm-qwen", "apache-tvm", "onnx", "numpy")


def build_package(
    output: Path,
    *,
    program: Program,
    sources: Mapping[str, str],
    weights: Sequence[Weight],
    memory_map: MemoryMap,
    toolchain: Toolchain,
    options: Mapping[str, JSON],
    extras: Mapping[str, JSON] = MappingProxyType({}),
    files: Mapping[str, bytes] = MappingProxyType({}),
    progress: Progress = SILENT,
) -> Package:
    """Writes a whole package to `output`, or leaves what was there.

    `sources` go under src/, and `files` by their paths from the top of the package.
    """
    with staged(output) as folder:
        bundle_id = write_bundle(folder / WEIGHTS, weights, memory_map, progress)

        progress.advance("Compiling C", 0, 1)
        sources = {**sources, "tq_config.c": _config_source(memory_map, bundle_id)}
        generated = {f"src/{name}": text.encode() for name, text in sources.items()}
        runtime = runtime_tree(toolchain.board)
        image = toolchain.link(runtime, generated, progress)
        write_tree(folder, {**files, **runtime, **generated, IMAGE: image})
        if toolchain.board.isa == "host":
            (folder / IMAGE).chmod(0o755)
            native_images.remember(folder / IMAGE)
        progress.advance("Compiling C", 1, 1)

        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        text = encode(
            Metadata(
                board=toolchain.board.spec,
                cpu_features=toolchain.cpu.features,
                bundle_id=bundle_id.hex(),
                options=dict(options),
                tools={**{name: version_of(name) for name in _LIBRARIES}, "cc": toolchain.version},
                files={str(path.relative_to(folder)): checksum(path) for path in paths},
                memory_map=memory_map,
                extras=dict(extras),
                program=program,
                vlen=toolchain.cpu.vlen,
            )
        )
        (folder / METADATA).write_bytes(text)
        # Read back, so that the caller gets just what `Package.open` would give.
        return Package(output, parse(text))


def _config_source(memory_map: MemoryMap, bundle_id: bytes) -> str:
    regions = "".join(
        f"    .{name} = {{.offset = {region.address - memory_map.ram.address:#x}, "
        f".size = {region.size:#x}}},\n"
        for name, region in memory_map.regions.items()
        if name != "image"
    )
    return f"""\
/* What this image was built for. Offsets count from the start of RAM. */
#include "tq_runtime.h"

const struct tq_config tq_config = {{
    .harts = {memory_map.harts},
    .stack_stride = {memory_map.stacks.size // memory_map.harts:#x},
    .guard_bytes = {memory_map.guard_bytes:#x},
{regions}\
    .bundle_id = {{{", ".join(map(str, bundle_id))}}},
}};
"""
