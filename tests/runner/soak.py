"""Looks for rare hangs, wrong bits and leaks: `python tests/runner/soak.py`."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import psutil

import hand_model
from tvm_qwen.package.package import Package
from tvm_qwen.runner.guest import Guest


def resources_held(folder):
    this = psutil.Process()
    return this.children(recursive=True), this.num_fds(), sorted(folder.rglob("*"))


def soak(folder, target, boots, requests):
    package = hand_model.build(folder / "package", target, harts=4)
    before, start = resources_held(folder), time.monotonic()
    for boot in range(boots):
        with Guest(Package.open(package.path), timeout=60) as guest:
            hand_model.check_affine(guest, seed=boot)
    print(f"{boots:,} boots in {time.monotonic() - start:.1f} s")

    start = time.monotonic()
    with Guest(package, timeout=60) as guest:
        for request in range(requests):
            hand_model.check_affine(guest, rows=request % (hand_model.ROWS + 1), seed=request)
        assert guest.read(hand_model.CALLS) == requests
    print(f"{requests:,} requests to one four-hart guest in {time.monotonic() - start:.1f} s")

    assert resources_held(folder) == before
    print("no hang, no wrong bit, and no process, descriptor or file left")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="qemu-virt")
    parser.add_argument("--boots", type=int, default=200)
    parser.add_argument("--requests", type=int, default=10_000)
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = os.environ["TMPDIR"] = scratch  # so that a stray file is seen
        soak(Path(scratch), **vars(parser.parse_args()))
