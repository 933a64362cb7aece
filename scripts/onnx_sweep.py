"""Runs seeded nodes of the operators on images, with random attributes, against ONNX Runtime.

TVM's importer lowers most of these, and ONNX's node cases try too few of their attributes. Each
node must end as right, or as refused with a message. Exits 1 if any is wrong or crashes.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from onnx_node_cases import Case, run_cases
from tvm_qwen.system.arrays import Array

# The operands, of which None is an omitted one, and the attributes.
Draw = tuple[Sequence[Array | None], dict[str, Any]]
_EQUATIONS = (
    "ij,jk->ik bij,bjk bhqd,bhkd->bhqk ...ij,...jk ...i,j...->j... ii ii->i ...ii->...i i,j ij->"
    " iA,Aj,jb ij,ij,ij->j Ba i,i ijk->kji ,ij ...,..."
)


class Dice:
    def __init__(self, *seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def pick(self, *choices: Any) -> Any:
        return choices[self._rng.integers(len(choices))]

    def ints(self, count: int, low: int, high: int) -> list[int]:
        return [int(n) for n in self._rng.integers(low, high + 1, count)]

    def normal(self, *shape: int) -> Array:
        return self._rng.standard_normal(shape, np.float32)

    def image(self, channels: int = 0) -> Array:
        extents = self.ints(self.pick(1, 2, 2, 3), 1, 8)
        return self.normal(self.pick(1, 2), channels or self.pick(1, 2, 5), *extents)

    def some(self, **attributes: Any) -> dict[str, Any]:
        """The others are left to their defaults."""
        return {name: value for name, value in attributes.items() if self.pick(0, 1, 1)}

    def window(self, count: int, most_pad: int) -> dict[str, Any]:
        auto_pad = self.pick("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        pads = {"pads": self.ints(2 * count, 0, most_pad)}
        steps = self.some(strides=self.ints(count, 1, 3), dilations=self.ints(count, 1, 2))
        return {**steps, **self.pick(pads, pads, {"auto_pad": auto_pad})}


def _conv(d: Dice, *, transposed: bool = False) -> Draw:
    group, inputs, outputs = d.ints(3, 1, 3)
    x = d.image(group * inputs)
    count = x.ndim - 2
    kernel = d.ints(count, 1, 4)
    attributes: dict[str, Any] = d.window(count, 3) | d.some(kernel_shape=kernel) | {"group": group}
    channels = (group * inputs, outputs) if transposed else (group * outputs, inputs)
    if transposed:
        strides = attributes.get("strides", [1] * count)
        shape = [n * s + d.pick(-1, 0, 1) for n, s in zip(x.shape[2:], strides, strict=True)]
        attributes |= d.some(output_padding=[d.pick(*range(s)) for s in strides])
        attributes |= d.pick({}, {}, {"output_shape": shape})
    return [x, d.normal(*channels, *kernel), *d.pick([], [d.normal(group * outputs)])], attributes


def _pool(d: Dice, **choices: Sequence[int]) -> Draw:
    x = d.image()
    kernel = d.ints(x.ndim - 2, 1, 4)
    chosen = {name: d.pick(*each) for name, each in {"ceil_mode": (0, 1), **choices}.items()}
    return [x], {"kernel_shape": kernel} | d.window(len(kernel), min(kernel) - 1) | chosen


def _norm(d: Dice, vectors: int, **attributes: int) -> Draw:
    x = d.image(6) + d.pick(0, 3)
    operands = [x, *(np.abs(d.normal(6)) for _ in range(vectors))]
    return operands, attributes | {"epsilon": d.pick(0.01, 0.5)}


def _resize(d: Dice) -> Draw:
    x = d.image()
    count = x.ndim - 2
    scales = np.array(
        [1, 1, *(d.pick(0.5, 0.6, 1, 1.1, 1.5, 1.7, 2, 3) for _ in range(count))], "f"
    )
    sizes = np.array([*x.shape[:2], *d.ints(count, 1, 14)])
    places = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"
    attributes = d.some(
        mode=d.pick("nearest", "linear", "cubic"),
        coordinate_transformation_mode=d.pick(*places.split()),
        nearest_mode=d.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        cubic_coeff_a=-0.5,
        exclude_outside=d.pick(0, 0, 1),
    )
    return [x, None, *d.pick([scales], [None, sizes])], attributes


def _einsum(d: Dice) -> Draw:
    equation = d.pick(*_EQUATIONS.split())
    terms = equation.partition("->")[0].replace("...", d.pick("", "x", "xy")).split(",")
    extents = {label: d.pick(1, 2, 3, 5) for label in "".join(terms)}
    shapes = ([d.pick(1, extents[c]) if c in "xy" else extents[c] for c in t] for t in terms)
    return [d.normal(*shape) for shape in shapes], {"equation": equation}


def _blocks(d: Dice, channels: int, side: int, **attributes: str) -> Draw:
    size, (n, c, h, w) = d.pick(1, 2, 3), d.ints(4, 1, 3)
    x = d.normal(n, c * size**channels, h * size**side, w * size**side)
    return [x], {"blocksize": size, **attributes}


DRAWS: dict[str, Callable[[Dice], Draw]] = {
    "Conv": _conv,
    "ConvTranspose": partial(_conv, transposed=True),
    "MaxPool": partial(_pool, storage_order=(0, 1)),
    "AveragePool": partial(_pool, count_include_pad=(0, 1)),
    "LpPool": partial(_pool, p=(1, 2, 3)),
    "GlobalAveragePool": lambda d: ([d.image()], {}),
    "GlobalMaxPool": lambda d: ([d.image()], {}),
    "GlobalLpPool": lambda d: ([d.image()], d.some(p=d.pick(1, 3))),
    "BatchNormalization": partial(_norm, vectors=4),
    "InstanceNormalization": partial(_norm, vectors=2),
    "GroupNormalization": lambda d: _norm(d, 2, num_groups=d.pick(1, 2, 3, 6)),
    "LRN": lambda d: (
        [d.normal(*d.ints(4, 1, 6))],
        {"size": d.pick(1, 3, 5)} | d.some(alpha=0.7, beta=0.4, bias=2.0),
    ),
    "DepthToSpace": lambda d: _blocks(d, 2, 0, **d.some(mode=d.pick("DCR", "CRD"))),
    "SpaceToDepth": partial(_blocks, channels=0, side=1),
    "Resize": _resize,
    "Einsum": _einsum,
    "Hardmax": lambda d: ([d.image().round()], d.some(axis=d.pick(0, 1, -2))),
    "Shrink": lambda d: ([d.image()], d.some(bias=0.25, lambd=1.0)),
}


def drawn_cases(operator: str, count: int, seed: int = 0) -> Iterator[Case]:
    """Nodes that ONNX Runtime refuses are drawn again."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    dice, found = Dice(seed, *operator.encode()), 0
    while found < count:
        operands, attributes = DRAWS[operator](dice)
        model, inputs = _model(operator, operands, attributes)
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), options)
            (expected,) = session.run(None, inputs)
        except Exception:  # noqa: BLE001 (its errors have no common class)
            continue
        found += 1
        yield Case(f"{operator}_{found}", model, inputs, {"y": expected}, rtol=1e-5, atol=1e-5)


