"""Small ONNX models written as text, and two ways to run them."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

from graphs import run_function
from tvm_qwen.compiler.frontend.onnx.importer import import_onnx
from tvm_qwen.compiler.passes.recognize import recognize

EXPORTS = Path(__file__).parents[3] / "data" / "onnx"


def port(name, array):
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element, array.shape)


def make_model(body, inputs, constants=None, outputs=None, opset=23):
    """`body` is in ONNX's own syntax. `outputs` gives types by name; by default a float `y`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} test () => () {{ {body} }}")
    graph = model.graph
    graph.input.extend(port(name, value) for name, value in inputs.items())
    for name, value in (constants or {}).items():
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    for name, dtype in (outputs or {"y": "float32"}).items():
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        graph.output.append(helper.make_tensor_value_info(name, element, None))
    return model


def imported(model):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder) / "model.onnx")
        return import_onnx(Path(folder) / "model.onnx")


def run_ours(model, inputs, **flags):
    return run_function(imported(model), inputs, **flags)


def run_reference(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def layer_counts(function):
    """How often each operator occurs once layers are recognised. A MatMul counts by its role."""
    operators = (node.operator for node in recognize(function).nodes.values())
    return Counter(getattr(operator, "role", operator.label) for operator in operators)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
