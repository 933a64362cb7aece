"""Names a kernel's variables in C.

TVM prints placeholders, since it would let a buffer be called `float`, and numbers a name anew
for each loop that has it. Each is then named as plainly as its scope allows.
"""

import itertools
import re
from collections.abc import Iterator, Sequence

import tvm_ffi
from tvm import tirx

from tvm_qwen.compiler.codegen.c_text import DECLARATION
from tvm_qwen.compiler.graph.shapes import Expr

_KEYWORDS = """
    alignas alignof asm auto bool break case char const constexpr continue default do double else
    enum extern false float for goto half if inline int long nullptr register restrict return short
    signed sizeof static static_assert struct switch thread_local true typedef typeof typeof_unqual
    union unsigned void volatile while"""
# All other macros are in capitals or begin with an underscore, as no name of ours does.
_MACROS = "i386 linux unix"
_LAUNCHER = "closure operands scope"
_RESERVED = frozenset(f"{_KEYWORDS} {_MACROS} {_LAUNCHER}".split())

_PLACEHOLDER = re.compile(r"\b(tq_variable\d+x)\w*")
# As loops are left by splitting and fusing, such as i0_ax1_fused_1.
_LOOP_WITHOUT_MEANING = re.compile(r"((ax|[ijk])?\d*|fused|init)(_((ax|[ijk])?\d*|fused|init))*")
_WORD = re.compile(r"\b[A-Za-z_]\w*")
_MAX_LENGTH = 32


class Variables:
    """The variables of one kernel, which keep their names from one of its functions to the next."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._placeholders: dict[Expr, Expr] = {}
        self._wishes: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def __getitem__(self, placeholder: tirx.Var) -> str:
        return self._names[placeholder.name]

    def with_placeholders(self, function: tirx.PrimFunc, *, again: bool = False) -> tirx.PrimFunc:
        """`again` is for the variables that a pass has added since."""

        def placeholder(var: tirx.Var) -> Expr:
            if again and var.name in self._wishes:
                return var
            if var not in self._placeholders:
                name = f"tq_variable{len(self._placeholders)}x"
                self._placeholders[var], self._wishes[name] = tirx.Var(name, var.ty), var.name
            return self._placeholders[var]

        return tvm_ffi.structural_map(function, (tirx.Var, placeholder))

    def prefer(self, placeholder: tirx.Var, name: str) -> None:
        self._wishes[placeholder.name] = name

    def named(self, functions: Sequence[str]) -> list[str]:
        """The printed functions with real names. Each comes after the one that calls it."""
        functions = [_with_scalars(_PLACEHOLDER.sub(r"\1", text)) for text in functions]
        words = {word for text in functions for word in _WORD.findall(text)}
        return [self._name_all(text, _RESERVED | words) for text in functions]

    def _name_all(self, function: str, reserved: frozenset[str]) -> str:
        shared = {self._names[word] for word in _WORD.findall(function) if word in self._names}
        scopes = [{*reserved, *shared}]
        # The printer's own temporaries are numbered afresh in each function.
        names = dict(self._names)
        for line in function.split("\n"):
            if line.lstrip().startswith("}"):
                scopes.pop()
            # The counter of a loop belongs to its body, and so do a function's parameters.
            if line.endswith("{"):
                scopes.append(set(scopes[-1]))
            for found in DECLARATION.finditer(line):
                if (printed := found["name"]) not in names:
                    wish = self._wishes.get(printed, "value")
                    options = self._options(wish, is_loop=line.lstrip().startswith("for ("))
                    names[printed] = next(name for name in options if name not in scopes[-1])
                scopes[-1].add(names[printed])
        self._names = {printed: names[printed] for printed in names.keys() & self._wishes.keys()}
        return _WORD.sub(lambda word: names.get(word[0], word[0]), function)

    def _options(self, wish: str, *, is_loop: bool) -> Iterator[str]:
        """Names for a variable, the best first."""
        name = re.sub(r"[^a-z0-9]+", "_", wish.lower())[:_MAX_LENGTH].strip("_")
        if is_loop and _LOOP_WITHOUT_MEANING.fullmatch(name):
            yield from "ijkmnpq"
            name = "i"
        elif not name[:1].isalpha() or name.startswith(("tq_", self._kernel)):
            name = f"v_{name}".rstrip("_")
        # Such a name may be a type's.
        if not name.endswith("_t"):
            yield name
        yield from (f"{name}_{number}" for number in itertools.count(2))


def _with_scalars(function: str) -> str:
    """TensorIR can store only to buffers, and so keeps a running total in an array of one."""
    for found in DECLARATION.finditer(function):
        name = found["name"]
        is_single = function.startswith("[1];", function.index(name) + len(name))
        if is_single and function.count(f"{name}[0]") == function.count(name) - 1:
            function = function.replace(f"{name}[0]", name).replace(f"{name}[1]", name)
    return function
