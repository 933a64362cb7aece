"""Small models, and `tvm-qwen` as a user starts it."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

DATA = Path(__file__).parent / "data"
EXPORT = DATA / "onnx" / "dynamo-eager-18" / "model.onnx"
EXPORT_INPUTS = DATA / "onnx" / "inputs.npz"
CHECKPOINT = DATA / "checkpoints" / "qwen3"
PROGRAM = [sys.executable, "-m", "tvm_qwen"]

# An input that NumPy's savez cannot take by keyword, and an output that would clear the screen.
ODD_INPUT, ODD_OUTPUT = "file", 'y:0/<b>"é|\x1b[2J.npy'


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out.count("\n") == 1
        return json.loads(self.out, parse_constant=_refuse)

    def refused(self, *words, status=2):
        """Whether it failed with just one message, which holds the words."""
        assert (self.status, self.out) == (status, "")
        message = self.err.splitlines()[-1]
        assert message.startswith("error: ")
        assert self.err.count("error: ") == 1
        assert [word for word in map(str, words) if word not in message] == [], message
        return True


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def start(*words, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*PROGRAM, *map(str, words)], text=True, **pipes | options)


def finish(process):
    out, err = process.communicate(timeout=200)
    return Outcome(process.returncode, out or "", err or "")


def save_graph(path, nodes, inputs, outputs, constants=None, **saving):
    """`inputs` and `outputs` map names to a type and a shape."""

    def ports(described):
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(t)), shape)
            for name, (t, shape) in described.items()
        ]

    weights = [numpy_helper.from_array(value, name) for name, value in (constants or {}).items()]
    graph = helper.make_graph(nodes, "test", ports(inputs), ports(outputs), weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), path, **saving)
    return path


def save_tiny(path, bias=1.0, operator="Sqrt", output=ODD_OUTPUT, rows=2, **saving):
    """sqrt(x) + bias, and an integer passed through."""
    nodes = [
        helper.make_node(operator, [ODD_INPUT], ["root"]),
        helper.make_node("Add", ["root", "bias"], [output], name="<i>add</i>"),
        helper.make_node("Identity", ["n"], ["same"]),
    ]
    inputs = {ODD_INPUT: ("float32", [rows, 3]), "n": ("int32", [2])}
    outputs = {output: ("float32", [rows, 3]), "same": ("int32", [2])}
    return save_graph(path, nodes, inputs, outputs, {"bias": np.full(3, bias, "float32")}, **saving)


def tiny_inputs(**changes):
    return {ODD_INPUT: np.float32([[0, 1, 4], [25, 9, 25]]), "n": np.int32([7, -7])} | changes


def with_weight_scaled(model, key, path, factor=1.01):
    proto = onnx.load(model)
    (tensor,) = (each for each in proto.graph.initializer if key in each.name)
    scaled = numpy_helper.to_array(tensor) * np.float32(factor)
    tensor.CopyFrom(numpy_helper.from_array(scaled, tensor.name))
    onnx.save(proto, path)
    return path
