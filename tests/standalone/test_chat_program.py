"""The exported chat where there is an operating system: one executable and one file of weights."""

import os
import pty
import re
import subprocess

import pytest

import tvm_qwen
from tvm_qwen.system import resources
from tvm_qwen.system.text import harmless

# A 1 kHz signal that restarts no system call, and whose handler sets errno, which lies behind tp.
TICKER = """
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/time.h>
#include <unistd.h>
static void tick(int number) {
  int before = errno;
  if (close(-number) != -1 || errno != EBADF) abort();
  errno = before;
}
__attribute__((constructor)) static void start_ticking(void) {
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick}, NULL);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
}
"""
TURNS = ["Hi 12", "你é\x1b"]
GREEDY = tvm_qwen.Sampling(greedy=True, max_new_tokens=8)
VLEN = 256


def built(folder, *variables, **options):
    model = resources.ROOT / "demo_model"
    options |= {"max_length": 128, "chunk_rows": 16, "harts": 1, "numerics": "int4"}
    package = tvm_qwen.compile(model, folder / "package", **options).package
    project = tvm_qwen.export(package, folder / "project", app="chat", sampling=GREEDY)
    subprocess.run(["make", "-s", "-C", project, *variables], check=True)
    return project


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return built(tmp_path_factory.mktemp("host"), "CC=zig cc", target="host")


@pytest.fixture(scope="module")
def linux(tmp_path_factory):
    folder = tmp_path_factory.mktemp("linux")
    (folder / "ticker.c").write_text(TICKER)
    return built(folder, f"LDFLAGS={folder / 'ticker.c'}", target="linux", vlen=VLEN)


def chat(project, *flags, typed="", weights=None, vlen=None):
    emulator = ["qemu-riscv64", "-cpu", f"rv64,v=true,vext_spec=v1.0,vlen={vlen}"] if vlen else []
    words = [*emulator, project / "build/chat", weights or project / "weights.bin", *flags]
    return subprocess.run(
        words, input=typed, capture_output=True, text=True, timeout=100, check=False
    )


def answers(project, sampling, turns=TURNS, **options):
    with tvm_qwen.chat(project.parent / "package", sampling, **options) as hosted:
        return [harmless(hosted.ask(turn).text) for turn in turns]


def assert_refused(run, cause):
    assert (run.returncode, run.stdout) == (1, "")
    assert re.fullmatch(f".*{cause}.*\n", run.stderr)


def test_it_chats_as_the_host_does_under_a_signal_until_its_input_ends(host, linux):
    run = chat(linux, "--threads", "3", typed="\n".join(TURNS), vlen=VLEN)
    assert (run.returncode, run.stderr) == (0, "")
    *turns, last = run.stdout.replace("\n[Cut short by --max-new-tokens.]", "").split("\n> ")[1:]
    assert [turn.partition("\n")[2] for turn in turns] == answers(host, GREEDY)
    assert last == "\n"


@pytest.mark.parametrize(
    "drawn",
    [{"temperature": 1.5, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.3}, {"top_k": 9}],
)
def test_flags_take_the_place_of_the_exported_settings(host, drawn):
    drawn = {**drawn, "seed": 2**64 - 1, "max_new_tokens": 20}
    [whole] = answers(host, tvm_qwen.Sampling(**drawn), TURNS[:1], system="Be é")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in drawn.items()]
    flags += "--prompt", TURNS[0], "--system", "Be é"
    assert chat(host, *flags).stdout == whole + "\n"
    stop = re.sub(r"\\[xu][0-9a-f]+", "", whole)[-1]  # the last character that is shown as it is
    [cut] = answers(host, tvm_qwen.Sampling(**drawn, stop=(stop,)), TURNS[:1], system="Be é")
    assert (
        chat(host, *flags, "--stop", stop, "--stop", "never").stdout == cut + "\n" != whole + "\n"
    )


def test_a_terminal_shows_a_message_once(host):
    ours, its = pty.openpty()
    os.write(ours, b"Hi 12\n\x04")
    words = [host / "build/chat", host / "weights.bin"]
    shown = subprocess.check_output(words, stdin=its, text=True, timeout=100)
    os.close(ours), os.close(its)
    assert f"\n> {answers(host, GREEDY, TURNS[:1])[0]}\n" in shown


def test_bench_prints_both_speeds(host):
    def rows(*flags):
        table = chat(host, "--bench", "--threads", "2", *flags).stdout
        return re.findall(r"\| +2 \| +5 \| +(\w+) \| +[1-9][\d.]* ± [\d.]+ \|\n", table)

    assert rows() == ["pp64", "tg64"]
    assert rows("--prompt-tokens", "127", "--max-new-tokens", "3") == ["pp127", "tg3"]


def test_help_names_every_sampling_flag(host):
    run = chat(host, "--help")
    assert run.returncode == 0
    assert all(f"  --{name.replace('_', '-')} " in run.stdout for name in vars(GREEDY))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--threads", "0"], "--threads 0: give a whole number from 1 to"),
        (["--threads", "2x"], "--threads 2x"),
        (["--seed", "-1"], "--seed -1"),
        (["--seed", "1\n2"], r"--seed 1\?2"),
        (["--seed", str(2**64)], "--seed 1844"),
        (["--temperature", "nan"], "--temperature nan"),
        (["--top-p", "1.5"], "above 0 and at most 1"),
        (["--repetition-penalty", "0"], "above 0"),
        (["--stop", ""], "--stop is empty"),
        (["--prompt", " "], "--prompt is empty"),
        (["--prompt", b"a\xff"], "not UTF-8, from its byte 2"),
        (["--prompt", "~" * 300], "does not fit in the context of 128"),
        (["--prompt"], "--prompt needs a value"),
        (["--fast"], "--fast is not a flag"),
        (["-t4"], "-t is not a flag"),
        (["Hi"], "Hi is one argument too many"),
        (["--bench", "--prompt", "Hi"], "leave out --prompt"),
        (["--bench", "--max-new-tokens", "128"], "room for 127"),
    ],
)
def test_a_bad_argument_gets_one_line(host, flags, cause):
    assert_refused(chat(host, *flags), cause)


def test_the_one_file_of_weights_ends_with_them(linux):
    weights = tvm_qwen.Package.open(linux.parent / "package").memory_map.weights
    assert [path.stat().st_size for path in linux.glob("weights*")] == [weights.end]


def test_wrong_weights_get_one_line(host, linux, tmp_path):
    sound, path = (linux / "weights.bin").read_bytes(), tmp_path / "weights.bin"
    bundle_id = bytes.fromhex(tvm_qwen.Package.open(linux.parent / "package").metadata.bundle_id)

    def changed(at):
        return sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :]

    for content, cause in (
        (sound[:-1], "truncated"),
        (b"", "truncated"),
        (changed(len(sound) // 2), "is damaged"),
        (changed(sound.index(bundle_id)), "belongs to another model"),
        ((host / "weights.bin").read_bytes(), "not this program's"),
    ):
        path.write_bytes(content)
        assert_refused(chat(linux, weights=path, vlen=VLEN), cause)


def test_the_wrong_vector_length_gets_one_line(linux):
    assert_refused(chat(linux, vlen=128), "(256.*128|128.*256)")
