"""tvm-qwen new-board"""

import os
import shlex
from argparse import ArgumentParser, Namespace

import tvm_qwen
from tvm_qwen.cli.console import Console


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", metavar="DIR", help="a new or empty folder")
    add(
        "--from",
        dest="base",
        metavar="BOARD",
        default="qemu-virt",
        help="the board to start from, by name or folder (default: qemu-virt)",
    )
    add(
        "--tile",
        dest="tiles",
        metavar="NUMERICS:MxN",
        action="append",
        default=[],
        help="write a tile in C for you to rewrite, such as int8:4x8; may be repeated",
    )


def execute(args: Namespace, console: Console) -> int:
    board = tvm_qwen.new_board(args.directory, base=args.base, tiles=args.tiles)
    if args.json:
        console.json(board.to_json())
        return 0
    # A bare name could be taken for that of a built-in board.
    target = shlex.quote(os.path.join(os.curdir, board.path))  # noqa: PTH118 (Path drops "./")
    console.print(f"Wrote {board.path}: {', '.join(board.files)}")
    console.print(f"Compile for it with: tvm-qwen compile MODEL -o PACKAGE --target {target}")
    return 0
