"""Prints TVM's C expressions again, without the brackets and casts that change nothing.

Every operation keeps its operands, their order and the type that C computes it in. pycparser
could read them as well, but takes longer than all of TVM's lowering.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tvm_qwen.compiler.codegen.c_text import DECLARATION, TYPE

# From the loosest to the tightest.
_LEVELS = (
    *(["="], ["?"], ["||"], ["&&"], ["|"], ["^"], ["&"]),
    *(["==", "!="], ["<", "<=", ">", ">="], ["<<", ">>"], ["+", "-"], ["*", "/", "%"]),
)
_LEVEL = {operator: level for level, row in enumerate(_LEVELS) for operator in row}
_PREFIX, _POSTFIX = len(_LEVELS), len(_LEVELS) + 1
_SHIFTS = {"<<", ">>"}
_BITWISE = {"&", "|", "^", *_SHIFTS}
_COMPARISONS = {"==", "!=", "<", "<=", ">", ">="}
_ARITHMETIC = {"+", "-", "*", "/", "%", "&", "|", "^"}

_WIDE_TYPES = ("int64_t", "uint64_t")
_SUFFIXES = {"int64_t": "L", "uint32_t": "u", "uint64_t": "ULL"}

_CAST = rf"\({TYPE} ?\**\)"
_TOKEN = re.compile(rf"{_CAST}|\d[\w.]*(?:(?<=e)[-+]\w+)?|\w+|<<|>>|&&|\|\||[<>=!]=|\S")
# TVM prints one statement a line. The groups are its expressions.
_STATEMENT = re.compile(
    r" *(?:(?:if|while) \((.*)\) \{|for \(\w+ (.*); (.*); (?:\w+ \+= (.*)|.*)\) \{"
    rf"|(?:{TYPE}\** )?(.*);)"
)


class _Term(NamedTuple):
    text: str
    level: int = _POSTFIX
    # The outermost one.
    operator: str = ""
    # Whether it is known to be an integer of 64 bits, or an array of such.
    is_wide: bool = False
    # Of an integer literal that fits int64_t.
    value: int | None = None

    def bracketed(self, when: bool) -> str:
        return f"({self.text})" if when else self.text

    def untyped(self) -> "_Term":
        """For where only the value counts, and so a literal needs no suffix."""
        return self if self.value is None else _Term(str(self.value), self.level)


class _UnknownSyntaxError(Exception):
    pass


def tidy(function: str) -> str:
    """`function` is as TVM prints it, with no two variables of one name."""
    types = {found["name"]: found["type"] for found in DECLARATION.finditer(function)}
    return "\n".join(_tidy_line(line, types) for line in function.split("\n"))


def _tidy_line(line: str, types: Mapping[str, str]) -> str:
    statement = _STATEMENT.fullmatch(line)
    if statement is None:
        return line
    for group in range(_STATEMENT.groups, 0, -1):
        if statement[group]:
            start, end = statement.span(group)
            # What cannot be read stays as TVM has it, which is right if not handsome.
            with contextlib.suppress(_UnknownSyntaxError):
                line = line[:start] + _Parser(statement[group], types).whole() + line[end:]
    return line


class _Parser:
    """Precedence climbing, which prints each term as soon as it has read it."""

    def __init__(self, text: str, types: Mapping[str, str]) -> None:
        self._tokens = ["", *reversed(_TOKEN.findall(text))]
        self._types = types

    def whole(self) -> str:
        return self._until("").text

    def _accept(self, token: str) -> bool:
        if found := self._tokens[-1] == token:
            self._tokens.pop()
        return found

    def _until(self, end: str) -> _Term:
        term = self._expression()
        if not self._accept(end):
            raise _UnknownSyntaxError
        return term

    def _expression(self, loosest: int = 0) -> _Term:
        left = self._operand()
        while (level := _LEVEL.get(self._tokens[-1], -1)) >= loosest:
            operator = self._tokens.pop()
            if operator == "?":
                left = _choice(left, self._until(":"), self._expression(level))
            else:
                left = _binary(left, operator, self._expression(level + (operator != "=")))
        return left

    def _operand(self) -> _Term:
        token = self._tokens.pop()
        if token in ("&", "*", "!", "~", "-"):
            return _prefixed(token, self._operand())
        if token == "(":
            term = self._until(")")
        elif token.startswith("("):
            return _cast(token[1:-1], self._operand())
        elif literal := re.fullmatch(r"(0|[1-9]\d*)(?:ULL)?", token):
            value = int(literal[1])
            term = _Term(token, value=value if value < 1 << 63 else None)
        elif token[:1].isalnum() or token.startswith("_"):
            is_call = self._accept("(")
            is_wide = self._types.get(token) in _WIDE_TYPES
            term = _call(token, self._arguments()) if is_call else _Term(token, is_wide=is_wide)
        else:
            raise _UnknownSyntaxError
        while self._accept("["):
            array, index = term.bracketed(term.level < _POSTFIX), self._until("]").untyped()
            term = _Term(f"{array}[{index.text}]", is_wide=term.is_wide)
        return term

    def _arguments(self) -> list[_Term]:
        arguments: list[_Term] = []
        while not self._accept(")"):
            if arguments and not self._accept(","):
                raise _UnknownSyntaxError
            arguments.append(self._expression())
        return arguments


def _prefixed(operator: str, operand: _Term) -> _Term:
    text = operand.bracketed(operand.level < _PREFIX or operand.text.startswith(operator))
    if operator == "-" and operand.text.isdigit() and operand.value is not None:
        return _Term(f"-{text}", _PREFIX, value=-operand.value)
    return _Term(operator + text, _PREFIX, "!" if operator == "!" else "")


def _cast(ctype: str, operand: _Term) -> _Term:
    is_wide, value = ctype in _WIDE_TYPES, operand.value
    if ctype in _SUFFIXES and value is not None:
        limits = np.iinfo(ctype.removesuffix("_t"))
        if limits.min <= value <= limits.max:
            return _Term(f"{value}{_SUFFIXES[ctype]}", operand.level, "", is_wide, value)
    return _Term(f"({ctype}){operand.bracketed(operand.level < _PREFIX)}", _PREFIX, "", is_wide)


def _call(function: str, arguments: list[_Term]) -> _Term:
    if function == "tq_float" and (bits := arguments[0].value) is not None:
        number = np.uint32(bits).view(np.float32)
        # NumPy prints the fewest digits that read back as the same float.
        if np.isfinite(number):
            return _Term(f"{number!s}f", _PREFIX if np.signbit(number) else _POSTFIX)
    # A prototype converts each argument.
    return _Term(f"{function}({', '.join(each.untyped().text for each in arguments)})")


def _choice(condition: _Term, chosen: _Term, other: _Term) -> _Term:
    level = _LEVEL["?"]
    parts = [condition.bracketed(condition.level <= level or condition.operator in _BITWISE)]
    parts += [each.bracketed(each.level <= level) for each in (chosen, other)]
    return _Term("{} ? {} : {}".format(*parts), level, "?")


def _binary(left: _Term, operator: str, right: _Term) -> _Term:
    level = _LEVEL[operator]
    if operator in _SHIFTS:
        is_wide, right = left.is_wide, right.untyped()
    elif operator == "=":
        is_wide, right = False, right.untyped()
    else:
        is_wide = operator in _ARITHMETIC and (left.is_wide or right.is_wide)
        # C widens a signed literal to match the other operand.
        if left.is_wide and not right.text.endswith(("u", "ULL")):
            right = right.untyped()
        if right.is_wide and not left.text.endswith(("u", "ULL")):
            left = left.untyped()
    first = left.bracketed(left.level < level or _is_unclear(left.operator, operator))
    second = right.bracketed(right.level <= level or _is_unclear(right.operator, operator))
    return _Term(f"{first} {operator} {second}", level, operator, is_wide)


def _is_unclear(inner: str, outer: str) -> bool:
    """Whether readers, and -Wall, want brackets that C's precedence does not."""
    if not inner or outer == "=":
        return False
    if inner == "!":
        return outer in _BITWISE | _COMPARISONS
    return (
        bool({inner, outer} & _BITWISE)
        or {inner, outer} <= _COMPARISONS
        or (inner, outer) == ("&&", "||")
    )
