"""tvm-qwen export"""

import shlex
from argparse import ArgumentParser, Namespace

import tvm_qwen
from tvm_qwen.cli import flags
from tvm_qwen.cli.console import Console


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("package", metavar="PACKAGE", help=flags.PACKAGE_HELP)
    parser.add_argument(
        "-o", "--output", metavar="DIR", required=True, help="a new or empty folder"
    )
    add = parser.add_argument_group("one kernel, for a slow simulator").add_argument
    add("--kernel", metavar="NAME", help="test and time this kernel of `inspect --kernels`")
    add("--rows", type=int, metavar="N", help="cut its result to at most N rows")
    add("--columns", type=int, metavar="N", help="and to N columns; for attention, cached tokens")


def execute(args: Namespace, console: Console) -> int:
    project = str(
        tvm_qwen.export(
            args.package,
            args.output,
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
