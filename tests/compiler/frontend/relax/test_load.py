"""`load`, and the way back from its module."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import ir, relax

import tvm_qwen
from command_line import CHECKPOINT, DATA, EXPORT, EXPORT_INPUTS
from hash_packages import SYMBOLIC
from slow_cases import slow_case
from tvm_qwen.compiler.extensions import Extensions
from tvm_qwen.compiler.frontend.checkpoint.checkpoint import Checkpoint
from tvm_qwen.compiler.frontend.model import import_model
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.pipeline import read

MODELS = sorted(
    [*DATA.glob("*/*/model.onnx"), *(path.parent for path in DATA.glob("*/*/config.json"))]
)
TVM_PASSES = [relax.transform.EliminateCommonSubexpr(), relax.transform.DeadCodeElimination()]


def flags_for(model):
    return {"input_shapes": SYMBOLIC} if model.parent.name.startswith(("genai", "optimum")) else {}


def operators(module):
    names = set()
    for function in module.functions.values():
        tvm_ffi.structural_walk(function, (ir.Call, lambda call: names.add(call.op.name)))
    return names


def expressions(entry):
    """Each output as a hash of all that it is computed from."""
    keys = {var: name for name, var in entry.inputs.items()}
    keys |= {var: hash(weight.load().tobytes()) for var, weight in entry.weights.items()}
    for var, (operator, arguments) in entry.nodes.items():
        keys[var] = hash((repr(operator), *map(keys.get, arguments)))
    return {name: keys[var] for name, var in entry.outputs.items()}


def places(entry):
    return [
        (repr(n.operator), entry.origins[v], str(entry.names.get(v)))
        for v, n in entry.nodes.items()
    ]


@pytest.mark.parametrize("model", MODELS, ids=lambda path: "/".join(path.parts[-3:]))
def test_every_model_is_well_formed_and_survives_tvms_passes(model):
    loaded = tvm_qwen.load(model, **flags_for(model))
    relax.analysis.well_formed(loaded.module)
    loaded.module = tvm.script.from_source(loaded.module.script())
    options = CompileOptions(**flags_for(model))
    before = import_model(model, options)
    assert list(map(places, read(model, options, Extensions()).entries)) == list(
        map(places, before.entries)
    )
    after = read(loaded, options, Extensions.of(passes=TVM_PASSES))
    assert list(map(expressions, before.entries)) == list(map(expressions, after.entries))


def test_the_module_that_a_pass_returns_is_the_one_that_is_compiled():
    seen = []

    def look(module):
        seen.append(module)
        return module

    options = CompileOptions(max_length=8)
    plain, watched = (read(CHECKPOINT, options, Extensions.of(passes=p)) for p in ([], [look]))
    assert tvm_ffi.structural_equal(plain.module, seen[0])
    assert watched.resized(CompileOptions(max_length=4)).extras["language_model"]["max_length"] == 4
    assert len(seen) == 2


@pytest.mark.parametrize(
    ("model", "inputs", "flags"),
    [
        slow_case(EXPORT, EXPORT_INPUTS, {}),
        (DATA / "cases/scatter-mask/model.onnx", DATA / "cases/scatter-mask/inputs.npz", {}),
        (CHECKPOINT, {"input_ids": [[5, 7, 9]]}, {"numerics": "int8", "max_length": 8}),
    ],
)
def test_tvms_passes_change_no_bit(model, inputs, flags, tmp_path):
    plain = tvm_qwen.compile(model, tmp_path / "a", harts=1, **flags).package
    loaded = tvm_qwen.load(model, harts=1, **flags)
    passed = tvm_qwen.compile(loaded, tmp_path / "b", passes=TVM_PASSES).package
    first, second = (tvm_qwen.run(package, inputs).outputs for package in (plain, passed))
    assert {k: v.tobytes() for k, v in first.items()} == {k: v.tobytes() for k, v in second.items()}
    assert tvm_qwen.validate(passed, inputs, reference=model, per_layer=True).verdict == "PASS"


def test_a_model_that_tvm_has_lowered_and_fused(tmp_path):
    """Its buffers then have the weights' names, which are no identifiers."""
    steps = relax.transform
    passes = [steps.LegalizeOps(), steps.AnnotateTIROpPattern(), steps.FuseOps(), steps.FuseTIR()]
    package = tvm_qwen.compile(EXPORT, tmp_path / "p", harts=2, passes=passes).package
    result = tvm_qwen.validate(package, EXPORT_INPUTS, reference=EXPORT, per_layer=True)
    assert (result.verdict, result.not_run) == ("PASS", ())


