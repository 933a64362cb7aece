"""Plants one small fault in one kernel of a package, by building its C again."""

import dataclasses
import math
import re
import shutil
from typing import NamedTuple

import numpy as np

from tvm_qwen.compiler.codegen.c_text import C_TYPES
from tvm_qwen.compiler.codegen.definitions import Definitions
from tvm_qwen.compiler.graph.shapes import TensorType, at_rows
from tvm_qwen.package import native_images
from tvm_qwen.package.checksum import checksum
from tvm_qwen.package.metadata import IMAGE, METADATA, encode
from tvm_qwen.package.package import Package
from tvm_qwen.target.board import load_board
from tvm_qwen.target.toolchain import Toolchain

# Each is C around `RUN`, the right kernel, whose result is `n` elements at `out`, `width` a row.
FAULTS = {
    "column": """RUN;
        for (int64_t i = width / 2; i < n; i += width) out[i] = (T)((SIGNED)out[i] * 0.98);""",
    "last": "T kept = out[n - 1]; RUN; out[n - 1] = kept;",
    # For kernels that write the cache: its second block stays as it was.
    "stale": """static T kept[BLOCK];
        for (int64_t i = 0; i < BLOCK; i++) kept[i] = out[BLOCK + i];
        RUN;
        for (int64_t i = 0; i < BLOCK; i++) out[BLOCK + i] = kept[i];""",
}


class Fault(NamedTuple):
    kernel: str
    kind: str


def possible_faults(package):
    definitions = Definitions.of(package)
    return [
        Fault(kernel, kind)
        for kernel in definitions.functions
        for kind in FAULTS
        if kind != "stale" or kernel.startswith("cache_store")
    ]


def with_source_changed(package, folder, file, right, wrong):
    def change(source):
        assert right in source
        return source.replace(right, wrong)

    shutil.copytree(package.path, folder)
    return _with_image(package, folder, _linked(package, file, change))


def _linked(package, file, change):
    tree = {name: package.read_file(name) for name in package.metadata.files if "/" in name}
    (path,) = (name for name in tree if name.endswith(f"/{file}"))
    tree[path] = change(tree[path].decode()).encode()
    runtime = {name: text for name, text in tree.items() if not name.startswith("src/")}
    generated = {name: text for name, text in tree.items() if name.startswith("src/")}
    return Toolchain(load_board(package.options["target"])).link(runtime, generated)


def _with_image(package, folder, content):
    image = folder / IMAGE
    image.write_bytes(content)
    if package.board.platform.is_hosted:
        native_images.remember(image)
    files = {**package.metadata.files, IMAGE: checksum(image)}
    (folder / METADATA).write_bytes(encode(dataclasses.replace(package.metadata, files=files)))
    return Package.open(folder)


class Saboteur:
    """Builds one image that holds every fault, and a byte of its file says which is on.

    The image also stops with a trap, if asked, on seeing that its fault changed a stored value.
    That tells a fault that must be found from one that did nothing.
    """

    MARK = b"PLANTED FAULT:"

    def __init__(self, package, folder):
        self.faults = possible_faults(package)
        self._package, self._folder = package, shutil.copytree(package.path, folder)
        self._image = _linked(package, "kernels.c", self._planted)

    def package(self, fault, *, traps=False):
        number = self.faults.index(fault) + 1 if fault else 0
        start = self._image.index(self.MARK) + len(self.MARK)
        setting = bytes([number % 256, number // 256, traps])
        image = self._image[:start] + setting + self._image[start + len(setting) :]
        return _with_image(self._package, self._folder, image)

    def _planted(self, source):
        at = len(self.MARK)
        source += f"""
            volatile uint8_t setting[{at + 3}] = "{self.MARK.decode()}";
            static uint64_t digest(const void *data, int64_t size) {{
              uint64_t hash = 0;
              for (const uint8_t *at = data; size-- > 0; at++) hash = hash * 1099511628211u + *at;
              return hash;
            }}"""
        for kernel, function in Definitions.of(self._package).functions.items():
            (parameters,) = re.findall(rf"(?m)^void {kernel}\(([^)]*)\)", source)
            source = source.replace(f"\nvoid {kernel}(", f"\nstatic void right_{kernel}(")
            # Under other names, since a kernel's own may be those of the faults' variables.
            parameters = re.sub(r"\*(\w+)", r"*the_\1", parameters)
            names = re.findall(r"(\w+)\s*(?:,|$)", parameters)
            shape, dtype = TensorType.of(function.body.body)
            sizes = ", ".join(str(math.prod(at_rows(shape, n))) for n in range(self._rows + 1))
            signed = "int64_t" if np.dtype(dtype).kind == "u" else "T"
            run = f"right_{kernel}({', '.join(names)}); right = digest(out, n * sizeof *out)"
            cases = [
                f"case {number}: {{ {FAULTS[fault.kind]} }} break;"
                for number, fault in enumerate(self.faults, 1)
                if fault.kernel == kernel
            ]
            body = f"""
                typedef {C_TYPES[dtype]} T;
                static const int64_t sizes[] = {{{sizes}}};
                T *out = (T *){names[1 if len(names) == len(function.params) + 2 else -2]};
                int64_t n = sizes[{names[-1]}], width = {at_rows(shape, 1)[-1] if shape else 1};
                uint64_t right;
                switch (setting[{at}] + 256 * setting[{at + 1}]) {{
                  {" ".join(cases)}
                  default: right_{kernel}({", ".join(names)}); return;
                }}
                if (setting[{at + 2}] && right != digest(out, n * sizeof *out)) __builtin_trap();"""
            words = {"RUN": run, "SIGNED": signed, "BLOCK": str(math.prod(shape[1:]))}
            body = re.sub("|".join(words), lambda found, words=words: words[found[0]], body)
            body = re.sub(r"\b(out|n|width|right|sizes|kept)\b", r"\1_", body)
            source += f"\nvoid {kernel}({parameters}) {{{body}\n}}\n"
        return source

    @property
    def _rows(self):
        return max(entry.max_rows for entry in self._package.program.entries)
