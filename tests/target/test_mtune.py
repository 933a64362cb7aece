"""--mtune names the core to schedule for, and adds no extension."""

import dataclasses
import json

import pytest

import tvm_qwen
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.recorded import Recorded, shipped_files
from tvm_qwen.compiler.records import Record, TargetName, append_records, read_records
from tvm_qwen.numerics.formats import FORMATS
from tvm_qwen.schedules.choices import MatmulKey, Planner, RowKey
from tvm_qwen.schedules.tiles.registry import tiles_for
from tvm_qwen.schedules.trace import Trace
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import SILENT
from tvm_qwen.target.target import Target

X60 = "spacemit-x60"


def board_with(folder, line, **more):
    toml = tvm_qwen.new_board(folder, **more).path / "board.toml"
    toml.write_text(f"{line}\n{toml.read_text()}")
    return str(folder)


def test_the_core_is_the_flags_then_the_boards_then_that_of_mcpu(tmp_path):
    board = board_with(tmp_path / "chip", 'mtune = "rocket-rv64"')
    assert Target.of().mtune is None
    assert Target.of(mcpu="sifive-u74+zbb").mtune == "sifive-u74"
    assert Target.of(board, mcpu="sifive-u74").mtune == "rocket-rv64"
    assert Target.of(board, mtune="spacemit_x60").mtune == X60


def test_a_core_changes_the_order_of_instructions_and_adds_no_extension(tmp_path):
    (source := tmp_path / "f.c").write_text(
        "void f(float *restrict y, float *x, long *n) {\n"
        "  y[0] = x[0] * x[1] + n[n[0]], y[1] = x[2] / x[3] + x[4], y[2] = n[1] * n[2] + x[5];\n}"
    )
    plain, tuned = (
        CompileOptions(mtune=core).resolve_toolchain().assembly(source) for core in (None, X60)
    )
    assert plain != tuned
    assert next(line for line in plain.splitlines() if "rv64i" in line) in tuned
    assert Target.of(mtune=X60).features == Target.of().features


def test_a_core_turns_off_what_suits_only_an_emulator(tmp_path):
    target = Target.of(mtune=X60, vlen=1024)
    assert not any(t.for_emulator for each in FORMATS.values() for t in tiles_for(target, each))
    assert CompileOptions(mtune=X60).flags["numerics"] == "fp32"
    assert CompileOptions(mcpu="sifive-u74").flags["numerics"] == "fixed"
    with_tile = board_with(tmp_path / "chip", "", tiles=["fixed:2x2"])
    assert CompileOptions(target=with_tile, mtune=X60).flags["numerics"] == "fixed"


@pytest.mark.parametrize(("core", "columns"), [(X60, 32), ("tt-ascalon-d8", 32), (None, 64)])
def test_a_core_has_its_own_float_tile_for_decoding(core, columns):
    keys = [MatmulKey("fp32", 1, rows, 3072, 1024, constant_rhs=True) for rows in (1, 64)]
    decode, prefill = Planner(Target.of(mtune=core, vlen=256)).matmuls(keys)
    assert (decode.tile_columns, prefill.tile_columns) == (columns, 32)


def test_an_unknown_core_gets_one_line_with_the_nearest_name_first(tmp_path):
    with pytest.raises(InputError, match=r"^--mtune spacemit-x6: .* from spacemit-x60, [^\n]*$"):
        Target.of(mtune="spacemit-x6")
    with pytest.raises(InputError, match="choose from spacemit-x60, "):
        Target.of(mtune="X60")
    with pytest.raises(InputError, match=r"board\.toml: mtune rocket: no such core"):
        Target.of(board_with(tmp_path / "chip", 'mtune = "rocket"'))
    with pytest.raises(InputError, match="is for RISC-V boards"):
        Target.of("host", mtune=X60)


def test_records_are_kept_by_core_and_older_ones_serve_any(tmp_path):
    key, trace = RowKey("rms_norm", 4, 64), Trace().deciding({"rows_per_task": 2})
    record = Record("best", TargetName.of(Target.of(mtune=X60)), "time", key, trace, 1, 0.5)

    def cores_served(path):
        cores = (None, X60, "rocket-rv64")
        return [core for core in cores if Recorded(Target.of(mtune=core), path).choice(key)]

    append_records(tmp_path / "x60", [record])
    assert cores_served(tmp_path / "x60") == [X60]
    generic = dataclasses.replace(record, target=TargetName.of(Target.of()))
    append_records(tmp_path / "generic", [generic])
    assert cores_served(tmp_path / "generic") == [None]
    old = json.loads(record.encode()) | {"format_version": 2}
    del old["target"]["mtune"]
    (tmp_path / "old").write_text(json.dumps(old))
    assert cores_served(tmp_path / "old") == [None, X60, "rocket-rv64"]


def test_records_that_were_shipped_for_qemus_time_serve_no_core():
    key = read_records(shipped_files()[0], SILENT)[0].key
    assert Recorded(Target.of()).choice(key)
    assert not Recorded(Target.of(mtune=X60)).choice(key)
