"""`--target linux`, under user-mode QEMU."""

import os
import shutil
import subprocess
import time

import numpy as np
import psutil
import pytest

import tvm_qwen
from command_line import EXPORT, EXPORT_INPUTS
from exported_project import fnv_1a
from hand_model import check_affine
from host_tools import ZIG, make_run
from tvm_qwen.numerics.formats import FORMATS
from tvm_qwen.runner.guest import Guest
from tvm_qwen.schedules.tiles.registry import tiles_for
from tvm_qwen.system.errors import InputError
from tvm_qwen.target.target import Target

pytestmark = pytest.mark.skipif(not shutil.which("qemu-riscv64"), reason="needs qemu-riscv64")

VECTORS = {"mcpu": "+zba+zbb+xsmtvdot", "vlen": 256}
# The handler needs tp for errno. The timer also cuts every system call short.
ALARMS = """
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/time.h>
static void *global_pointer(void) { void *gp; __asm__ volatile("mv %0, gp" : "=r"(gp)); return gp; }
static void *first_gp;
static void on_alarm(int number) {
  int before = errno;
  *(volatile int *)&errno = number;
  if (global_pointer() != first_gp) abort();
  errno = before;
}
__attribute__((constructor)) static void start_alarms(void) {
  first_gp = global_pointer();
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm}, NULL);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
}
/* Threads inherit no mask from this, so the signal goes to those that compute. */
int pause(void) {
  sigset_t all;
  sigfillset(&all);
  return sigsuspend(&all);
}
"""


@pytest.fixture(scope="module")
def linux(tmp_path_factory):
    output = tmp_path_factory.mktemp("linux") / "p"
    return tvm_qwen.compile(EXPORT, output, target="linux", harts=2).package


def logits(package, **boot):
    entry = package.program.entries[0]
    with Guest(package, **boot) as guest, np.load(EXPORT_INPUTS) as inputs:
        for tensor in entry.inputs:
            guest.write(tensor, inputs[tensor.name])
        guest.call(entry.name)
        return guest.read(entry.outputs[0]).tobytes()


def test_it_gives_the_bits_of_bare_metal(linux, exported):
    expected = logits(tvm_qwen.Package.open(exported))
    assert logits(linux) == expected
    assert logits(linux, machine="qemu-riscv64 {elf}") == expected


def test_a_program_with_no_weights_beside_it_is_sent_them(built, tmp_path):
    package = built("linux", 2)
    far = shutil.copy(package.path / "model.elf", tmp_path)
    with Guest(package, machine=f"qemu-riscv64 {far}") as guest:
        assert guest.weight_bytes_sent
        check_affine(guest)


def test_an_exported_project_is_right_under_signals(linux, tmp_path):
    tvm_qwen.export(linux.path, tmp_path / "project")
    with (tmp_path / "project/main.c").open("a") as main:
        main.write(ALARMS)
    with Guest(linux) as guest:
        guest.call("forward")
        expected = guest.read(linux.program.entries[0].outputs[0]).tobytes()
    status, printed = make_run(tmp_path / "project", ZIG)
    assert status == 0, printed
    assert f"FNV-1a {fnv_1a(expected):08x}" in printed


@pytest.mark.parametrize("vlen", [None, 256, 1024])
def test_no_tile_takes_gp_or_tp(vlen):
    target = Target.of("linux", vlen=vlen)
    assert not any(t.takes_gp_and_tp for each in FORMATS.values() for t in tiles_for(target, each))


def test_it_is_made_for_qemu_unless_a_core_or_a_board_is_named(tmp_path):
    own = str(tvm_qwen.new_board(tmp_path / "own", "linux").path)
    targets = Target.of("linux"), Target.of("linux", mtune="spacemit-x60"), Target.of(own)
    assert [tiles_for(t, FORMATS["fixed"])[0].for_emulator for t in targets] == [True, False, False]
    assert [t.board.default_numerics(t.mtune) for t in targets] == ["fixed", "fp32", "fp32"]


@pytest.mark.parametrize(
    ("cpu", "words"),
    [
        ("v=on,vext_spec=v1.0,vlen=128", "of 256 bits, but this CPU has registers of 128 bits"),
        ("v=on,vext_spec=v1.0,vlen=256", "needs xsmtvdot, which"),
        ("v=off,zba=off,zbb=off", "needs zba, zbb, a vector unit"),
    ],
)
def test_a_cpu_that_lacks_something_gets_one_line(built, cpu, words):
    command = ["qemu-riscv64", "-cpu", f"rv64,{cpu}", built("linux", **VECTORS).path / "model.elf"]
    run = subprocess.run(command, input="", capture_output=True, text=True, timeout=60, check=False)
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (1, "", 1)
    assert words in run.stderr


def test_the_runner_has_the_matrix_unit_emulated(built):
    """The check at the start sums ones with it."""
    with Guest(built("linux", **VECTORS)) as guest:
        check_affine(guest)


@pytest.mark.parametrize("allowed", [1, 2])
def test_threads_keep_to_their_cores_and_sleep(built, allowed):
    package, before = built("linux", 2), os.sched_getaffinity(0)
    cores = set(sorted(before)[-allowed:])
    os.sched_setaffinity(0, cores)
    try:
        with Guest(package) as guest:
            check_affine(guest)
            process = psutil.Process(guest.pid)
            assert set().union(*(os.sched_getaffinity(t.id) for t in process.threads())) == cores
            start = sum(process.cpu_times()[:2])
            time.sleep(0.3)
            assert sum(process.cpu_times()[:2]) - start < 0.05
    finally:
        os.sched_setaffinity(0, before)


def test_instructions_are_counted_as_on_bare_metal(built):
    counts = []
    for package in (built("linux", 2), built()):
        with Guest(package, count_instructions=True) as guest:
            many, few = (check_affine(guest, rows).instructions for rows in (64, 2))
        counts.append(many - few)
    assert counts[0] == pytest.approx(counts[1], rel=0.1)


def test_a_strangers_program_is_not_run(built, tmp_path, monkeypatch):
    package = built("linux", 2)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(InputError, match="not compiled by this user"), Guest(package):
        pass
