"""All that a compile reads beside the model finds its way into the cache's key, and an export."""

import json

import pytest

import tvm_qwen
from checkpoint_files import Recorder
from command_line import ODD_OUTPUT, start, tiny_inputs
from host_tools import ZIG, make_run
from tvm_qwen.api.cache import package_for
from tvm_qwen.target.cc_options import is_harmless, options_in

pytestmark = pytest.mark.usefixtures("private_cache")

SCALING = """\
from tvm import relax

print("loading")


def scale(module):
    from helpers.factor import FACTOR

    print("scaling")
    main = module["main"]
    builder = relax.BlockBuilder()
    with builder.function("main", main.params, attrs=dict(main.attrs)):
        for block in main.body.blocks:
            with builder.dataflow():
                for binding in block.bindings:
                    builder.emit_normalized(binding)
        results = main.body.body
        first = results if isinstance(results.ty, relax.TensorType) else results[0]
        builder.emit_func_output(relax.op.multiply(first, relax.const(FACTOR, "float32")))
    return builder.get()


PASSES = [scale]
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers" / "factor.py").write_text("from number import FACTOR\n")
    (tmp_path / "number.py").write_text("FACTOR = 2\n")
    (tmp_path / "plugin.py").write_text(SCALING)
    return tmp_path / "plugin.py"


def test_a_module_that_a_plugin_imports_is_part_of_the_key(tiny, tiny_model, plugin):
    plain = tvm_qwen.run(tiny, tiny_inputs()).outputs[ODD_OUTPUT]
    for factor, compiles in ((2, 1), (2, 0), (4, 1), (2, 0)):
        plugin.with_name("number.py").write_text(f"FACTOR = {factor}\n")
        progress = Recorder()
        package = package_for(tiny_model, progress, harts=1, plugin=plugin)
        assert len(progress.notes) == compiles
        [scaled] = tvm_qwen.run(package, tiny_inputs()).outputs.values()
        assert (scaled == factor * plain).all()
    assert not list(plugin.parent.rglob("__pycache__"))


def test_what_a_plugin_prints_stays_out_of_the_json(tiny_model, plugin):
    out, err = start("inspect", tiny_model, "--plugin", plugin, "--json").communicate()
    assert json.loads(out)["kind"] == "model"
    # A busy machine adds lines of progress.
    assert [line for line in err.splitlines() if "%" not in line] == ["loading", "scaling"]


def test_a_header_of_the_users_is_part_of_the_key_and_the_export(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tvm_qwen.new_board("board")
    sdk = tmp_path / "my sdk"
    (sdk / "include").mkdir(parents=True)
    (sdk / "include" / "chip.h").write_text('#include "../name.h"\n')
    (tmp_path / "board" / "name.c").write_text(
        "#include <chip.h>\n__attribute__((used, retain)) const char name[] = NAME SUFFIX;\n"
    )
    flags = {"harts": 1, "target": "./board", "cc": "zig cc -I 'my sdk/include' '-DSUFFIX=\" $#\"'"}
    for name in ("first chip", "other chip"):
        (sdk / "name.h").write_text(f'#define NAME "{name}"\n')
        package = package_for(tiny_model, **flags)
        assert f"{name} $#".encode() in (package.path / "model.elf").read_bytes()
    assert package_for(tiny_model, **flags).path == package.path
    assert str(tmp_path) not in json.dumps(package.extras)

    sdk.rename(tmp_path / "gone")
    project = tvm_qwen.export(package, tmp_path / "project")
    assert make_run(project, ZIG)[0] == 0
    assert b"other chip $#" in (project / "build" / "model.elf").read_bytes()


@pytest.mark.parametrize(
    "option",
    [
        "-fplugin=a.so",
        "-fpass-plugin=a",
        "-wrapper sh,-c,a",
        "-B.",
        "-specs=a",
        "@a",
        "-Xclang -load",
        "-mllvm=-load=a.so",
        "-Wl,-plugin,a.so",
        "-fuse-ld=./a",
        "-fopt-info=Makefile",
        "-o Makefile",
        "-MFMakefile",
        "-I/etc",
        "-include /etc/a",
        "-include-pch a",
        "-include cc_include/../../a",
        "'-DA=\n\trm a'",
    ],
)
def test_a_package_cannot_choose_a_program_or_a_file(option):
    assert not any(map(is_harmless, options_in(f"zig cc {option}")))


def test_a_forced_include_may_be_found_along_the_search_path():
    assert all(map(is_harmless, options_in("cc -I cc_include/a -include chip/a.h -imacros b.h")))


def test_an_earlier_packages_options_are_read_from_its_command():
    assert options_in("ccache gcc -O3 -D A=1 -Xclang -foo") == ["-O3", "-DA=1", "-Xclang -foo"]
