"""Finds the global symbols that a file of C or assembly defines, with no compiler."""

import re

_NO_CODE = re.compile(
    r"""/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|^[ \t]*#(?:\\\n|[^\n])*""",
    re.DOTALL | re.MULTILINE,
)
_INNERMOST = re.compile(r"\([^(){}]*\)|\{[^{}]*\}")
# What is left of parentheses and braces, with all that they held.
_PARENTHESES, _BRACES = "\x01", "\x02"
_ATTRIBUTE = re.compile(rf"\b(?:__attribute__|_Alignas)\s*{_PARENTHESES}|\[[^\]]*\]")
_STATEMENT = re.compile(rf"[^;]*?(?:;|{_PARENTHESES}\s*{_BRACES})")
_DEFINED = re.compile(rf"[\w*]\s*\b(\w+)\s*(?:{_PARENTHESES}\s*{_BRACES}|[=,;])")
_NOT_GLOBAL = re.compile(
    rf"\b(?:static|typedef)\b|^\s*extern\b[^={_BRACES}]*;|^\s*struct\s+\w+\s*;"
)


def global_symbols(name: str, source: str) -> set[str]:
    """Of the file `name`. It does not see what only a macro defines."""
    code = _NO_CODE.sub(" ", source)
    if name.endswith(".S"):
        lists = re.findall(r"\.(?:globa?l|weak)\s+([\w, \t]+)", code)
        return set(re.findall(r"\w+", " ".join(lists)))
    count = 1
    while count:
        code, count = _INNERMOST.subn(lambda m: _BRACES if m[0][0] == "{" else _PARENTHESES, code)
    statements = _STATEMENT.findall(_ATTRIBUTE.sub(" ", code))
    return {
        found
        for each in statements
        if not _NOT_GLOBAL.search(each)
        for found in _DEFINED.findall(each)
    }
