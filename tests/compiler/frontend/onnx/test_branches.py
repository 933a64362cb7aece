"""`If`, with a condition that only the run knows."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_graphs import imported, layer_counts, make_model, normal, run_reference

from graphs import booted, forward
from tvm_qwen.compiler.frontend.onnx.importer import import_onnx
from tvm_qwen.runner.faults import GuestError
from tvm_qwen.runner.guest import Guest
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import Silent

YES, NO = np.array(True), np.array(False)


def if_(results, condition, then, otherwise):
    """Each branch is its nodes, and gives the result of the last."""

    def branch(nodes):
        return f"g () => ({nodes[-1].partition(' =')[0]}) {{ {' '.join(nodes)} }}"

    return (
        f"{results} = If<then_branch={branch(then)}, else_branch={branch(otherwise)}>({condition})"
    )


def test_one_package_takes_every_way_through_nested_branches():
    inner = if_("inner", "d", ["p = MatMul(near, w)"], ["q = Add(near, outer)"])
    body = "outer = Exp(x) " + if_("y", "c", ["near = Neg(x)", inner], ["r = MatMul(outer, w)"])
    inputs = {"x": normal(0, 2, 3), "c": YES[None], "d": YES}
    model = make_model(body, inputs, {"w": normal(1, 3, 3)})
    with booted(imported(model)) as guest:
        for c, d in itertools.product([YES, NO], repeat=2):
            inputs |= {"c": c[None], "d": d}
            expected = run_reference(model, inputs)["y"]
            np.testing.assert_allclose(forward(guest, inputs)["y"], expected, 0, 1e-5)


FAULTS = {
    "index 7": ["t = Gather(x, far)"],
    "index 9": ["t = Gather(w, nine)"],
    "index 8": ["t = ScatterElements(x, places, x)"],
    "by zero": ["n = Div(far, zero)", "m = Mod(n, none)", "f = Cast<to=1>(m)", "t = Add(x, f)"],
    "non-finite": ["l = Log(x)", "s = Softmax(l)", "u = MatMul(s, w)", "t = MatMul(u, l)"],
}


@pytest.mark.parametrize("numerics", ["fixed", "fp32"])
def test_a_fault_stops_the_run_only_in_the_branch_that_is_taken(numerics):
    x = np.float32([[-1, 2], [3, 4]])
    inputs = {"x": x, "far": np.array([7, 0]), "zero": np.array(0), "way": np.array(-1)}
    inputs |= {"places": np.array([[8, 0], [1, 1]]), "allowed": YES}
    constants = {"w": x, "nine": [9, 0], "none": 0} | {f"k{n}": n for n in range(len(FAULTS))}
    nodes = ["v0 = Neg(x)"]
    for n, fault in enumerate(FAULTS.values()):
        nodes += [f"c{n} = Equal(way, k{n})", if_(f"v{n + 1}", f"c{n}", fault, [f"o = Neg(v{n})"])]
    body = if_("y", "allowed", nodes, ["z = Abs(x)"])
    with booted(imported(make_model(body, inputs, constants)), numerics=numerics) as guest:
        np.testing.assert_equal(forward(guest, inputs)["y"], x)
        for way, message in enumerate(FAULTS):
            chosen = inputs | {"way": np.array(way)}
            np.testing.assert_equal(forward(guest, chosen | {"allowed": NO})["y"], np.abs(x))
            with Guest(guest.package) as other, pytest.raises(GuestError, match=message):
                forward(other, chosen)


def test_attention_in_a_branch_is_recognised():
    inputs = {"q": normal(0, 1, 4, 3, 8), "k": normal(1, 1, 2, 3, 8), "c": YES}
    body = if_("y", "c", ["a = Attention<is_causal=1>(q, k, k)"], ["b = Neg(q)"])
    found = layer_counts(imported(make_model(body, inputs)))
    assert (found["scores"], found["mixing"], found["broadcast_to"]) == (1, 1, 0)


class Notes(Silent):
    def __init__(self):
        self.notes = []

    def note(self, message):
        self.notes.append(message)


def decoder(first_step, declared):
    body = "[merged] " + if_("y", "c", ["all = Concat<axis=0>(past, x)"], [first_step])
    model = make_model(body, {"x": normal(0, 1, 3), "c": YES})
    model.graph.input.append(helper.make_tensor_value_info("past", TensorProto.FLOAT, ["n", 3]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, declared))
    return model


@pytest.mark.parametrize(
    ("first_step", "declared", "reason"),
    [("a = MatMul(x, past)", None, "cannot be multiplied"), ("a = Neg(x)", ["n + 1", 3], "shapes")],
)
def test_a_branch_that_the_shapes_rule_out_is_named(tmp_path, first_step, declared, reason):
    onnx.save(decoder(first_step, declared), tmp_path / "model.onnx")
    function = import_onnx(tmp_path / "model.onnx", {"past": (2, 3)}, progress := Notes())
    [note] = progress.notes
    assert "'merged' takes its else_branch" in note
    assert reason in note
    inputs = {"x": normal(0, 1, 3), "past": normal(1, 2, 3), "c": YES}
    with booted(function) as guest:
        np.testing.assert_equal(forward(guest, inputs)["y"], [*inputs["past"], *inputs["x"]])
        with pytest.raises(GuestError, match="merged, whose else_branch this package leaves out"):
            forward(guest, inputs | {"c": NO})


@pytest.mark.parametrize(
    ("then", "otherwise", "message"),
    [
        ("a = Neg(x)", "b = Transpose(x)", r"If node 'y'.*shapes \[2, 3\] and \[3, 2\]"),
        ("a = MatMul(x, x)", "b = MatMul(x, x)", "cannot be multiplied"),
        ("a = Neg(x)", "b = Softmax<temperature=2.0>(x)", "attribute 'temperature'"),
    ],
)
def test_branches_that_no_package_can_hold_are_refused(then, otherwise, message):
    with pytest.raises(InputError, match=message):
        imported(make_model(if_("y", "c", [then], [otherwise]), {"x": normal(0, 2, 3), "c": YES}))
