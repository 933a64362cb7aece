import re
import shutil

import pytest

import tvm_qwen
from exported_project import replies
from host_tools import GCC
from tvm_qwen.system import resources
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.text import harmless

SYSTEM = 'a"\\??/*/<|im_end|>\n'
TURNS = ["Hi 12", "你é\x1b", "a</think>"]


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    output = tmp_path_factory.mktemp("chat") / "package"
    model = resources.ROOT / "demo_model"
    return tvm_qwen.compile(model, output, max_length=192, chunk_rows=16, harts=2).package


def hosted(package, sampling, **options):
    with tvm_qwen.chat(package, sampling, **options) as chat:
        return [chat.ask(turn) for turn in TURNS]


def shown(completion):
    note = "\n[Cut short by --max-new-tokens.]" * (completion.finish_reason == "length")
    return harmless(completion.text) + note


def test_it_answers_as_the_host_does(package, tmp_path):
    sampling = tvm_qwen.Sampling(greedy=True, max_new_tokens=12)
    project = tvm_qwen.export(package, tmp_path / "chat", app="chat", sampling=sampling)
    expected = list(map(shown, hosted(package, sampling)))
    typed = "\ufeffHi 1好\x7f2\r\n你é\x1b\ra</think>\n \n/what\n/reset\nHi 12\n"
    typed += "~" * 300 + "\n" + "~" * 9000 + "\n/reset\n" + "Hi 12\n" * 9 + "/exit\n"
    echoes, found = zip(*replies(project, typed.encode(), "CC=zig cc"), strict=True)
    assert echoes[:2] == ("Hi 1好\b \b\b \b2", "你é\\x1b")
    assert list(found[:3]) == expected
    assert found[3] == ""
    assert "not a command" in found[4]
    assert found[6] == found[10] == expected[0]
    assert re.fullmatch(r"\[The context is full.*/reset starts again.\]", found[7])
    assert re.fullmatch(r"\[The context is full.*Shorten it.\]", found[8])
    assert "The context is full" in found[-2]


@pytest.mark.skipif(not shutil.which(GCC), reason=f"needs {GCC}")
def test_settings_are_fixed_and_gcc_builds_it(package, tmp_path):
    drawn = {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 7}
    drawn |= {"max_new_tokens": 20}
    options = {"system": SYSTEM, "think": False}
    first = hosted(package, tvm_qwen.Sampling(**drawn), **options)[0]
    sampling = tvm_qwen.Sampling(**drawn, stop=(first.text[5:9], first.text[1:3] + "\0"))
    expected = hosted(package, sampling, **options)
    assert expected[0].finish_reason == "stop"
    project = tvm_qwen.export(package, tmp_path / "chat", app="chat", sampling=sampling, **options)
    found = replies(project, "\n".join([*TURNS, "\x04"]).encode(), f"CC={GCC}")
    assert [text for _, text in found[:3]] == list(map(shown, expected))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"system": "x"}, "add --app chat"),
        ({"app": "chat", "system": "~" * 300}, "alone fill the context"),
        ({"app": "library", "system": "x"}, "at run time"),
        ({"app": "chat", "kernel": "k"}, "--kernel"),
        ({"app": "shell"}, "--app shell: choose from forward, chat"),
    ],
)
def test_bad_options_write_nothing(package, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        tvm_qwen.export(package, tmp_path / "chat", **options)
    assert not (tmp_path / "chat").exists()
