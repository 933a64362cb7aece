"""What a language model adds to a library: generation, and the tokenizer and chat if it can."""

from tvm_qwen.generation.sampling import Sampling, note_not_applied
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.package.c_source import render
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.package.library import Extension
from tvm_qwen.package.package import Package
from tvm_qwen.package.signature import is_embedding_model
from tvm_qwen.standalone import language_files
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import Progress

_EXAMPLE_PROMPT = "A compiler is"
# The header gives sizes but no layouts; the C asserts that they are enough. A chat has three
# buffers of text and 7 words of work for each byte, and each struct has a few fields more.
_CHAT_BYTES_PER_TEXT_BYTE, _FIELD_BYTES = 3 + 4 * 7, 256


def language_extension(
    package: Package, prefix: str, think: bool, progress: Progress
) -> Extension | None:
    """None for a model that does not generate."""
    if "language_model" not in package.extras or is_embedding_model(package.extras):
        if not think:
            raise InputError("--no-think sets a chat, and this model does not generate text")
        return None
    model, tokenizer = LanguageModel.of(package), Tokenizer.of(package)
    note_not_applied(model.not_applied, progress)
    tokenizing, chatting = _text_files(package, tokenizer, think, progress)
    text_bytes = language_files.text_bytes(model)
    chat_bytes = _CHAT_BYTES_PER_TEXT_BYTE * text_bytes + 4 * model.max_length + _FIELD_BYTES

    def filled(template: str) -> str:
        return render(
            "standalone",
            template,
            name=prefix,
            model=model,
            has_tokenizer=bool(tokenizing),
            has_chat=bool(chatting),
            text_bytes=text_bytes,
            chat_words=chat_bytes // 8,
            sampling_fields=language_files.sampling_fields(model, Sampling()),
            prompt=_EXAMPLE_PROMPT,
            prompt_ids=(tokenizer and tokenizer.encode(_EXAMPLE_PROMPT, "the example")) or [0],
        )

    files = language_files.generator_files(package) | tokenizing | chatting
    files |= language_files.copies("library_state.h")
    files["app/library_calls.c"] = filled("library_calls.c").encode()
    state_bytes = 4 * model.max_length + model.vocab_size // 8 + _FIELD_BYTES
    declarations, example = map(filled, ("library_declarations.h", "library_example.c"))
    return Extension(files, declarations, example, state_bytes)


def _text_files(
    package: Package, tokenizer: Tokenizer | None, think: bool, progress: Progress
) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """The tokenizer's and the conversation's, as far as they can be had. A note names the rest."""
    tokenizing: dict[str, bytes] = {}
    reason = "this checkpoint has no tokenizer.json"
    if tokenizer:
        try:
            tokenizing = language_files.tokenizer_files(tokenizer)
            return tokenizing, language_files.conversation_files(
                package, tokenizer, Sampling(), None, think
            )
        except InputError as error:
            reason = str(error).rsplit("; ", 1)[0]  # its remedy is for the chat app
    lack = "has no chat" if tokenizing else "generates from ids, but has no tokenizer or chat"
    progress.note(f"The library {lack}: {reason}.")
    return tokenizing, {}
