"""Wraps and indents C with clang-format."""

import json
import subprocess

import clang_format

from tvm_qwen.compiler.codegen.c_text import COLUMNS
from tvm_qwen.system.errors import TvmQwenError
from tvm_qwen.system.process import describe_exit, supervised

# Given whole on the command line, so that no .clang-format is looked for.
_STYLE = {
    "BasedOnStyle": "LLVM",
    "ColumnLimit": COLUMNS,
    "AllowShortFunctionsOnASingleLine": "None",
    "ReflowComments": "Never",
    "SortIncludes": "Never",
}


def laid_out(source: str) -> str:
    command = [clang_format.get_executable("clang-format"), f"--style={json.dumps(_STYLE)}"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    try:
        with supervised(command, **pipes) as formatter:
            text, errors = formatter.communicate(source.encode())
    except OSError as error:
        raise TvmQwenError(f"cannot run clang-format: {error.strerror}") from None
    if formatter.returncode:
        how = describe_exit(formatter.returncode)
        raise TvmQwenError(f"clang-format {how}:\n{errors.decode(errors='replace')}")
    return text.decode()
