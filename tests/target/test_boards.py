"""The built-in boards, each on its own machine in QEMU."""

import subprocess

from host_tools import GCC
from tvm_qwen.package.export import export

ECHO = """
#include "tq_board.h"
#include "tq_runtime.h"

int tq_main(void) {
  for (uint8_t byte; (byte = tq_board_read_byte()) != '.';) tq_board_write_byte(byte);
  return 0;
}

_Noreturn void tq_on_fault(const struct tq_fault_report *report) {
  tq_board_power_off((int)report->fault);
}
"""


def test_input_piped_before_boot_is_all_read(built, tmp_path):
    project = export(built().path, tmp_path / "project")
    (project / "main.c").write_text(ECHO)
    text = b"the quick brown fox jumps over the lazy dog " * 20
    command = ["make", "-s", "-C", project, "run", f"CC={GCC}"]
    run = subprocess.run(command, input=text + b".", capture_output=True, timeout=300, check=True)
    assert run.stdout == text
