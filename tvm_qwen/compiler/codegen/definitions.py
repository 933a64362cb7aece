"""A package's kernels.json: what each kernel computes, and where each call's tensors lie.

`validate --per-layer`, `inspect --estimate` and `export --kernel` read it. A run does not.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import tvm_ffi
from tvm import ir, relax
from tvm_ffi.serialization import from_json_graph_str, to_json_graph_str

from tvm_qwen.compiler.graph.function import Node, Var
from tvm_qwen.compiler.graph.operator import (
    Kind,
    Operator,
    attributes_of,
    register,
    with_attributes,
)
from tvm_qwen.compiler.graph.ops.packing import Pack
from tvm_qwen.compiler.graph.shapes import TensorType
from tvm_qwen.compiler.passes.call_list import CallList
from tvm_qwen.numerics.formats import BFLOAT, FIXED, FORMATS, FUSED, INT8
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Arena, Tensor
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.registry import import_all

DEFINITIONS = "kernels.json"
# Raised when an operator's meaning or its Relax form changes.
_FORMAT_VERSION = 3

Place = tuple[Arena, int]


@dataclass(frozen=True)
class Definitions:
    # By kernel: a Relax function of its buffers.
    functions: Mapping[str, relax.Function]
    # By entry and call: the buffers, and last the result, unless that is the first of them.
    places: Mapping[str, Sequence[Sequence[Place]]]

    @classmethod
    def of(cls, package: Package) -> Self | None:
        """None for a package from a release that wrote no such file, or only version 1 of it."""
        import_all("tvm_qwen.compiler.graph.ops")  # TVM reads only registered operators
        try:
            document = json.loads(package.read_file(DEFINITIONS) or "{}")
            if (version := document.get("format_version")) not in (2, _FORMAT_VERSION):
                return None
            functions = from_json_graph_str(json.dumps(document["relax"]))
            if version == 2:
                functions = _from_version_2(functions)
            places = {
                entry: [[(arena, offset) for arena, offset in call] for call in calls]
                for entry, calls in document["places"].items()
            }
            return cls(dict(zip(document["kernels"], functions, strict=True)), places)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            raise InputError(f"{package.path / DEFINITIONS} is damaged; compile again") from None

    @classmethod
    def needed_by(cls, flag: str, package: Package) -> Self:
        if definitions := cls.of(package):
            return definitions
        raise InputError(
            f"{flag} needs the definitions of the kernels, which {package.path} lacks since an "
            "earlier release wrote it; compile the model again"
        )

    @classmethod
    def planned(cls, calls: CallList, weight_offsets: Sequence[int]) -> Self:
        def place(tensor: Tensor) -> Place:
            is_weight = tensor.arena == "weights"
            return tensor.arena, weight_offsets[tensor.offset] if is_weight else tensor.offset

        places = {
            entry: [list(map(place, tensors)) for tensors in each]
            for entry, each in calls.arguments.items()
        }
        return cls({kernel.name: kernel.definition for kernel in calls.kernels}, places)


def encode_definitions(calls: CallList, weight_offsets: Sequence[int]) -> bytes:
    definitions = Definitions.planned(calls, weight_offsets)
    document = {
        "format_version": _FORMAT_VERSION,
        "kernels": list(definitions.functions),
        "places": definitions.places,
        "relax": json.loads(to_json_graph_str(list(definitions.functions.values()))),
    }
    return json.dumps(document, separators=(",", ":")).encode()


def steps_of(function: relax.Function) -> dict[Var, Node]:
    """The calls in a kernel's definition, in order."""
    bindings = (binding for block in function.body.blocks for binding in block.bindings)
    return {each.var: Node.of(each.value) for each in bindings if isinstance(each.value, ir.Call)}


def source_of(var: Var, steps: Mapping[Var, Node]) -> Var:
    """What `var` is a view of, or else itself."""
    while var in steps and steps[var].operator.kind is Kind.VIEW:
        (var,) = steps[var].arguments
    return var


# An earlier kernels.json's operators are read as today's, so that stored packages open whole.


def _pack(call: ir.Call) -> Operator:
    """It knew only its cell and its lines. Any packing that gives those will do."""
    fields, (x, *shifts) = attributes_of(call), call.args
    plain = Packing.of_depth(FIXED if shifts else FUSED, fields["cell"])
    packings, depth = (plain, *map(Packing.usual, (BFLOAT, INT8))), TensorType.of(x).shape[-1]
    packing = next(each for each in packings if each.lhs_lines(depth) == fields["lines"])
    return Pack(packing, "lhs", fields["panel"])


def _pack_groups(call: ir.Call) -> Operator:
    fields = attributes_of(call)
    return Pack(Packing.usual(FORMATS[fields["numerics"]]), "lhs", fields["panel"])


_REPLACED: dict[str, Callable[[ir.Call], Operator]] = {
    "tq.pack": _pack,
    "tq.pack_groups": _pack_groups,
}
for name, decode in _REPLACED.items():
    register(name, decode)


def _from_version_2(functions: Any) -> Any:
    """There a format had one layout, and an operator named only the format, as `numerics`."""

    def migrated(call: ir.Call) -> ir.Call:
        if call.op.name in _REPLACED:
            return _REPLACED[call.op.name](call).to_relax(call.args, TensorType.of(call))
        if not call.op.name.startswith("tq.") or "numerics" not in (fields := attributes_of(call)):
            return call
        if call.op.name == "tq.attention":  # whose scale was always the usual one
            fields["scale"] = fields["head_dim"] ** -0.5
        return with_attributes(
            call, {"packing": Packing.usual(FORMATS[fields.pop("numerics")]), **fields}
        )

    return tvm_ffi.structural_map(functions, (ir.Call, migrated))
