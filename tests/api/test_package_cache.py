import os
import shutil
import tempfile

import pytest

import tvm_qwen
from command_line import CHECKPOINT, ODD_OUTPUT, finish, save_tiny, start, tiny_inputs
from tvm_qwen.api import cache
from tvm_qwen.compiler.frontend import hashes as content_hashes
from tvm_qwen.package.checksum import checksum
from tvm_qwen.system import user_cache


def first_output(package):
    return tvm_qwen.run(package, tiny_inputs()).outputs[ODD_OUTPUT][0, 0]


def test_the_key_is_content_and_flags(tmp_path):
    saving = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    (tmp_path / "a").mkdir()
    model = save_tiny(tmp_path / "a" / "m.onnx", bias=5, **saving)
    package = cache.package_for(model, harts=1)
    built = (package.path / "model.elf").stat().st_mtime_ns

    copy = shutil.copytree(tmp_path / "a", tmp_path / "b") / "m.onnx"
    assert cache.package_for(copy, harts=1, numerics="fixed").path == package.path
    assert (package.path / "model.elf").stat().st_mtime_ns == built
    assert cache.package_for(copy, harts=2).harts == 2

    (tmp_path / "b" / "m.data").write_bytes(bytes(12))
    assert (first_output(package), first_output(cache.package_for(copy, harts=1))) == (5, 0)


def test_a_large_file_is_hashed_once_until_it_changes(tmp_path, monkeypatch):
    folder, hashed = shutil.copytree(CHECKPOINT, tmp_path / "model"), []

    def counting(path):
        hashed.append(path.name)
        return checksum(path)

    monkeypatch.setattr(content_hashes, "_REMEMBER_FROM_BYTES", 100_000)
    monkeypatch.setattr(content_hashes, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr(content_hashes, "checksum", counting)
    first = content_hashes.model_hashes(folder)
    assert content_hashes.model_hashes(folder) == first
    assert hashed.count("model.safetensors") == 1

    # The same size and modification time, as `cp -p` or rsync would leave them.
    weights = folder / "model.safetensors"
    before = weights.stat()
    while weights.stat().st_ctime_ns == before.st_ctime_ns:
        weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert content_hashes.model_hashes(folder)["model.safetensors"] != first["model.safetensors"]


@pytest.mark.parametrize("name", ["model.elf", "metadata.json"])
def test_a_damaged_entry_is_compiled_again(tiny_model, name):
    (cache.package_for(tiny_model, harts=1).path / name).write_text("damaged")
    assert first_output(cache.package_for(tiny_model, harts=1)) == 1


def test_two_commands_fill_one_entry_once(tmp_path, tiny_npz):
    model = save_tiny(tmp_path / "m.onnx", bias=77)
    processes = [start("validate", model, "-i", tiny_npz) for _ in range(2)]
    outcomes = [finish(process) for process in processes]
    assert [outcome.status for outcome in outcomes] == [0, 0]
    assert sum("Compiling the model" in outcome.err for outcome in outcomes) == 1


def test_doctor_shows_and_clears_it(cli, tiny_model, tiny_npz, tmp_path):
    tvm_qwen.compile(tiny_model, tmp_path / "native", target="host")
    entry = cache.package_for(tiny_model, harts=1).path
    packages, size = cache.usage()
    assert packages >= 1
    outcome = cli("doctor", "--clear-cache", "--json")
    health = outcome.json
    assert (outcome.status, health["cache_packages"], entry.exists()) == (0, 0, False)
    assert health["cleared_bytes"] == size - health["cache_bytes"] > 0
    # The note that a host image was built here could not be made again.
    assert cli("run", tmp_path / "native", "-i", tiny_npz).status == 0


def test_a_cache_that_cannot_be_written(cli, tiny_model, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tiny_model))
    assert cli("validate", tiny_model).refused("XDG_CACHE_HOME", status=1)


def test_a_user_with_no_home_gets_a_cache_that_no_other_can_change(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tiny_model))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = user_cache.root()
    assert (folder.parent, folder.stat().st_mode & 0o777) == (tmp_path, 0o700)
    folder.chmod(0o777)
    assert user_cache.root().is_relative_to(tiny_model)
    folder.chmod(0o700)
    folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    assert user_cache.root().is_relative_to(tiny_model)
