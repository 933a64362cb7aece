import io
import os
import zipfile

import numpy as np
import pytest

import tvm_qwen
from command_line import CHECKPOINT, DATA, EXPORT_INPUTS, ODD_INPUT, ODD_OUTPUT, tiny_inputs
from tvm_qwen.system.arrays import read_npz, write_npz


def test_an_export_gives_what_transformers_gave(cli, exported, tmp_path):
    outcome = cli("run", exported, "-i", EXPORT_INPUTS, "-o", tmp_path / "new" / "out.npz")
    assert outcome.status == 0
    expected = np.load(DATA / "onnx" / "expected.npz")["logits"]
    np.testing.assert_allclose(np.load(tmp_path / "new" / "out.npz")["logits"], expected, atol=1e-4)


@pytest.mark.parametrize("tokens", [1, 17, 36])
def test_a_checkpoint_takes_any_length(language, tokens):
    stored = np.load(CHECKPOINT / "expected.npz")
    ids = np.concatenate([stored["prompt_ids"], stored["tokens"]])[None, :tokens]
    logits = tvm_qwen.run(language, {"input_ids": ids}).outputs["logits"]
    np.testing.assert_allclose(logits, stored["logits"][None, :tokens], atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("ids", "named"),
    [([[397]], "0 to 396"), ([[1] * 97], "--max-length"), ([[]], "empty"), ([1], "n]")],
)
def test_ids_that_a_checkpoint_cannot_take(language, ids, named):
    with pytest.raises(tvm_qwen.InputError, match=named):
        tvm_qwen.run(language, {"input_ids": ids})


def test_odd_names_survive_files_and_stay_text(cli, tiny, tiny_npz, tmp_path):
    outcome = cli("run", tiny, "-i", tiny_npz, "-o", tmp_path / "out", "--print-time")
    assert outcome.status == 0
    assert "\x1b" not in outcome.out
    assert r"\x1b[2J" in outcome.out
    assert "Time: " in outcome.out
    assert np.load(tmp_path / "out")[ODD_OUTPUT].tolist() == [[1, 2, 3], [6, 4, 6]]


def test_top_and_repeat(cli, tiny, tiny_npz):
    result = cli("run", tiny, "-i", tiny_npz, "--print-top", 9, "--repeat", 3, "--json").json
    top = [(each["index"], each["value"]) for each in result["outputs"][ODD_OUTPUT]["top"]]
    assert top == [(0, 6), (2, 6), (1, 4)]
    assert len(result["seconds_by_run"]) == 3


def test_fill_modes_make_only_what_is_missing(tiny):
    def outputs(mode):
        return tvm_qwen.run(tiny, {"n": [3, 4]}, fill_mode=mode).outputs

    assert (outputs("zeros")[ODD_OUTPUT] == 1).all()
    assert (outputs("ones")[ODD_OUTPUT] == 2).all()
    assert len(np.unique(outputs("random")[ODD_OUTPUT])) > 2
    assert outputs("random")["same"].tolist() == [3, 4]


def test_other_widths_and_orders_are_accepted(tiny):
    x = np.asfortranarray(tiny_inputs()[ODD_INPUT]).astype(">f8")
    outputs = tvm_qwen.run(tiny, {ODD_INPUT: x, "n": np.uint64([2**31 - 1, 0])}).outputs
    assert outputs["same"].tolist() == [2**31 - 1, 0]
    assert outputs[ODD_OUTPUT][1].tolist() == [6, 4, 6]


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"n": np.int32([1, 2])}, ["'file'", "--fill-mode"]),
        (tiny_inputs(m=np.int32(0)), ["no input 'm'", "'n' (int32 [2])"]),
        (tiny_inputs(n=np.int32([1])), ["'n'", "[1]", "[2]"]),
        (tiny_inputs(n=np.int64([1, 2**31])), ["2147483648", "int32"]),
        (tiny_inputs(n=np.uint32([1, 2**32 - 1])), ["4294967295", "int32"]),
        (tiny_inputs(n=np.float32([1, 2])), ["float32", "int32"]),
        (tiny_inputs(n=np.array(["1", "2"])), ["'n'", "int32"]),
        (tiny_inputs(file=np.full((2, 3), 1e300)), ["1e+300", "float32"]),
    ],
)
def test_wrong_inputs(cli, tiny, tmp_path, arrays, words):
    write_npz(tmp_path / "in.npz", arrays)
    outcome = cli("run", tiny, "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    assert outcome.refused("in.npz", *words)
    assert not (tmp_path / "out.npz").exists()


def test_pickles_are_never_loaded(cli, tiny, tmp_path):
    np.savez(tmp_path / "in.npz", n=np.array([{}, {}]))
    assert cli("run", tiny, "-i", tmp_path / "in.npz").refused("'n'", "not an array of numbers")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_any_damaged_byte_of_an_npz_is_harmless_or_refused(tmp_path, method):
    saved, array = io.BytesIO(), np.arange(6)
    with zipfile.ZipFile(saved, "w", method) as archive, archive.open("a.npy", "w") as member:
        np.save(member, array)
    for index in range(len(saved.getvalue())):
        damaged = bytearray(saved.getvalue())
        damaged[index] ^= 0x55
        (tmp_path / "in.npz").write_bytes(damaged)
        try:
            arrays = read_npz(tmp_path / "in.npz")
        except tvm_qwen.InputError:
            continue
        assert all(np.array_equal(each, array) for each in arrays.values())


def test_outputs_that_are_refused_before_the_run(cli, tiny, tiny_npz, tmp_path):
    for output, why in {
        tmp_path: "is a folder",
        tiny_npz / "out.npz": "not a folder",
        tiny_npz: "this run reads",
        tiny / "weights.bin": "this run reads",
    }.items():
        assert cli("run", tiny, "-i", tiny_npz, "-o", output).refused(why)


def test_a_link_or_a_pipe_is_written_through(tiny, tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    tvm_qwen.run(tiny, tiny_inputs(), tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600
    assert np.load(tmp_path / "real")["same"].tolist() == [7, -7]

    reader, writer = os.pipe()
    tvm_qwen.run(tiny, tiny_inputs(), f"/dev/fd/{writer}")
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        assert np.load(io.BytesIO(pipe.read()))["same"].tolist() == [7, -7]


def test_missing_qemu(cli, tiny, tiny_npz, tmp_path, monkeypatch):
    assert cli("run", tiny, "-i", tiny_npz, "--qemu", tmp_path / "none").refused("--qemu")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cli("run", tiny, "-i", tiny_npz).refused("apt install", status=1)


def test_a_model_is_not_a_package(cli, tiny_model):
    assert cli("run", tiny_model).refused("tvm-qwen compile")
