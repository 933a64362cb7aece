"""tvm-qwen doctor"""

import dataclasses
from argparse import ArgumentParser, Namespace

import tvm_qwen
from tvm_qwen.cli.console import Console
from tvm_qwen.system.text import size_text


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--clear-cache", action="store_true", help="remove the cached packages and objects")
    add("--qemu", metavar="PATH", help="the QEMU to check")
    add("--cc", metavar="COMMAND", help="the C compiler to check")


def execute(args: Namespace, console: Console) -> int:
    health = tvm_qwen.doctor(
        clear_cache=args.clear_cache, qemu=args.qemu, cc=args.cc, progress=console
    )
    if args.json:
        fields = dataclasses.asdict(health) | {"cache_folder": str(health.cache_folder)}
        console.json({"ok": health.ok, **fields})
        return 0 if health.ok else 1

    console.table(("ok" if each.ok else "FAILED", each.name, each.detail) for each in health.checks)
    if args.clear_cache:
        console.print(f"\nCleared {size_text(health.cleared_bytes)} from the cache.")
    elif health.cache_packages:
        console.print("\n`tvm-qwen doctor --clear-cache` empties the cache.")
    return 0 if health.ok else 1
