"""Files are read however they are laid out. Those that cannot be get one clear message."""

import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx_graphs import EXPORTS, imported, layer_counts, make_model, normal

from tvm_qwen.api.compile import compile as compile_model
from tvm_qwen.compiler.frontend.onnx.importer import import_onnx
from tvm_qwen.compiler.frontend.onnx.model import read_model
from tvm_qwen.compiler.frontend.onnx.modules import module_paths
from tvm_qwen.system.errors import InputError

X = {"x": normal(0, 2, 3)}
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 193072\n"


@pytest.fixture
def path(tmp_path):
    return shutil.copytree(EXPORTS / "dynamo-eager-18", tmp_path / "model") / "model.onnx"


def data_of(path):
    return path.with_name("model.onnx.data")


def cut(path):
    path.write_bytes(path.read_bytes()[:-1000])


def set_data_field(path, key, value):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == key:
            entry.value = value
    path.write_bytes(model.SerializeToString())


def weights(path):
    return [weight.load() for weight in import_onnx(path).weights.values()]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: data_of(path).unlink(), "model.onnx.data is missing"),
        (lambda path: cut(data_of(path)), "model.onnx.data is cut short.*tensor"),
        (lambda path: data_of(path).write_text(POINTER), "data is a Git LFS pointer.*git lfs pull"),
        (lambda path: path.write_text(POINTER), "onnx is a Git LFS pointer"),
        (
            lambda path: path.write_bytes(path.read_bytes().replace(b"logits", b"log\xffts")),
            "UTF-8",
        ),
        (cut, "is not an ONNX model"),
        (lambda path: path.write_bytes(b""), "is not an ONNX model"),
        (lambda path: set_data_field(path, "offset", "-4"), "offset and length"),
        (lambda path: set_data_field(path, "length", "4"), "offset and length"),
    ],
)
def test_a_damaged_file_is_named_and_leaves_no_package(path, damage, message):
    damage(path)
    with pytest.raises(InputError, match=message):
        compile_model(path, path.parent.parent / "package")
    assert [each.name for each in path.parent.parent.iterdir()] == ["model"]


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_data_outside_the_folder_is_refused(path, how):
    outside = data_of(path).rename(path.parent.parent / "other.data")
    if how == "link":
        data_of(path).symlink_to(outside)
    else:
        set_data_field(path, "location", "../other.data" if how == "relative" else str(outside))
    with pytest.raises(InputError, match="outside the model's folder"):
        read_model(path)


def test_the_links_of_a_hub_cache_work(path):
    expected, blobs = weights(path), path.parent.parent / "blobs"
    blobs.mkdir()
    for number, file in enumerate([path, data_of(path)]):
        file.rename(blobs / str(number))
        file.symlink_to(f"../blobs/{number}")
    np.testing.assert_equal(weights(path), expected)


@pytest.mark.parametrize("shared", [["model.onnx.data"], ["model.onnx"]])
def test_a_hub_cache_may_keep_a_file_among_the_blobs_that_repositories_share(path, shared):
    expected, cache = weights(path), path.parent.parent / "cache"
    repo = cache / "models--owner--model"
    snapshot = repo / "snapshots" / "0123" / "onnx"
    for folder in (snapshot, repo / "blobs", cache / "blobs" / "1a"):
        folder.mkdir(parents=True)
    for number, file in enumerate([path, data_of(path)]):
        (snapshot / file.name).symlink_to(f"../../../blobs/{number}")
        blob = file.rename(repo / "blobs" / str(number))
        if file.name in shared:
            blob.symlink_to(blob.rename(cache / "blobs" / "1a" / blob.name))
    np.testing.assert_equal(weights(snapshot / "model.onnx"), expected)

    data = data_of(snapshot / "model.onnx")
    outside = data.resolve().rename(cache / "token")
    data.unlink()
    data.symlink_to(outside)
    with pytest.raises(InputError, match="outside the model's folder"):
        read_model(snapshot / "model.onnx")


