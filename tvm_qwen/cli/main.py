"""The `tvm-qwen` program: finds the command, and ends every failure in one message."""

import argparse
import importlib
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from tvm_qwen.cli.console import Console
from tvm_qwen.system import signals
from tvm_qwen.system.errors import InputError, TvmQwenError

COMMANDS = {
    "compile": "compile a model into a package",
    "run": "boot a package, and run it on tensors",
    "validate": "compare a package's outputs with a reference",
    "generate": "continue a prompt",
    "chat": "talk with a model",
    "tune": "search for faster schedules, timed on QEMU",
    "bench": "time a model beside hand-written C",
    "inspect": "show the inputs, outputs and memory of a package or model",
    "export": "write a package as a stand-alone C project",
    "new-board": "write a board of your own, with tiles to rewrite",
    "doctor": "check the tools, and show or clear the cache",
}


class Terminated(BaseException):
    """Unwinds a command as Ctrl-C does, but is never taken for a request to stop one answer."""


class Parser(argparse.ArgumentParser):
    """Reports bad usage as it would any other bad input."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command line, and returns its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    verbose = not {"-v", "--verbose"}.isdisjoint(words)
    return guarded(lambda console: _dispatch(words, console), verbose=verbose)


def guarded(command: Callable[[Console], int], *, verbose: bool = False) -> int:
    """The exit status of `command`, however it ends."""
    console = Console()
    received: list[signal.Signals] = []

    def unwind(number: int) -> None:
        """Raises, so that children end and partial files go."""
        received.append(signal.Signals(number))
        raise KeyboardInterrupt if number == signal.SIGINT else Terminated

    with signals.handled(signals.ENDING, unwind):
        try:
            with console:
                return command(console)
        except BrokenPipeError:
            return 128 + signal.SIGPIPE
        except TvmQwenError as error:
            console.note(f"error: {error}")
            return error.exit_status
        except (Exception, KeyboardInterrupt, Terminated) as error:  # noqa: BLE001
            # A library may turn the exception that a signal raised into one of its own.
            if received or isinstance(error, KeyboardInterrupt):
                number = received[-1] if received else signal.SIGINT
                console.note(signals.ENDING[number])
                return 128 + number
            console.note(traceback.format_exc() if verbose else f"error: {_describe(error)}")
            return 1


def _dispatch(words: list[str], console: Console) -> int:
    parser = Parser(
        prog="tvm-qwen",
        description="Compile language models with Apache TVM, and run them on bare-metal RISC-V.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        own = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        if words[:1] == [name]:
            _add_command(own, name)
    try:
        args, unknown = parser.parse_known_args(words)
        if unknown:
            chosen = commands.choices.get(args.command, parser)
            chosen.error(f"unknown arguments: {' '.join(unknown)}")
    except SystemExit:  # after --help
        return 0
    except InputError:
        if words[:1] == ["validate"]:
            from tvm_qwen.cli.validate import withdraw_report

            withdraw_report(words[1:])
        raise
    if args.version:
        from importlib.metadata import version

        console.print(f"tvm-qwen {version('tvm-qwen')}")
        return 0
    if "execute" not in args:
        console.note(parser.format_help().rstrip())
        return InputError.exit_status
    status: int = args.execute(args, console)
    return status


def _add_command(parser: argparse.ArgumentParser, name: str) -> None:
    module = importlib.import_module(f"tvm_qwen.cli.{name.replace('-', '_')}")
    module.add_arguments(parser)
    parser.set_defaults(execute=module.execute)
    if name != "chat":
        parser.add_argument("--json", action="store_true", help="print JSON, one object a line")
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="show QEMU's command line and the guest's log"
    )


def _describe(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "this machine ran out of memory"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"a fault in tvm-qwen itself ({type(error).__name__}: {error}); -v shows where"
