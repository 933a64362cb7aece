"""A guest that runs each vector function of the runtime beside the scalar one."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tvm_qwen.measure.c_package import c_package
from tvm_qwen.package.program import Call, Entry, Tensor
from tvm_qwen.runner.guest import Guest
from tvm_qwen.system import resources

_PROTOTYPE = re.compile(r"(?m)^TQ_INLINE\s+(\w+)\s+tq_(\w+?)_(v|vx|fold|fold_vx)\(([^)]*)\)")
_DTYPES = {"float": "float32", "double": "float64", "vbool16_t": "bool"}
_C_TYPES = {"float32": "float", "float64": "double", "bool": "bool"}
# In the order of struct io in vector_forms.c.
_FIELDS = ("bounds", "in0", "in1", "in2", "scalar", "vector", "scalar_faults", "vector_faults")


class Type(NamedTuple):
    dtype: str
    is_vector: bool

    @classmethod
    def of(cls, ctype):
        return cls(_DTYPES.get(ctype) or re.sub(r"^v|(m\d)?_t$", "", ctype), ctype[0] == "v")

    @property
    def element(self):
        return _C_TYPES.get(self.dtype, f"{self.dtype}_t")


class Form(NamedTuple):
    function: str
    suffix: str
    result: Type
    parameters: list[Type]
    may_fail: bool

    @property
    def name(self):
        return f"{self.function}_{self.suffix}"


def _forms():
    headers = sorted((resources.folder("crt_runtime") / "include" / "tq_vector").glob("*.h"))
    for result, function, suffix, text in _PROTOTYPE.findall("".join(map(Path.read_text, headers))):
        rest, may_fail = re.subn(r"struct tq_scope \*scope,", "", text)
        if "*" not in rest:
            parameters = [Type.of(each.split()[0]) for each in rest.split(",")[:-1]]
            yield Form(function, suffix, Type.of(result), parameters, bool(may_fail))


FORMS = list(_forms())


def _source(form):
    """Two functions that do one step: lane by lane, and at once."""
    arrays = [f"(({each.element} *)io->in[{i}] + at)" for i, each in enumerate(form.parameters)]
    lanes, vectors = [], []
    for array, each in zip(arrays, form.parameters, strict=True):
        lanes.append(f"{array}[{'i' if each.is_vector else 0}]")
        vectors.append(f"LOAD({array})" if each.is_vector else f"{array}[0]")
    ours, theirs = (f"({form.result.element} *)io->{side} + at" for side in ("scalar", "vector"))
    scope = "scope, " * form.may_fail
    call = f"tq_{form.name}({scope}{', '.join(vectors)}, vl)"
    if form.result.is_vector:
        scalar = f"EACH_LANE ({ours})[i] = tq_{form.function}({scope}{', '.join(lanes)});"
        width = 8 * np.dtype(form.result.dtype).itemsize
        store = "STORE_MASK" if form.result.dtype == "bool" else f"__riscv_vse{width}"
        vector = f"{store}({theirs}, {call}, vl);"
    else:
        step = f"tq_{form.function}({scope}*({ours}), {', '.join(lanes[1:])})"
        scalar = f"*({ours}) = {lanes[0]}; EACH_LANE *({ours}) = {step};"
        vector = f"*({theirs}) = {call};"
    return f"STEP(scalar_{form.name}, {scalar})\nSTEP(vector_{form.name}, {vector})\n"


class Pair:
    def __init__(self, guest, offsets):
        self._guest, self._offsets = guest, offsets

    def _tensor(self, field, dtype, size):
        return Tensor(field, str(dtype), (size,), "io", self._offsets[field])

    def compare(self, form, bounds, arguments):
        """Each step takes the lanes between two bounds. Returns how many ended in a fault."""
        steps, size = len(bounds) - 1, int(bounds[-1])
        for field, array in zip(_FIELDS, (bounds, *arguments), strict=False):
            self._guest.write(self._tensor(field, array.dtype, len(array)), array)
        self._guest.call(f"run_{form.name}", steps)
        expected, found = (self._guest.read(self._tensor(f, "int64", steps)) for f in _FIELDS[6:])
        np.testing.assert_array_equal(found, expected, f"the faults of tq_{form.name}")

        bits = f"uint{8 * np.dtype(form.result.dtype).itemsize}"
        scalar, vector = (self._guest.read(self._tensor(f, bits, size)) for f in _FIELDS[4:6])
        has_result = np.repeat(expected == 0, np.diff(bounds))
        if not form.result.is_vector:
            has_result &= np.isin(np.arange(size), bounds)
        wrong = [
            f"{[array[at].item() for array in arguments]}: {vector[at]:#x}, not {scalar[at]:#x}"
            for at in np.flatnonzero(has_result & (scalar != vector))[:5]
        ]
        assert not wrong, f"tq_{form.name}: {wrong}"
        return np.count_nonzero(expected)


@contextlib.contextmanager
def booted(folder, toolchain, capacity, qemu=None):
    """A `Pair` with room for `capacity` lanes."""
    offsets = {field: 8 * (capacity + 1) * index for index, field in enumerate(_FIELDS)}
    whole = Tensor("io", "int64", (len(_FIELDS), capacity + 1), "io", 0)
    entries = [
        (
            Entry(f"run_{form.name}", capacity, (whole,), (), (Call(form.name, form.name),)),
            f"run_both(scope, scalar_{form.name}, vector_{form.name}, rows);",
        )
        for form in FORMS
    ]
    driver = Path(__file__).with_suffix(".c").read_text()
    header = f"#define SLOTS {capacity + 1}\n{driver}{''.join(map(_source, FORMS))}"
    package = c_package(folder / "package", toolchain, 1, entries, {"forms.h": header})
    with Guest(package, qemu=qemu, timeout=300) as guest:
        yield Pair(guest, offsets)
