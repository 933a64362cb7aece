"""tvm-qwen export"""

import shlex
from argparse import ArgumentParser, Namespace

import tvm_qwen
from tvm_qwen.cli import flags
from tvm_qwen.cli.console import Console
from tvm_qwen.cli.generate import add_sampling_flags, sampling


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("package", metavar="PACKAGE", help=flags.PACKAGE_HELP)
    parser.add_argument(
        "-o", "--output", metavar="DIR", required=True, help="a new or empty folder"
    )
    parser.add_argument(
        "--app",
        choices=("forward", "chat"),
        default="forward",
        help="run the model once (the default), or chat on the UART with no host",
    )
    add = parser.add_argument_group("the chat").add_argument
    add("--system", metavar="TEXT", help="the system message")
    add("--no-think", action="store_true", help="ask a reasoning model to answer at once")
    add_sampling_flags(parser, max_new_tokens=None)
    add = parser.add_argument_group("one kernel, for a slow simulator").add_argument
    add("--kernel", metavar="NAME", help="test and time this kernel of `inspect --kernels`")
    add("--rows", type=int, metavar="N", help="cut its result to at most N rows")
    add("--columns", type=int, metavar="N", help="and to N columns; for attention, cached tokens")


def execute(args: Namespace, console: Console) -> int:
    project = str(
        tvm_qwen.export(
            args.package,
            args.output,
            app=args.app,
            sampling=sampling(args),
            system=args.system,
            think=not args.no_think,
            kernel=args.kernel,
            rows=args.rows,
            columns=args.columns,
            progress=console,
        )
    )
    if args.json:
        console.json({"project": project})
    else:
        console.print(
            f"Wrote {project}. Build and boot it with: make -C {shlex.quote(project)} run"
        )
    return 0