def test_relaxs_own_operators_and_the_checkpoints_own_weights():
    model = tvm_qwen.load(CHECKPOINT)
    names = operators(model.module)
    assert {"relax.matmul", "relax.take", "relax.nn.rms_norm", "relax.permute_dims"} <= names
    ours = {name for name in names if name.startswith("tq.")}
    assert ours == {"tq.check_index", "tq.paged_attention", "tq.rope", "tq.swiglu"}
    stored = Checkpoint.open(CHECKPOINT).weights
    assert stored.keys() <= model.weights.keys()
    for key, weight in stored.items():
        np.testing.assert_array_equal(model.weights[key], weight.load())


def test_our_operators_infer_their_types():
    gate = relax.Var("gate", relax.TensorType([2, 1], "float32"))
    up = relax.Var("up", relax.TensorType([5], "float32"))
    tvm_qwen.load(CHECKPOINT)
    call = relax.BlockBuilder().normalize(ir.Call(ir.Op.get("tq.swiglu"), [gate, up]))
    assert tvm_ffi.structural_equal(call.ty, relax.TensorType([2, 5], "float32"))


def test_a_weight_that_the_user_replaces_is_compiled(tmp_path):
    model = tvm_qwen.load(EXPORT, harts=1)
    model.weights["model.norm.weight"] = 2 * model.weights["model.norm.weight"]
    package = tvm_qwen.compile(model, tmp_path / "p").package
    logits = tvm_qwen.run(package, EXPORT_INPUTS).outputs["logits"]
    expected = np.load(DATA / "onnx/expected.npz")["logits"]
    np.testing.assert_allclose(logits, 2 * expected, atol=1e-3)

    model.weights["model.norm.weight"] = np.ones(3, np.float32)
    with pytest.raises(tvm_qwen.InputError, match=r"model\.norm\.weight.*float32 \[3\]"):
        tvm_qwen.compile(model, tmp_path / "p")


def test_what_belongs_to_load_is_refused_later(tmp_path):
    model = tvm_qwen.load(CHECKPOINT, max_length=8)
    with pytest.raises(tvm_qwen.InputError, match=r"max_length.*`load`"):
        tvm_qwen.compile(model, tmp_path / "p", max_length=16)
    with pytest.raises(tvm_qwen.InputError, match="all that `load` returned"):
        tvm_qwen.compile(model.module, tmp_path / "p")


def compiled_weight(model, key):
    [entry] = read(model, CompileOptions(), Extensions()).entries
    shape = model.weights[key].shape
    [weight] = {w.stored for w in entry.weights.values() if w.stored.shape == shape}
    return weight.load()


def test_a_weight_may_be_changed_in_place():
    model, key = tvm_qwen.load(EXPORT), "lm_head.weight"
    expected = model.weights[key].copy()
    model.weights[key][:, :8] = expected[:, :8] = 0
    row = model.weights[key][3]
    model.weights["model.norm.weight"]
    row += 1
    expected[3] += 1
    np.testing.assert_array_equal(compiled_weight(model, key), expected)
    row += 1
    expected[3] += 1
    del row
    np.testing.assert_array_equal(compiled_weight(model, key), expected)
    np.testing.assert_array_equal(model.weights[key], expected)


def test_a_weight_that_is_only_read_is_not_kept():
    model = tvm_qwen.load(CHECKPOINT)
    stored = dict(model.weights.lazy)
    assert sum(array.size for array in model.weights.values())
    assert model.weights.current() == stored


def test_a_misspelt_weight_is_refused(tmp_path):
    model = tvm_qwen.load(EXPORT)
    model.weights["model.nrom.weight"] = model.weights["model.norm.weight"]
    with pytest.raises(tvm_qwen.InputError, match=r"nrom.*did you mean 'model\.norm\.weight'"):
        tvm_qwen.compile(model, tmp_path / "p")
