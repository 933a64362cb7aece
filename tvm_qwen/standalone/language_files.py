"""The C of generation, the tokenizer and the conversation, by its names in a project.

It keeps no state of its own, so the library and the chat share it.
"""

from pathlib import Path

import numpy as np

from tvm_qwen.generation.chat_template import ChatTemplate, render_prompt
from tvm_qwen.generation.sampling import Sampling
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.package.c_source import render
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.package.package import Package
from tvm_qwen.standalone.template_pieces import SystemPieces, system_pieces, template_pieces
from tvm_qwen.standalone.template_words import ruled_in_messages, ruled_in_system
from tvm_qwen.standalone.tokenizer_tables import tokenizer_tables
from tvm_qwen.system.errors import InputError

LANGUAGE = Path(__file__).with_name("language")
TOKENIZER_SOURCES = ("text.c", "normalize.c", "split.c", "merge.c", "tokenizer.c", "detokenize.c")
_TEXT_BYTES_PER_TOKEN, _LEAST_TEXT_BYTES, _MOST_TEXT_BYTES = 8, 1 << 13, 1 << 18


def generator_files(package: Package) -> dict[str, bytes]:
    model = LanguageModel.for_generating(package)
    entries = {entry.name: index for index, entry in enumerate(package.program.entries)}
    header = render("standalone", "language_model.h", model=model, entries=entries)
    return copies("generator.c", "tq_generator.h") | {"app/language_model.h": header.encode()}


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Refuses a tokenizer that the C cannot reproduce."""
    tables = {"app/tokenizer_tables.c": tokenizer_tables(tokenizer)}
    return copies(*TOKENIZER_SOURCES, "tq_text.h", "tq_tokenizer.h") | tables


def conversation_files(
    package: Package, tokenizer: Tokenizer, sampling: Sampling, system: str | None, think: bool
) -> dict[str, bytes]:
    """Refuses a chat template that the C cannot reproduce."""
    settings = {"app/settings.h": _settings(package, tokenizer, sampling, system, think)}
    return copies("chat.c", "tq_chat.h") | settings


def text_bytes(model: LanguageModel) -> int:
    """The room for a conversation's text."""
    return min(max(_TEXT_BYTES_PER_TOKEN * model.max_length, _LEAST_TEXT_BYTES), _MOST_TEXT_BYTES)


def sampling_fields(model: LanguageModel, sampling: Sampling) -> str:
    """The designated initializers of a `struct tq_sampling`."""
    values = vars(sampling.resolve(model.defaults, model.vocab_size))
    return ", ".join(
        f".{name} = {value}" if name == "top_k" else f".{name} = {float(np.float32(value))!r}f"
        for name, value in values.items()
    )


def copies(*names: str) -> dict[str, bytes]:
    return {f"app/{name}": (LANGUAGE / name).read_bytes() for name in names}


def _settings(
    package: Package, tokenizer: Tokenizer, sampling: Sampling, system: str | None, think: bool
) -> bytes:
    model, template = LanguageModel.of(package), ChatTemplate.of(package)
    for flag, text in (("--system", system or ""), *(("--stop", stop) for stop in sampling.stop)):
        model.check_length(text, flag)
        tokenizer.encode(text, flag)
    opening = [] if system is None else [{"role": "system", "content": system}]
    template.check_writes_messages(opening)
    pieces = template_pieces(template, tokenizer, system, think)
    empty = render_prompt(template, tokenizer, [*opening, {"role": "user", "content": ""}], think)
    tokens = len(tokenizer.encode_marked(empty, "the chat template"))
    size = len((pieces.opening + 2 * pieces.lead + pieces.prompt).encode(errors="surrogateescape"))
    if tokens >= model.max_length or size >= text_bytes(model):
        raise InputError(
            "the system message and the chat template alone fill the context of "
            f"{model.max_length:,} tokens; shorten --system, or compile with a larger --max-length"
        )
    end = tokenizer.id_of(template.special_tokens.get("eos_token", ""))
    any_system = system_pieces(template, tokenizer, pieces, think)
    return render(
        "standalone",
        "settings.h",
        pieces=pieces,
        takes_system=any_system is not None,
        system=any_system or SystemPieces(),
        ruled_words=ruled_in_messages(template, pieces, system, think),
        ruled_system_words=ruled_in_system(template, pieces, any_system, think)
        if any_system
        else [],
        sampling=sampling,
        max_new_tokens=min(sampling.max_new_tokens or 0, model.max_length),
        sampling_fields=sampling_fields(model, sampling),
        end_ids=sorted({*model.defaults["end_ids"], *([] if end is None else [end])}),
        text_bytes=text_bytes(model),
        has_uart=not package.board.platform.is_hosted,
    ).encode()
