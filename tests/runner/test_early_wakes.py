"""A hart may wake at any time, so no wait may trust one wake."""

import shutil

import pytest

import hand_model
from tvm_qwen.runner.guest import Guest
from tvm_qwen.system import resources

COMMON = resources.folder("board") / "riscv64"

# Every sleep ends at once. The lead clears .bss only when both other harts are past their first.
RESTLESS = """
volatile uint32_t sleeps[3] = {1, 1, 1};

void tq_board_sleep(uint32_t hart) { sleeps[hart]++; }
"""
LATE_LEAD = """
#include "riscv64.h"

extern volatile uint32_t sleeps[3];

void grow_emulator_tlb(void) {
  while (CSR_READ(mhartid) == 0 && (sleeps[1] < 3 || sleeps[2] < 3)) continue;
}
"""


@pytest.mark.parametrize("own_wait", ["", "if (hart != 0) tq_board_sleep(hart);"])
def test_harts_that_never_stay_asleep_boot_and_compute(tmp_path, own_wait):
    """A board's own hart.c may sleep once before tq_boot, as the first release's did."""
    board = shutil.copytree(resources.folder("board") / "qemu_virt", tmp_path / "board")
    interrupts = (COMMON / "interrupts.c").read_text().replace("void tq_board_sleep", "void unused")
    (board / "interrupts.c").write_text(interrupts.replace('"wfi"', '"nop"') + RESTLESS)
    (board / "tlb.c").write_text(LATE_LEAD)
    hart = (COMMON / "hart.c").read_text()
    (board / "hart.c").write_text(hart.replace("tq_boot(hart);", f"{own_wait}\n  tq_boot(hart);"))
    with Guest(hand_model.build(tmp_path / "package", board, 3), timeout=60) as guest:
        hand_model.check_affine(guest)
