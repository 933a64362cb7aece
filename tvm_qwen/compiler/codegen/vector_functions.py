"""The vector forms of the runtime's scalar functions, as crt_runtime/include/tq_vector/ has them.

The headers are the only list, so a new form is one C function.
"""

import functools
import re
from typing import NamedTuple

from tvm_qwen.system import resources

_PROTOTYPE = re.compile(r"(?m)^TQ_INLINE\s+(\w+)\s+(tq_\w+_(?:v|vx|fold))\(([^)]*),\s*size_t vl\)")
_SCALARS = {"float": "float32", "double": "float64", "vbool16_t": "bool"}


class Parameter(NamedTuple):
    dtype: str
    is_vector: bool


@functools.cache
def vector_functions() -> dict[str, list[Parameter]]:
    """The parameters of each, but for the last, which is the number of lanes."""
    headers = sorted((resources.folder("crt_runtime") / "include" / "tq_vector").glob("*.h"))
    return {
        name: [_parameter(each.split()[-2]) for each in parameters.split(",")]
        for header in headers
        for _, name, parameters in _PROTOTYPE.findall(header.read_text())
    }


def _parameter(ctype: str) -> Parameter:
    return Parameter(_SCALARS.get(ctype) or re.sub(r"^v|(m\d)?_t$", "", ctype), ctype[0] == "v")
