"""The prompts of the board's conversation are the host's, and so are its answers."""

import functools
import json
import subprocess
from pathlib import Path

import pytest

import tvm_qwen
from exported_project import replies
from tvm_qwen.generation.chat_template import ChatTemplate, render_prompt
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.standalone.language_files import TOKENIZER_SOURCES
from tvm_qwen.standalone.template_pieces import conversation

CASES = Path(__file__).parents[1] / "data" / "cases"
# As Mistral's, it writes the system message before the last message. As LFM2.5's, it keeps only the
# latest answer's reasoning. As Qwen3's and SmolLM3's, it has rules for words.
TEMPLATE = """\
{%- set system = messages[0].content.replace('/quiet', '') if messages[0].role == 'system' %}
{{- bos_token }}
{%- for m in messages if m.role != 'system' %}
  {%- if m.role == 'assistant' %}
    {%- set drops = '</think>' in m.content and loop.revindex > 2 %}
    {{- m.content.split('</think>')[-1] | trim if drops else m.content }}</s>
  {%- elif m.content.startswith('<result>') and m.content.endswith('</result>') %}
    {{- m.content }}
  {%- else %}
    {{- '[' ~ (system ~ ': ' if loop.last and system) }}
    {{- m.content.rstrip() if loop.first else m.content | trim }}]
  {%- endif %}
{%- endfor %}"""
# The answers start with a space, which the driver's encoding would otherwise add.
TURNS = [" a </s> ", " b</think>\n c ", " d <result>\n", " é</think> 中", "e", " f", "g", ""]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    @functools.cache
    def package(case):
        model, output = CASES / f"alone-{case}", tmp_path_factory.mktemp(case) / "package"
        return tvm_qwen.compile(model, output, target="host", numerics="fp32").package

    return package


@pytest.mark.parametrize(
    ("case", "typed"),
    [("llama3", " the kitten 12345"), ("sentencepiece", " the cat"), ("reasoning", " the cat")],
)
def test_each_kind_gives_its_answers(case, typed, compiled, tmp_path):
    model, package = CASES / f"alone-{case}", compiled(case)
    sampling = tvm_qwen.Sampling(greedy=True, max_new_tokens=12)
    project = tvm_qwen.export(package, tmp_path / "chat", app="chat", sampling=sampling)
    found = replies(project, f"{typed}\n here\n/exit\n".encode(), "CC=cc", "CFLAGS=-O0")
    expected = json.loads((model / "expected.json").read_text())["answers"]
    assert [text for _, text in found[:2]] == expected


def test_its_prompts_are_the_templates(compiled, monkeypatch, tmp_path):
    package, template = compiled("sentencepiece"), ChatTemplate(TEMPLATE, {"bos_token": "<s>"})
    monkeypatch.setattr(ChatTemplate, "of", lambda package: template)
    project = tvm_qwen.export(package, tmp_path / "chat", app="chat")
    sources = [f"app/{name}" for name in (*TOKENIZER_SOURCES, "chat.c", "tokenizer_tables.c")]
    flags = ["-fsanitize=address", "-Iapp", "-Icrt_runtime/include", "-Isrc"]
    driver = Path(__file__).with_name("chat_driver.c")
    subprocess.run(["cc", *flags, driver, *sources, "-o", "driver"], cwd=project, check=True)
    tokenizer = Tokenizer.of(package)

    def prompts(system, turns):
        lines = subprocess.check_output([project / "driver", system, *turns], text=True)
        return [line.strip() for line in lines.splitlines()]

    def expected(system, count):
        prompt = render_prompt(template, tokenizer, conversation(system, TURNS[:count]), think=True)
        return " ".join(map(str, tokenizer.encode_marked(prompt, "")))

    assert prompts("be <s>", TURNS) == [expected("be <s>", count) for count in (1, 3, 5, 7)]
    ruled = [*TURNS[:2], "<result>1</result>", "", *TURNS[2:4]]
    assert prompts("-", ruled) == [expected(None, 1), "refused", expected(None, 3)]
    assert prompts("be /quiet", TURNS[:2]) == prompts("", TURNS[:2]) == ["refused"]
