"""Turns generated sources and lazy weights into a package."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

import msgspec
import xxhash

from tvm_qwen.compiler.codegen.bundle import Bundle, write_bundle
from tvm_qwen.compiler.graph.weight import Weight
from tvm_qwen.package import c_source, native_images
from tvm_qwen.package.checksum import checksum
from tvm_qwen.package.metadata import (
    CC_OPTIONS,
    IMAGE,
    JSON,
    METADATA,
    Metadata,
    dense_weights,
    encode,
    parse,
)
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Program
from tvm_qwen.package.staging import staged
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.system.resources import version_of
from tvm_qwen.target.board import Region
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
        bundle = write_bundle(folder, weights, memory_map, progress)

        progress.advance("Compiling C", 0, 1)
        runtime = runtime_tree(toolchain.board)
        made_from = (runtime, dict(sources), memory_map, bundle, toolchain.cpu.features)
        image_id = xxhash.xxh3_128_digest(msgspec.msgpack.encode(made_from, order="sorted"))
        sources = {**sources, "tq_config.c": _config_source(memory_map, bundle, image_id)}
        generated = {f"src/{name}": text.encode() for name, text in sources.items()}
        image = toolchain.link(runtime, generated, progress)
        cc_options, headers = toolchain.carried(runtime)
        write_tree(folder, {**files, **headers, **runtime, **generated, IMAGE: image})
        if toolchain.board.platform.is_hosted:
            (folder / IMAGE).chmod(0o755)
            native_images.remember(folder / IMAGE)
        progress.advance("Compiling C", 1, 1)

        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        text = encode(
            Metadata(
                board=toolchain.board.spec,
                cpu_features=toolchain.cpu.features,
                bundle_id=bundle.id.hex(),
                image_id=image_id.hex(),
                options=dict(options),
                tools={**{name: version_of(name) for name in _LIBRARIES}, "cc": toolchain.version},
                files={str(path.relative_to(folder)): checksum(path) for path in paths},
                memory_map=memory_map,
                extras={**extras, **({CC_OPTIONS: cc_options} if cc_options else {})},
                program=program,
                vlen=toolchain.cpu.vlen,
            )
        )
        (folder / METADATA).write_bytes(text)
        # Read back, so that the caller gets just what `Package.open` would give.
        return Package(output, parse(text))


def _config_source(memory_map: MemoryMap, bundle: Bundle, image_id: bytes) -> str:
    def literal(region: Region) -> str:
        offset = (region.address - memory_map.ram.address) % 2**64
        return f"{{.offset = {offset:#x}, .size = {region.size:#x}}}"

    regions = "".join(
        f"    .{name} = {literal(region)},\n"
        for name, region in memory_map.regions.items()
        if name != "image"
    )
    chunks, memory = bundle.chunks, memory_map.memory_of("weights")
    complaint = (
        f"the weights in {memory.name} are missing or wrong; "
        f"put {dense_weights(memory_map).name} at the address in its name"
    )
    spans = "".join(f"    {literal(span)},\n" for span in chunks.spans)
    return f"""\
/* What this image was built for. Offsets count from the start of RAM, modulo 2^64. */
#include "tq_runtime.h"

static const struct tq_region weight_spans[] = {{
{spans}}};

const struct tq_config tq_config = {{
    .harts = {memory_map.harts},
    .stack_stride = {memory_map.stacks.size // memory_map.harts:#x},
    .guard_bytes = {memory_map.guard_bytes:#x},
{regions}\
    .bundle_id = {{{", ".join(map(str, bundle.id))}}},
    .image_id = {{{", ".join(map(str, image_id))}}},
    .chunks.spans = weight_spans,
    .chunks.span_count = {len(chunks.spans)},
    .chunks.bytes = {chunks.chunk_bytes:#x},
    .chunks.hashes = {literal(chunks.hashes)},
    .chunks.hash_of_hashes = {bundle.hash_of_hashes:#x},
    .weights_are_read_only = {int(memory.read_only)},
    .wrong_weights = {c_source.literal(complaint)},
}};
"""
