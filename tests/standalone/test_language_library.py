import json
import shutil
import subprocess
from pathlib import Path

import pytest

import tvm_qwen
from command_line import CHECKPOINT, DATA
from host_tools import ZIG, make_run
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.package.package import Package

EMULATOR = "qemu-riscv64"
GREEDY = {"greedy": True, "max_new_tokens": 10}
DRAWN = {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 7}
DRAWN |= {"max_new_tokens": 10}


@pytest.fixture(scope="module")
def project(language, tmp_path_factory):
    output = tmp_path_factory.mktemp("library") / "project"
    return tvm_qwen.export(language, output, app="library", think=False)


def answers(package, turns, sampling, system=None):
    with tvm_qwen.chat(package, sampling, system=system, think=False) as chat:
        return [chat.ask(turn) for turn in turns]


def host_record(package, prompt, settings, system=None, stop=()):
    """What a thread of two_contexts.c should record."""
    tokenizer = Tokenizer.of(Package.open(package))
    plain = Tokenizer((CHECKPOINT / "tokenizer.json").read_text(), split_special_tokens=True)
    ids = tokenizer.encode(prompt, "")
    (completion,) = tvm_qwen.generate(package, [prompt], tvm_qwen.Sampling(**settings))
    record = [plain.encode(prompt, ""), ids, ids, tokenizer.decode(ids).encode()]
    record += [completion.token_ids] * 3
    for answer in answers(package, [prompt] * 2, tvm_qwen.Sampling(**settings, stop=stop), system):
        record += [answer.text.encode(), answer.token_ids]
    return list(map(list, record))


def test_the_example_continues_a_text_and_answers(language, project):
    sampling = tvm_qwen.Sampling(seed=0, max_new_tokens=16)
    (completion,) = tvm_qwen.generate(language, ["A compiler is"], sampling)
    (answer,) = answers(language, ["What is a compiler?"], sampling)
    command = ["make", "--silent", "run", f"CC={ZIG}"]
    output = subprocess.check_output(command, cwd=project, stdin=subprocess.DEVNULL, timeout=120)
    expected = f"A compiler is{completion.text}\n> What is a compiler?\n{answer.text}\n"
    assert output.decode(errors="replace") == expected


@pytest.mark.skipif(not shutil.which(EMULATOR), reason=f"needs {EMULATOR}")
def test_two_contexts_at_once_each_give_the_hosts_tokens(language, project, tmp_path):
    """The package is for bare metal, and the program for Linux."""
    system, prompts = " <|im_end|>é", ("Hi<|im_end|>", "你 12")
    (whole,) = answers(language, prompts[1:], tvm_qwen.Sampling(**DRAWN), system)
    stop = next(character for character in whole.text[2:] if character.isalpha())
    source, program = Path(__file__).with_name("two_contexts.c"), tmp_path / "program"
    link = [*ZIG.split(), "-target", "riscv64-linux-musl", "-Iinclude", source, "build/libmodel.a"]
    run = [EMULATOR, program, prompts[0], tmp_path / "0", prompts[1], tmp_path / "1", system, stop]
    for command in (["make", "--silent", f"CC={ZIG}"], [*link, "-o", program], run):
        subprocess.run(command, cwd=project, check=True, timeout=200)

    def record(name):
        return [list(map(int, line.split())) for line in (tmp_path / name).read_text().splitlines()]

    assert record("0") == host_record(language, prompts[0], GREEDY)
    assert record("1") == host_record(language, prompts[1], DRAWN, system, stop)


def test_another_tokenizer_leaves_generation_from_ids(cli, tmp_path):
    model, project = tmp_path / "model", tmp_path / "project"
    shutil.copytree(DATA / "cases" / "alone-llama3", model)
    definition = json.loads((model / "tokenizer.json").read_text())
    lowering = definition | {"normalizer": {"type": "Lowercase"}}
    (model / "tokenizer.json").write_text(json.dumps(lowering))
    package = tvm_qwen.compile(model, tmp_path / "package", target="host", max_length=64).package
    outcome = cli("export", package.path, "--app", "library", "--prefix", "Tiny", "-o", project)
    assert outcome.status == 0
    assert "generates from ids, but has no tokenizer or chat" in outcome.err
    assert "the normalizer Lowercase" in outcome.err
    assert "Tiny_encode" not in (project / "include" / "Tiny.h").read_text()
    sampling = tvm_qwen.Sampling(seed=0, max_new_tokens=16)
    (completion,) = tvm_qwen.generate(package, ["A compiler is"], sampling)
    assert make_run(project, "cc") == (
        0,
        f"New tokens: {' '.join(map(str, completion.token_ids))}\n",
    )
