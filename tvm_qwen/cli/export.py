"""tvm-qwen export"""

import shlex
from argparse import ArgumentParser, Namespace

import tvm_qwen
from tvm_qwen.cli import flags
from tvm_qwen.cli.console import Console
from tvm_qwen.generation.sampling import Sampling


def add_arguments(parser: ArgumentParser) -> None:
    flags.add(parser, Sampling, tvm_qwen.export)


def execute(args: Namespace, console: Console) -> int:
    sampling = flags.call(Sampling, args)
    project = str(flags.call(tvm_qwen.export, args, sampling=sampling, progress=console))
    if args.json:
        console.json({"project": project})
    else:
        console.print(f"Wrote {project}. Build and run it with: make -C {shlex.quote(project)} run")
    return 0