def test_data_may_lie_in_a_file_for_each_tensor(path, tmp_path):
    split = tmp_path / "split.onnx"
    options = {"all_tensors_to_one_file": False, "size_threshold": 0, "convert_attribute": True}
    onnx.save(onnx.load(path), split, save_as_external_data=True, **options)
    assert len(read_model(split).store.files) > 20
    np.testing.assert_equal(weights(split), weights(path))


def test_importing_reads_no_matrix(tmp_path):
    matrix = np.zeros((4096, 1024), np.float16)
    body = "t = Transpose(w) c = Cast<to=1>(t) y = MatMul(x, c)"
    model = make_model(body, {"x": normal(0, 1, 1024)}, {"w": matrix})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    tracemalloc.start()
    function = import_onnx(tmp_path / "model.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < matrix.nbytes / 4
    assert [weight.shape for weight in function.weights.values()] == [(1024, 4096)]


def test_reading_a_signature_needs_no_tvm():
    code = "import sys, tvm_qwen.compiler.frontend.onnx.model; sys.exit('tvm' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_one_input_fixes_a_symbol_for_all():
    model = read_model(EXPORTS / "optimum" / "model.onnx")
    shapes = model.fix_shapes({"input_ids": (2, 5), "past_key_values.0.key": (2, 2, 3, 32)})
    assert shapes["attention_mask"] == (2, 8)
    assert shapes["past_key_values.1.value"] == (2, 2, 3, 32)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (None, r'--input-shapes "input_ids:\[batch_size,sequence_length\] '),
        ({"input_ids": (1, 5)}, r'--input-shapes "attention_mask:'),
        ({"ids": (1, 5)}, "names 'ids', but the inputs .* 'input_ids'"),
        ({"input_ids": (5,)}, r"'input_ids' the shape \[5\], but the model declares"),
        ({"past_key_values.0.key": (1, 3, 0, 32)}, "but the model declares"),
    ],
)
def test_shapes_that_do_not_fix_the_inputs_are_refused(shapes, message):
    with pytest.raises(InputError, match=message):
        import_onnx(EXPORTS / "optimum" / "model.onnx", shapes)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "a = Det(x) b = Det(a) c = com.microsoft.MoE(b) y = NonZero(c)",
            r"Det \(node 'a' and 1 more\), NonZero \(node 'y'\), com.microsoft.MoE",
        ),
        ("y = Softmax<temperature=2.0>(x)", "Softmax node 'y': its attribute 'temperature'"),
        ("y = Softmax<axis=2>(x)", "no axis 2 in a tensor of rank 2"),
        ('y = Softmax<axis="last">(x)', "Softmax node 'y'"),
        ('y = LeakyRelu<alpha="small">(x)', "LeakyRelu node 'y' has an attribute"),
        ("y = Add(x)", "Add node 'y'.*missing"),
        ('y = Gather("", x)', "operand 'data' is missing"),
        ("y = Add(x, nowhere)", "reads 'nowhere', which no earlier node gives"),
        ("z = Neg(x)", "no node gives the output 'y'"),
        ("y, z = Neg(x)", "output 'z' is not supported"),
        ("y = MatMul(x, x)", r"\[2, 3\] cannot be multiplied by \[2, 3\]"),
        ("s = Softmax(huge) y = Neg(x)", "Softmax node 's': it is not defined for int64"),
        ("y = Add(x, huge)", "float32 and int64"),
        ("y = Shape(x)", "declared as float32, but is computed as int64"),
        ("d = Cast<to=11>(x) y = Cast<to=1>(d)", "DOUBLE is supported only in constants"),
        ("s = Cast<to=7>(x) y = Reshape(x, s)", "needs 's' at compile time"),
        ("y = Expand(x, huge)", "over the limit of 17,179,869,184 elements"),
        ("y = ConstantOfShape(deep)", "rank 17 is over the limit of 16"),
        ("c = ConstantOfShape(wide) y = ReduceSum(c)", "node 'c'.*constants of 8,589,934,592"),
        ("y = Range(one, many, one)", "Range node 'y'.*constants of 8,589,934,591"),
        ("c = ConstantOfShape(half) y = Concat<axis=0>(c, c, c)", "node 'y'.*of 100,663,296"),
        (
            "a = ConstantOfShape(half) b = Exp(a) c = Exp(b) s = ReduceSum(x) y = Sum(s, a, b, c)",
            "onnx: it computes constants of 100,663,296",
        ),
        ("t = Transpose(x) x = Neg(t) y = Neg(x)", "gives 'x', which is already the name of an"),
    ],
)
def test_a_bad_graph_is_refused_by_name(body, message):
    constants = {"huge": [1 << 40, 1, 1], "deep": [1] * 17, "wide": [1 << 33], "half": [1 << 25]}
    with pytest.raises(InputError, match=message):
        imported(make_model(body, X, constants | {"one": 1, "many": 1 << 33}))


