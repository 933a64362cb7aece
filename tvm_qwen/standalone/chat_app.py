"""The files that make an exported project a chat."""

from pathlib import Path

from tvm_qwen.generation.sampling import Sampling, note_not_applied
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.package.c_source import render
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.package.package import Package
from tvm_qwen.standalone.language_files import conversation_files, generator_files, tokenizer_files
from tvm_qwen.system import resources
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import Progress

APP, HOSTED = (Path(__file__).with_name(name) for name in ("app", "hosted"))
# The first release's packages have a token loop only inside their request server.
_TOKEN_LOOP = ("generate.c", "include/tq_generate.h")


def chat_command(package: Package) -> str | None:
    """The name of the program, if it has a command line. Older host packages cannot give it one."""
    return "chat" if "board/tq_hosted.h" in package.metadata.files else None


def chat_files(
    package: Package, sampling: Sampling, system: str | None, think: bool, progress: Progress
) -> dict[str, bytes]:
    """By their names in the project."""
    model, tokenizer = LanguageModel.for_generating(package), Tokenizer.of(package)
    if tokenizer is None:
        raise InputError("this checkpoint has no tokenizer.json, so it cannot chat")
    files = _sources(APP)
    if chat_command(package):
        del files["app/uart.c"]
        files |= _sources(HOSTED) | {"app/command_settings.h": _command_settings(package, sampling)}
    files["main.c"] = files.pop("app/main.c")
    files |= generator_files(package) | tokenizer_files(tokenizer)
    files |= conversation_files(package, tokenizer, sampling, system, think)
    for name in _TOKEN_LOOP:
        if f"crt_runtime/{name}" not in package.metadata.files:
            files[f"crt_runtime/{name}"] = (resources.folder("crt_runtime") / name).read_bytes()
    note_not_applied(model.not_applied, progress)
    return files


def _sources(folder: Path) -> dict[str, bytes]:
    return {f"app/{path.name}": path.read_bytes() for path in sorted(folder.glob("*.[ch]"))}


def _command_settings(package: Package, sampling: Sampling) -> bytes:
    return render(
        "standalone",
        "command_settings.h",
        numerics=str(package.options.get("numerics")),
        ticks_a_second=package.board.timebase_hz,
        temperature=float(
            sampling.temperature or LanguageModel.of(package).defaults["temperature"]
        ),
    ).encode()
