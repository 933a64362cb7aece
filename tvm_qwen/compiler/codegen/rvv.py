"""RVV 1.0 intrinsics as TensorIR calls. A call has the type of one of its lanes.

Every vector has the same lanes, one for each 16 bits of a register: floats take two registers and
64-bit numbers four. So a conversion keeps the lanes, and one mask fits all.
"""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import tvm_ffi
from tvm import tirx

from tvm_qwen.compiler.codegen.c_text import TYPE
from tvm_qwen.compiler.graph.shapes import Dim, Expr
from tvm_qwen.system import resources

BITS_A_LANE = 16
_GROUPS = {8: "mf2", 16: "m1", 32: "m2", 64: "m4"}

# For floats, signed and unsigned integers, and masks. A blank has no instruction with C's result.
_OPERATIONS = {
    tirx.Add: ("vfadd", "vadd", "vadd", ""),
    tirx.Sub: ("vfsub", "vsub", "vsub", ""),
    tirx.Mul: ("vfmul", "vmul", "vmul", ""),
    tirx.Div: ("vfdiv", "vdiv", "vdivu", ""),
    tirx.Mod: ("", "vrem", "vremu", ""),
    tirx.Min: ("", "vmin", "vminu", ""),
    tirx.Max: ("", "vmax", "vmaxu", ""),
    tirx.LShift: ("", "vsll", "vsll", ""),
    tirx.RShift: ("", "vsra", "vsrl", ""),
    tirx.BitwiseAnd: ("", "vand", "vand", "vmand"),
    tirx.BitwiseOr: ("", "vor", "vor", "vmor"),
    tirx.BitwiseXor: ("", "vxor", "vxor", "vmxor"),
    tirx.And: ("", "", "", "vmand"),
    tirx.Or: ("", "", "", "vmor"),
    tirx.EQ: ("vmfeq", "vmseq", "vmseq", "vmxnor"),
    tirx.NE: ("vmfne", "vmsne", "vmsne", "vmxor"),
    tirx.LT: ("vmflt", "vmslt", "vmsltu", ""),
    tirx.LE: ("vmfle", "vmsle", "vmsleu", ""),
    tirx.GT: ("vmfgt", "vmsgt", "vmsgtu", ""),
    tirx.GE: ("vmfge", "vmsge", "vmsgeu", ""),
}
BINARY = tuple(_OPERATIONS)


class NoVectorFormError(Exception):
    """Something that only scalar code can do, so its loop stays scalar."""


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)


def _number(dtype: str) -> tuple[str, int]:
    """Its kind, as the intrinsics spell it, and its bits."""
    if not dtype.startswith(("int", "uint", "float32", "float64")):
        raise NoVectorFormError(dtype)
    return dtype[0], 8 * np.dtype(dtype).itemsize


def _suffix(dtype: str) -> str:
    kind, bits = _number(dtype)
    return f"{kind}{bits}{_GROUPS[bits]}"


def with_vector_types(c: str) -> str:
    """TVM declares a vector with the type of its lanes."""

    def declaration(found: re.Match[str]) -> str:
        dtype = {"float": "float32", "double": "float64"}.get(found[1], found[1].removesuffix("_t"))
        return f"v{dtype}{BITS_A_LANE if dtype == 'bool' else _GROUPS[_number(dtype)[1]]}_t"

    return re.sub(rf"\b({TYPE})(?= \w+ = (?:__riscv_\w+|tq_\w+_vx?)\()", declaration, c)


