"""An output named /dev/stdout, or any other descriptor, goes after what is there already."""

import io
import json
import os
from pathlib import Path

import numpy as np
import pytest

from command_line import finish, start
from one_matmul import save_model
from tvm_qwen.system.arrays import write_npz
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.whole_file import check_writable, write_whole


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").write_text("earlier\n")
    return tmp_path / "log"


@pytest.mark.parametrize("mode", ["a", "r+"], ids=[">>", "{ echo; run; } >"])
def test_a_trace_on_standard_output(tiny, tiny_npz, log, mode):
    with log.open(mode) as file:
        file.seek(0, os.SEEK_END)
        words = "run", tiny, "-i", tiny_npz, "--trace", "/dev/stdout", "--json"
        assert finish(start(*words, stdout=file)).status == 0
    earlier, trace, result = log.read_text().splitlines()
    assert earlier == "earlier"
    assert json.loads(trace)["traceEvents"]
    assert json.loads(result)["outputs"]


def test_tuning_records_on_standard_output(tmp_path, log):
    words = "tune", save_model(tmp_path / "m.onnx"), "-o", "/dev/stdout", "--trials", 1, "--json"
    with log.open("a") as file:
        process = start(*words, "--tasks", "all", "--tuner", "random", "--harts", 1, stdout=file)
        assert finish(process).status == 0
    earlier, *records, result = log.read_text().splitlines()
    assert (earlier, json.loads(result)["trials_measured"]) == ("earlier", 1)
    assert [json.loads(record)["kind"] for record in records] == ["trial", "best"]


@pytest.mark.parametrize("folder", ["/dev/fd", "/proc/self/fd", "/proc/thread-self/fd"])
def test_any_name_of_a_descriptor_and_a_link_to_one(log, folder):
    with log.open("a") as file:
        path, link = Path(folder, str(file.fileno())), log.with_name("link")
        link.symlink_to(path)
        write_whole(path, "one")
        write_whole(link, "two\n")
    assert log.read_text() == "earlier\none\ntwo\n"


def test_an_appended_npz_is_whole(log):
    with log.open("a") as file:
        write_npz(Path(f"/dev/fd/{file.fileno()}"), {"a": np.arange(9999), "b": np.ones(3)})
    earlier, _, archive = log.read_bytes().partition(b"\n")
    arrays = np.load(io.BytesIO(archive))
    assert (earlier, arrays["a"][-1], arrays["b"].sum()) == (b"earlier", 9998, 3)


def test_a_descriptor_for_reading_is_refused(log):
    with log.open() as file, pytest.raises(InputError, match="only for reading"):
        check_writable(Path(f"/dev/fd/{file.fileno()}"))