def test_a_failed_constant_may_have_a_long_line_of_heirs():
    body = "v0 = Div(a, b) " + " ".join(f"v{n + 1} = Neg(v{n})" for n in range(700))
    function = imported(make_model(body, {}, {"a": [1, 2], "b": [0, 1]}, {"v700": "int64"}))
    with pytest.raises(InputError, match=r"'v0'.*division by zero"):
        function.weights[function.outputs["v700"]].load()


def test_a_tensor_called_arange_is_not_taken_for_a_range():
    constants = {"zero": 0, "three": 3, "one": 1, "arange": [10, 20, 30]}
    body = "r = Range(zero, three, one) y = Add(r, arange)"
    function = imported(make_model(body, {}, constants, {"y": "int64"}))
    assert function.weights[function.outputs["y"]].load().tolist() == [10, 21, 32]


def test_long_chains_of_large_constants_and_of_views_are_taken():
    table = normal(0, 1, 300_000)
    body = " ".join(f"c{n + 1} = Max(c{n}, c{n})" for n in range(80))
    function = imported(make_model(f"{body} y = Neg(c80)", {}, {"c0": table}))
    np.testing.assert_array_equal(function.weights[function.outputs["y"]].load(), -table)

    body = " ".join(f"t{n} = Transpose(x{n}) x{n + 1} = Reshape(t{n}, s)" for n in range(600))
    body += " a = MatMul(q, x600) p = Softmax(a) y = MatMul(p, t599)"
    model = make_model(body, {"x0": X["x"], "q": normal(0, 4, 2)}, {"s": [2, 3]})
    assert layer_counts(imported(model))["mixing"] == 1


def test_a_future_opset_is_refused():
    with pytest.raises(InputError, match="has opset 99"):
        imported(make_model("y = Neg(x)", X, opset=99))


def with_functions(depth):
    """A model that negates 2^depth times."""
    opsets = 'opset_import: ["": 21, "my": 1]'
    text = f"<ir_version: 10, {opsets}> g (float[2] x) => (float[2] y) {{ y = my.F{depth}(x) }}"
    for n in range(depth + 1):
        body = f"t = my.F{n - 1}(a) b = my.F{n - 1}(t)" if n else "b = Neg(a)"
        text += f' <domain: "my", {opsets}> F{n} (a) => (b) {{ {body} }}'
    return onnx.parser.parse_model(text)


def test_functions_are_inlined_within_the_limit_on_nodes():
    assert len(imported(with_functions(2)).nodes) == 4
    with pytest.raises(InputError, match="1,099,511,627,776 nodes, over the limit"):
        imported(with_functions(40))


def test_a_nameless_node_takes_its_module_from_its_weight():
    model = make_model("t = Transpose(w) p = MatMul(x, t) y = Neg(p)", X, {"w": X["x"]})
    model.graph.initializer[0].name = model.graph.node[0].input[0] = "model.up_proj.weight"
    assert list(module_paths(model.graph)) == ["model.up_proj", "model.up_proj", ""]
