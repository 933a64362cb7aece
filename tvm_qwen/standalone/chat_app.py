"""The files that make an exported project a chat."""

from pathlib import Path

from tvm_qwen.generation.sampling import Sampling, note_not_applied
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.package.package import Package
from tvm_qwen.standalone.language_files import conversation_files, generator_files, tokenizer_files
from tvm_qwen.system import resources
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import Progress

APP = Path(__file__).with_name("app")
# The first release's packages have a token loop only inside their request server.
_TOKEN_LOOP = ("generate.c", "include/tq_generate.h")


def chat_files(
    package: Package, sampling: Sampling, system: str | None, think: bool, progress: Progress
) -> dict[str, bytes]:
    """By their names in the project."""
    model, tokenizer = LanguageModel.for_generating(package), Tokenizer.of(package)
    if tokenizer is None:
        raise InputError("this checkpoint has no tokenizer.json, so it cannot chat")
    files = {f"app/{path.name}": path.read_bytes() for path in sorted(APP.glob("*.[ch]"))}
    files["main.c"] = files.pop("app/main.c")
    files |= generator_files(package) | tokenizer_files(tokenizer)
    files |= conversation_files(package, tokenizer, sampling, system, think)
    for name in _TOKEN_LOOP:
        if f"crt_runtime/{name}" not in package.metadata.files:
            files[f"crt_runtime/{name}"] = (resources.folder("crt_runtime") / name).read_bytes()
    note_not_applied(model.not_applied, progress)
    return files
