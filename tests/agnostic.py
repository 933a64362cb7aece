"""A QEMU whose vector unit fills with ones whatever the specification leaves open."""

import shutil


def agnostic_qemu(folder):
    options = " ".join(f"-global riscv-cpu.rvv_{x}_all_1s=true" for x in ("ta", "ma"))
    path = folder / "qemu"
    path.write_text(f'#!/bin/sh\nexec {shutil.which("qemu-system-riscv64")} "$@" {options}\n')
    path.chmod(0o755)
    return path
