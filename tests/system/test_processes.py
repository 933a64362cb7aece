"""Signals, limits and permissions, tried on a Python process of its own."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest

import hand_model
from child_processes import is_gone, script, wait_until
from tvm_qwen.package.package import Package
from tvm_qwen.runner.guest import Guest

PRELUDE = f"""
import os, sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from hand_model import *
from tvm_qwen.package.package import Package
from tvm_qwen.runner.guest import Guest
"""
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]


@contextlib.contextmanager
def python(code, *arguments):
    """Runs in a process group of its own, as a shell would run it."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, process_group=0, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wrapper(path, text):
    """A script whose last command stays its child, where a shell might have become it."""
    return script(path, f"{text}\nexit $?")


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_ends_qemu_behind_a_wrapper_and_no_other_guest(built, tmp_path, number):
    code = """
        with Guest(Package.open(sys.argv[1]), qemu=sys.argv[2]) as guest:
            print(flush=True)
            misbehave(guest, Mischief.HANG)
    """
    qemu = wrapper(tmp_path / "wrapper", 'qemu-system-riscv64 "$@"')
    with Guest(built()) as bystander, python(code, built().path, qemu) as process:
        process.stdout.readline()
        descendants = psutil.Process(process.pid).children(recursive=True)
        assert any(child.name().startswith("qemu-system") for child in descendants)
        process.send_signal(number)
        assert process.wait() == -number
        wait_until(lambda: all(map(is_gone, descendants)))
        hand_model.check_affine(bystander)


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_ends_the_compiler_and_keeps_the_old_package(
    folder, tmp_path, monkeypatch, number
):
    before, started = Package.open(folder), tmp_path / "started"
    stall = f'[ "$1" = --version ] || {{ sleep 600 & touch "{started}"; wait; }}'
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = "build(sys.argv[1], harts=2, cc=sys.argv[2])"
    with python(code, folder, wrapper(tmp_path / "compiler", stall)) as process:
        wait_until(started.exists)
        descendants = psutil.Process(process.pid).children(recursive=True)
        assert len(descendants) >= 3
        process.send_signal(number)
        assert process.wait() == -number
        wait_until(lambda: all(map(is_gone, descendants)))
    assert Package.open(folder) == before
    assert bool(list(tmp_path.glob(".*"))) == (number != signal.SIGINT)
    hand_model.build(folder)
    assert list(tmp_path.glob(".*")) == []


def test_the_terminals_ctrl_c_does_not_reach_the_guest(built):
    code = """
        with Guest(Package.open(sys.argv[1])) as guest:
            try:
                print(flush=True)
                input()
            except KeyboardInterrupt:
                check_affine(guest)
                print("still running")
    """
    with python(code, built().path) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        assert process.stdout.read() == "still running\n"


def test_a_user_who_can_write_nothing_can_run_a_package(built):
    code = """
        if os.geteuid() == 0:
            os.setgid(65534)
            os.setuid(65534)
        assert not os.access(sys.argv[1] + "/weights.bin", os.W_OK)
        with Guest(Package.open(sys.argv[1])) as guest:
            check_affine(guest)
    """
    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory() as parent:
        folder = shutil.copytree(built().path, Path(parent) / "package")
        for path in (Path(parent), *Path(parent).rglob("*")):
            path.chmod(0o555 if path.is_dir() else 0o444)
        # Python may be installed where only root can read, so a first run does the importing.
        warm_up = "with Guest(Package.open(sys.argv[1])) as guest: check_affine(guest)\n"
        with python(warm_up + textwrap.dedent(code), folder) as process:
            assert process.wait() == 0


def test_a_limit_on_file_size_is_one_message_and_loses_nothing(folder):
    code = """
        import resource
        from tvm_qwen.system.errors import TvmQwenError
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        try:
            build(sys.argv[1], harts=2)
        except TvmQwenError as error:
            print(error)
    """
    with python(code, folder) as process:
        assert process.stdout.read() == f"cannot write {folder}: File too large\n"
    assert Package.open(folder).harts == 1
    assert list(folder.parent.iterdir()) == [folder]


def test_descriptors_above_1024_work_and_none_leaks(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 2048:
        pytest.skip("the hard limit on open files is too low")
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        for _ in range(1100):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        this = psutil.Process()
        before = this.num_fds(), this.children()
        with Guest(hand_model.build(tmp_path / "package")) as guest:
            hand_model.check_affine(guest)
        assert (this.num_fds(), this.children()) == before
