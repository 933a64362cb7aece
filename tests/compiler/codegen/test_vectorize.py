"""Loops of every shape, lowered to RVV and run on QEMU, against NumPy."""

import itertools
import re

import numpy as np
import pytest
from tvm import relax, te, tirx

import tvm_qwen

# More than two strips, and a ragged last one.
N = 45
RNG = np.random.default_rng(0)
I = np.arange(N)  # noqa: E741
INPUTS = {
    "float32": RNG.standard_normal(3 * N).astype("float32"),
    **{
        name: RNG.integers(np.iinfo(name).min, np.iinfo(name).max, 3 * N, name)
        for name in ("int8", "uint16", "int32", "uint32", "int64")
    },
}
CHOICE = tirx.if_then_else
ZERO = tirx.const(0, "float32")

# Each is the type of x, element i of the result in TensorIR, and the result in NumPy.
CASES = {
    "backwards": ("float32", lambda x, i: x[N - i], lambda x: x[N - I]),
    "strided": ("float32", lambda x, i: x[3 * i] * x[7], lambda x: x[3 * I] * x[7]),
    "gathered": ("int8", lambda x, i: x[i // 7 * 9 + i % 7], lambda x: x[I // 7 * 9 + I % 7]),
    "counted": ("int64", lambda x, i: x[i] ^ i.astype("int64"), lambda x: x[I] ^ I),
    "floored": ("int32", lambda x, i: x[i] // 7 + x[i] % 5, lambda x: x[I] // 7 + x[I] % 5),
    "shifted": (
        "uint32",
        lambda x, i: x[i] >> (x[i + 1] & 31),
        lambda x: x[I] >> (x[I + 1] & 31),
    ),
    "selected": (
        "int32",
        lambda x, i: tirx.Select(tirx.all(x[i] < x[i + 1], x[0] != 3), x[i], ~x[i + 2]),
        lambda x: np.where(x[I] < x[I + 1], x[I], ~x[I + 2]),
    ),
    "padded": (
        "float32",
        lambda x, i: CHOICE(tirx.all(i >= 3, 2 * i <= 61), x[i - 3], ZERO),
        lambda x: np.where((I >= 3) & (2 * I <= 61), x[I - 3], 0),
    ),
    "compared": (
        "int64",
        lambda x, i: (x[i] > 0).astype("float32"),
        lambda x: (x[I] > 0).astype("float32"),
    ),
    **{
        f"{source}_as_{wanted}": (
            source,
            lambda x, i, wanted=wanted: x[i].astype(wanted),
            lambda x, wanted=wanted: x[I].astype(wanted),
        )
        for source, wanted in itertools.product(
            ("int8", "uint16", "uint32", "int64"), ("uint8", "int32", "float32")
        )
    },
}
# A guard that is no bound must still keep its load from happening.
SCALAR = {
    "guarded": (
        "float32",
        lambda x, i: CHOICE(i % 9 == 0, x[i // 9 + i % 9 * 2**24], ZERO),
        lambda x: np.where(I % 9 == 0, x[I // 9], 0),
    ),
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    builder = relax.BlockBuilder()
    inputs = {name: relax.Var(name, relax.TensorType([3 * N], name)) for name in INPUTS}
    with builder.function("main", list(inputs.values())):
        results = [
            builder.emit_te(
                lambda x, f=element: te.compute([N], lambda i: f(x, i)),
                inputs[dtype],
                primfunc_name_hint=name,
            )
            for name, (dtype, element, _) in (CASES | SCALAR).items()
        ]
        builder.emit_func_output(results)
    output = tmp_path_factory.mktemp("loops") / "package"
    package = tvm_qwen.compile(builder.get(), output, vlen=256, harts=1).package
    outputs = tvm_qwen.run(package.path, INPUTS).outputs
    kernels = re.findall(r"(?ms)^void .*?^\}", (output / "src" / "kernels.c").read_text())
    return dict(zip(CASES | SCALAR, zip(outputs.values(), kernels, strict=True), strict=True))


@pytest.mark.parametrize("name", CASES | SCALAR)
def test_a_loop_gives_numpy_s_values(compiled, name):
    dtype, _, expected = (CASES | SCALAR)[name]
    actual, source = compiled[name]
    np.testing.assert_array_equal(actual, expected(INPUTS[dtype]), strict=True)
    assert ("__riscv_" in source) == (name in CASES)
