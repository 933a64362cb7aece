"""Decides whether kernels use the vector unit, and for which length of register."""

import re
from collections.abc import Iterable
from dataclasses import replace

from tvm_qwen.system.errors import InputError
from tvm_qwen.target.board import VLENS, BoardSpec, Qemu
from tvm_qwen.target.cpu import VECTOR_FEATURES, Cpu

_LENGTH = re.compile(r"zvl(\d{1,5})b")


def promised_length(features: Iterable[str]) -> int:
    """The most that a feature such as zvl256b promises, or 0."""
    return max((int(found[1]) for found in map(_LENGTH.fullmatch, features) if found), default=0)


def with_vectors(board: BoardSpec, cpu: Cpu, mcpu: str | None, vlen: int | None) -> Cpu:
    """`cpu` with the length of --vlen, else of --mcpu, else of the board, and its features."""
    of_mcpu = promised_length({*cpu.features} - {*board.features})
    has_unit = not {*VECTOR_FEATURES}.isdisjoint(cpu.features)
    if vlen is not None:
        _check_request(board, vlen, has_unit)
        if not has_unit and {*VECTOR_FEATURES} & {*cpu.removed}:
            raise InputError(f"--vlen {vlen} needs the vector unit, which --mcpu {mcpu} takes away")
        if of_mcpu > vlen:
            raise InputError(
                f"--vlen {vlen}: --mcpu {mcpu} has vector registers of at least {of_mcpu} bits"
            )
    elif has_unit:
        vlen = max(promised_length(cpu.features), board.vlen or 0, VLENS[0])
    if vlen not in VLENS:
        return cpu
    features = [name for name in cpu.features if not _LENGTH.fullmatch(name)]
    return replace(
        cpu, features=(*features, *([] if has_unit else ["v"]), f"zvl{vlen}b"), vlen=vlen
    )


def _check_request(board: BoardSpec, vlen: int, has_unit: bool) -> None:
    if type(vlen) is not int or vlen not in VLENS:
        raise InputError(f"--vlen {vlen!r}: choose from {', '.join(map(str, VLENS))}")
    if board.isa == "host":
        raise InputError(f"--vlen {vlen} is for RISC-V boards, and {board.name} is this machine")
    if not has_unit and _has_scalar_cpu(board.qemu):
        raise InputError(
            f"--vlen {vlen}: the CPU of {board.name}, a SiFive U54, has no vector unit; "
            "leave out --vlen, or use --target qemu-virt"
        )


def _has_scalar_cpu(qemu: Qemu | None) -> bool:
    return qemu is not None and (qemu.cpu or qemu.machine) in ("sifive_u", "sifive-u54")
