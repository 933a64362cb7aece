import pytest

from command_line import CHECKPOINT
from tvm_qwen.generation.chat_template import ChatTemplate
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.standalone.template_pieces import conversation, system_pieces, template_pieces
from tvm_qwen.standalone.template_words import ruled_in_messages
from tvm_qwen.system.errors import InputError

TOKENIZER = Tokenizer((CHECKPOINT / "tokenizer.json").read_text())


def template(content):
    source = "{% for m in messages %}<{{ m.role }}>{{ " + content + " }}.{% endfor %}<assistant>"
    return ChatTemplate(source, {})


REASONING = "m.role == 'assistant' and '</think>' in m.content"
AFTER = "m.content.split('</think>')[-1]"


@pytest.mark.parametrize(
    "content",
    [
        "m.content | trim",
        f"{AFTER}.lstrip('\\n') if {REASONING} else m.content",
        f"{AFTER} if {REASONING} else m.content",
        (
            f"(m.content | trim).split('</think>')[-1] if {REASONING} else m.content.rstrip() "
            "if m.role == 'user' else m.content | trim"
        ),
    ],
)
def test_pieces_follow_a_template_that_rewrites_turns(content):
    turns = [" a ", "\nb</think>\n c ", "d", "\n e", "f\n"]
    pieces = template_pieces(template(content), TOKENIZER, "@first@", think=True)
    assert pieces.render(turns) == template(content).render(conversation("@first@", turns))


def test_a_rule_for_a_word_in_answers_is_refused_by_name():
    source = template("m.content.replace('<cite>', '')")
    pieces = template_pieces(source, TOKENIZER, None, think=True)
    with pytest.raises(InputError, match="an answer with '<cite>'"):
        ruled_in_messages(source, pieces, None, think=True)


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
        ("m.content or 'none'", "<system> a .<user>"),
        ("''", None),
        ("raise_exception('no system message')", None),
    ],
)
def test_a_system_message_has_pieces_only_where_it_is_copied(system, opening):
    source = template(f"({system}) if m.role == 'system' else m.content")
    pieces = template_pieces(source, TOKENIZER, None, think=True)
    found = system_pieces(source, TOKENIZER, pieces, think=True)
    assert (found and found.put_in(pieces, " a ").opening) == opening
    assert not found or found.may_be_blank == (" or " not in system)
