import pytest

from command_line import CHECKPOINT
from tvm_qwen.generation.chat_template import ChatTemplate
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.standalone.template_pieces import system_pieces, template_pieces
from tvm_qwen.system.errors import InputError

TOKENIZER = Tokenizer((CHECKPOINT / "tokenizer.json").read_text())


def template(content):
    source = "{% for m in messages %}<{{ m.role }}>{{ " + content + " }}.{% endfor %}<assistant>"
    return ChatTemplate(source, {})


@pytest.mark.parametrize(
    "content",
    [
        "m.content | trim",
        (
            "m.content.split('</think>')[-1].lstrip('\\n') "
            "if m.role == 'assistant' and '</think>' in m.content else m.content"
        ),
    ],
)
def test_pieces_follow_a_template_that_rewrites_turns(content):
    turns = [" a ", "\nb</think>\n c ", "d", "\n e", "f\n"]
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    texts = ["@first@", *turns]
    messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=True)]
    pieces = template_pieces(template(content), TOKENIZER, texts[0], think=True)
    assert pieces.render(turns) == template(content).render(messages)


@pytest.mark.parametrize(
    "content",
    ["m.content | lower", "loop.index ~ m.content", "m.content if loop.revindex < 9", "m.role"],
)
def test_any_other_template_is_refused(content):
    with pytest.raises(InputError, match="chat template cannot become fixed pieces"):
        template_pieces(template(content), TOKENIZER, None, think=True)


@pytest.mark.parametrize(
    ("system", "opening"),
    [
        ("m.content", "<system> a .<user>"),
        ("m.content | trim", "<system>a.<user>"),
        ("m.content | lower", None),
        ("m.content or 'none'", None),
        ("''", None),
        ("raise_exception('no system message')", None),
    ],
)
def test_a_system_message_has_pieces_only_where_it_is_copied(system, opening):
    source = template(f"({system}) if m.role == 'system' else m.content")
    pieces = template_pieces(source, TOKENIZER, None, think=True)
    found = system_pieces(source, TOKENIZER, pieces, think=True)
    assert (found and found.opening(" a ")) == opening