class Vectors:
    """Builds operations on the first `vl` lanes, each as a statement that names its result."""

    def __init__(self, vl: Expr) -> None:
        self.vl = vl
        self._statements: list[tirx.Bind] = []
        self._is_lazy = False

    def then(self, *last: tirx.Stmt) -> tirx.Stmt:
        """The statements so far, and `last`, which uses their results."""
        statements, self._statements = self._statements, []
        return tirx.stmt_seq(*statements, *last)

    @contextmanager
    def lazily(self) -> Iterator[None]:
        """Builds one expression instead, for a side of `?:`, which may never be computed."""
        was_lazy, self._is_lazy = self._is_lazy, True
        yield
        self._is_lazy = was_lazy

    def call(self, dtype: str, function: str, *arguments: Dim) -> Expr:
        value = tirx.call_pure_extern(dtype, function, *arguments, self.vl)
        for earlier in self._statements:
            if tvm_ffi.structural_equal(earlier.value, value):
                return earlier.var
        if self._is_lazy:
            return value
        self._statements.append(tirx.Bind(tirx.Var("v", dtype), value))
        return self._statements[-1].var

    def _intrinsic(self, dtype: str, name: str, *arguments: Dim) -> Expr:
        return self.call(dtype, f"__riscv_{name}", *arguments)

    def splat(self, scalar: Expr) -> Expr:
        if (dtype := dtype_of(scalar)) == "bool":
            return self.cast(self.splat(scalar.astype("int32")), dtype)
        move = "vfmv_v_f" if dtype.startswith("float") else "vmv_v_x"
        return self._intrinsic(dtype, f"{move}_{_suffix(dtype)}", scalar)

    def count_from(self, first: Expr) -> Expr:
        dtype = dtype_of(first)
        unsigned = f"uint{_number(dtype)[1]}"
        lanes = self.cast(self._intrinsic(unsigned, f"vid_v_{_suffix(unsigned)}"), dtype)
        return self._intrinsic(dtype, "vadd", lanes, first)

    def binary(self, node: Expr, a: Expr, b: Expr, *, b_is_scalar: bool) -> Expr:
        """`node`'s operation on the vector `a`."""
        dtype = dtype_of(a)
        name = _OPERATIONS[type(node)]["fiub".index(dtype[0])]
        # C computes with narrow integers in 32 bits.
        if not name or (dtype != "bool" and _number(dtype)[1] < 32):
            raise NoVectorFormError(node)
        if dtype == "bool" and b_is_scalar:
            b = self.splat(b)
        if isinstance(node, tirx.LShift | tirx.RShift) and not b_is_scalar:
            b = self.cast(b, f"uint{_number(dtype)[1]}")
        return self._intrinsic(dtype_of(node), name, a, b)

    def invert(self, vector: Expr) -> Expr:
        return self._intrinsic(
            dtype_of(vector), "vmnot" if dtype_of(vector) == "bool" else "vnot", vector
        )

    def select(self, mask: Expr, chosen: Expr, other: Expr) -> Expr:
        _number(dtype := dtype_of(chosen))
        return self._intrinsic(dtype, "vmerge", other, chosen, mask)

    def cast(self, vector: Expr, dtype: str) -> Expr:
        """As C converts, one doubling or halving of the width at a time."""
        source = dtype_of(vector)
        if source == dtype:
            return vector
        if source == "bool":
            one, zero = (self.splat(tirx.const(n, dtype)) for n in (1, 0))
            return self.select(vector, one, zero)
        kind, bits = _number(source)
        if dtype == "bool":
            return self._intrinsic(dtype, "vmfne" if kind == "f" else "vmsne", vector, 0)
        new_kind, new_bits = _number(dtype)
        family = source.removesuffix(str(bits))
        if new_kind == "f" and bits >= 32:
            step = "w" if new_bits > bits else "n" if new_bits < bits else ""
            return self._intrinsic(dtype, f"vf{step}cvt_f", vector)
        if kind == "f":
            raise NoVectorFormError(f"{source} to {dtype}")
        if new_bits > bits:
            name = "vsext_vf2" if kind == "i" else "vzext_vf2"
            return self.cast(self._intrinsic(f"{family}{2 * bits}", name, vector), dtype)
        if new_bits < bits:
            return self.cast(self._intrinsic(f"{family}{bits // 2}", "vncvt_x", vector), dtype)
        return tirx.call_pure_extern(dtype, f"__riscv_vreinterpret_{_suffix(dtype)}", vector)

    def load(self, first: Expr, stride: Expr) -> Expr:
        """From the element `first` on, `stride` elements apart."""
        dtype = dtype_of(first)
        strided, place = self._place(first, stride)
        return self._intrinsic(dtype, f"vl{strided}_v_{_suffix(dtype)}", *place)

    def store(self, first: Expr, stride: Expr, vector: Expr) -> tirx.Stmt:
        strided, place = self._place(first, stride)
        return self._effect(f"__riscv_vs{strided}", *place, vector)

    def gather(self, buffer: tirx.Buffer, indices: Expr) -> Expr:
        return self._intrinsic(str(buffer.dtype), "vluxei64", *self._places(buffer, indices))

    def scatter(self, buffer: tirx.Buffer, indices: Expr, vector: Expr) -> tirx.Stmt:
        return self._effect("__riscv_vsoxei64", *self._places(buffer, indices), vector)

    def carry(self, partial: Expr, vector: Expr) -> tirx.Stmt:
        """Assigns to the first `vl` lanes of `partial`, as TensorIR itself cannot."""
        return self._effect("TQ_CARRY", partial, vector)

    def _effect(self, function: str, *arguments: Expr) -> tirx.Stmt:
        call = tirx.call_extern("void", function, *arguments, self.vl)
        return self.then(tirx.Evaluate(call))

    def _place(self, first: Expr, stride: Expr) -> tuple[str, list[Expr]]:
        bits, address = _number(dtype_of(first))[1], tirx.address_of(first)
        if isinstance(stride, tirx.IntImm) and stride.value == 1:
            return f"e{bits}", [address]
        return f"se{bits}", [address, stride * (bits // 8)]

    def _places(self, buffer: tirx.Buffer, indices: Expr) -> list[Expr]:
        size = _number(str(buffer.dtype))[1] // 8
        offsets = self._intrinsic(
            "uint64", "vsll", self.cast(indices, "uint64"), size.bit_length() - 1
        )
        return [tirx.address_of(buffer[0]), offsets]


_PROTOTYPE = re.compile(
    r"(?m)^TQ_INLINE\s+(\w+)\s+(tq_\w+_(?:v|vx|fold))"
    r"\((?:struct tq_scope \*scope,)?([^)]*),\s*size_t vl\)"
)
_SCALARS = {"float": "float32", "double": "float64", "vbool16_t": "bool"}


class Parameter(NamedTuple):
    dtype: str
    is_vector: bool


@functools.cache
def vector_functions() -> dict[str, list[Parameter]]:
    """The vector forms of the runtime's functions, each with its parameters but the lane count.

    The headers in crt_runtime/include/tq_vector/ are the only list, so a form is one C function.
    """
    headers = sorted((resources.folder("crt_runtime") / "include" / "tq_vector").glob("*.h"))
    return {
        name: [_parameter(each.split()[-2]) for each in parameters.split(",")]
        for header in headers
        for _, name, parameters in _PROTOTYPE.findall(header.read_text())
    }


def _parameter(ctype: str) -> Parameter:
    return Parameter(_SCALARS.get(ctype) or re.sub(r"^v|(m\d)?_t$", "", ctype), ctype[0] == "v")
