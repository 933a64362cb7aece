"""Tidying an expression changes neither its value nor its type."""

import random
import subprocess

import pytest

from graphs import needs_gcc
from tvm_qwen.compiler.codegen.c_expressions import tidy

VARIABLES = "int8_t b, int32_t i, uint32_t u, int64_t n, uint64_t w, float x, float y"


def tidied(expression):
    return tidy(f"void f({VARIABLES}) {{\n  g({expression});\n}}").split("\n")[1][4:-2]


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("a[(((n * (int64_t)8) + (n >> (int64_t)1)) - (int64_t)3)]", "a[n * 8 + (n >> 1) - 3]"),
        ("((x + y) + (x + y))", "x + y + (x + y)"),
        ("(i * (int64_t)8)", "i * 8L"),
        ("((int64_t)1 << n)", "1L << n"),
        ("(n < (uint64_t)1ULL)", "n < 1ULL"),
        ("(((i < 1) && (i < 2)) || (!b == b))", "(i < 1 && i < 2) || (!b) == b"),
        ("(&(a[(int64_t)0]))", "&a[0]"),
        ("((float)(i + 1))", "(float)(i + 1)"),
        ("(x - tq_float((uint32_t)2147483648))", "x - -0.0f"),
        ("(x * tq_float((uint32_t)897988541))", "x * 1e-06f"),
        ("tq_float((uint32_t)2139095040)", "tq_float(2139095040)"),
        ("(s.field + (i))", "(s.field + (i))"),
    ],
)
def test_what_goes_and_what_stays(printed, expected):
    assert tidied(printed) == expected


def integer(rng, depth):
    """An expression as TVM would print it, but of types that are mixed more freely."""
    if not depth or rng.random() < 0.15:
        literals = ["7", "-3", "(int64_t)70000", "(int64_t)-5", "(uint32_t)9", "(uint64_t)4ULL"]
        return rng.choice([*"biunw", *literals, "(int64_t)5000000000", "(int8_t)-3"])
    a, b, c = (integer(rng, depth - 1) for _ in range(3))
    binary = rng.choice(["+", "-", "*", "&", "|", "^", "<", ">=", "==", "&&", "||"])
    others = [
        f"({a} {rng.choice(['<<', '>>', '/', '%'])} (int64_t)3)",
        f"(({rng.choice(['int8_t', 'uint32_t', 'int64_t'])}){a})",
        f"({a} ? {b} : {c})",
        f"(~{a})",
        f"!{a}",
    ]
    return rng.choice(others) if rng.random() < 0.4 else f"({a} {binary} {b})"


def real(rng, depth):
    if not depth:
        bits = rng.getrandbits(32) if rng.random() < 0.5 else 0x3F800000 + rng.getrandbits(24)
        return rng.choice(["x", "y", f"tq_float((uint32_t){bits & ~(1 << 30)})", "((float)i)"])
    return f"({real(rng, depth - 1)} {rng.choice('+-*')} {real(rng, rng.randrange(depth))})"


@needs_gcc
def test_a_c_compiler_finds_the_same_values_and_types(tmp_path):
    rng = random.Random(0)
    printed = [make(rng, 3) for make in (integer, real) for _ in range(300)]
    # Where only its value counts, as in an argument, a lone literal loses its type.
    sums = [f"({each} + b)" for each in printed]
    checks = [f"CHECK({each}, {tidied(each)})" for each in sums]
    assert all(tidied(each) != each for each in sums)
    (tmp_path / "main.c").write_text(
        f"""
        #include <stdint.h>
        #include <stdio.h>
        float tq_float(uint32_t bits) {{ return (union {{ uint32_t u; float f; }}){{bits}}.f; }}
        #define SIGNED(e) ((__typeof__(e))-1 < 0)
        #define CHECK(p, q) if ((p) != (q) || sizeof(p) != sizeof(q) || SIGNED(p) != SIGNED(q)) \\
            printf("%s became %s\\n", #p, #q);
        void f({VARIABLES}) {{ {" ".join(checks)} }}
        int main(void) {{
          f(-100, 2000000001, 4000000000u, -7, -2, 0.1f, 16777216);
          f(1, -3, 0, 6000000000, 5, -3e7f, 0.7f);
        }}"""
    )
    subprocess.run(
        ["gcc", "-w", "-fwrapv", "-ffp-contract=off", "main.c"], cwd=tmp_path, check=True
    )
    assert subprocess.check_output(tmp_path / "a.out", text=True) == ""
