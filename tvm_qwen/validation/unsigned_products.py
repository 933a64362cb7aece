"""Makes ONNX Runtime's integer matrix products exact on every CPU.

On x86 without VNNI it adds pairs of products with a signed byte in 16 bits, which saturate. Its
sums of unsigned bytes are exact, and moving codes and zero point up by 128 changes no value.
"""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tvm_qwen.compiler.frontend.onnx.model import graphs

# Where each operator has its codes, each with its zero point. None stands for the result.
_CODES: dict[str, list[tuple[int | None, int]]] = {
    "DynamicQuantizeMatMul": [(1, 3)],
    "MatMulInteger": [(0, 2), (1, 3)],
    "MatMulIntegerToFloat": [(0, 4), (1, 5)],
    "QAttention": [(0, 6), (1, 7)],
    "QGemm": [(0, 2), (3, 5), (None, 8)],
    "QLinearMatMul": [(0, 2), (3, 5), (None, 7)],
}


def make_products_unsigned(main: onnx.GraphProto) -> None:
    names = (f"unsigned#{n}" for n in itertools.count())
    types = dict(pair for graph in graphs(main) for pair in _declared_types(graph))
    # Branches come first, since rebuilding a graph copies those within it.
    for graph in reversed(list(graphs(main))):
        if any(node.op_type in _CODES for node in graph.node):
            nodes = [new for node in graph.node for new in _unsigned(node, types, names)]
            del graph.node[:]
            graph.node.extend(nodes)


def _declared_types(graph: onnx.GraphProto) -> Iterator[tuple[str, int]]:
    yield from ((value.name, value.type.tensor_type.elem_type) for value in graph.input)
    yield from ((tensor.name, tensor.data_type) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant":
            yield from ((node.output[0], attribute.t.data_type) for attribute in node.attribute)


def _unsigned(
    node: onnx.NodeProto, types: Mapping[str, int], names: Iterator[str]
) -> list[onnx.NodeProto]:
    before, after = [], []
    for codes, zero in _CODES.get(node.op_type, ()):
        given = [i for i in (codes, zero) if i is not None and any(node.input[i : i + 1])]
        if all(types.get(node.input[i]) != TensorProto.INT8 for i in given):
            continue
        for i in given:
            signed, node.input[i] = node.input[i], next(names)
            before += _moved(signed, node.input[i], 128, TensorProto.UINT8)
        if zero not in given:
            node.input.extend([""] * (zero + 1 - len(node.input)))
            node.input[zero] = next(names)
            before.append(_constant(node.input[zero], np.uint8(128)))
        if codes is None:
            signed, node.output[0] = node.output[0], next(names)
            after = _moved(node.output[0], signed, -128, TensorProto.INT8)
    return [*before, node, *after]


def _moved(source: str, target: str, by: int, to: int) -> list[onnx.NodeProto]:
    wide, step, total = (f"{target}#{part}" for part in ("wide", "step", "total"))
    return [
        helper.make_node("Cast", [source], [wide], to=TensorProto.INT32),
        _constant(step, np.int32(by)),
        helper.make_node("Add", [wide, step], [total]),
        helper.make_node("Cast", [total], [target], to=to),
    ]


def _constant(name: str, value: np.generic) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))