def _model(
    operator: str, operands: Sequence[Array | None], attributes: dict[str, Any]
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The first operand is an input, and the others are constants."""
    names = ["" if value is None else f"x{n}" for n, value in enumerate(operands)]
    (name, x), *constants = ((n, v) for n, v in zip(names, operands, strict=True) if v is not None)
    graph = helper.make_graph(
        [helper.make_node(operator, names, ["y"], **attributes)],
        operator,
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in constants],
    )
    opsets = [helper.make_opsetid("", 21)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), {name: x}


def described(case: Case) -> str:
    graph = case.model.graph
    shapes = [x.shape for x in case.inputs.values()]
    given = [numpy_helper.to_array(tensor) for tensor in graph.initializer]
    constants = [
        x.tolist() if x.ndim == 1 and case.operator == "Resize" else x.shape for x in given
    ]
    return f"{helper.printable_node(graph.node[0])} on {shapes + constants}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=DRAWS)
    parser.add_argument("--target", default="qemu-virt")
    parser.add_argument("--count", type=int, default=100, help="nodes of each operator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--refusals", action="store_true", help="print them too")
    arguments = parser.parse_args()
    failures = 0
    for operator in arguments.operators:
        cases = list(drawn_cases(operator, arguments.count, arguments.seed))
        outcomes = list(run_cases(cases, as_constants=False, target=arguments.target))
        for outcome in outcomes:
            failed = outcome.verdict in ("wrong", "crashed")
            failures += failed
            if failed or (arguments.refusals and outcome.verdict == "refused"):
                print(outcome.verdict, described(outcome.case), outcome.detail[-200:])
        print(operator, dict(Counter(outcome.verdict for outcome in outcomes)), flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
