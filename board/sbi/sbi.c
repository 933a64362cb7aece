/* Calls to the firmware, by the RISC-V Supervisor Binary Interface. */
#include "sbi.h"

#include "tq_board.h"
#include "tq_runtime.h"

enum { IPI = 0x735049, SEND_IPI = 0 };
enum { HSM = 0x48534D, HART_GET_STATUS = 2 };
enum { SRST = 0x53525354, SYSTEM_RESET = 0, SHUTDOWN = 0, NO_REASON = 0, SYSTEM_FAILURE = 1 };

/* Returns the error, which is 0 for none. */
static int64_t call(uint64_t extension, uint64_t function, uint64_t first, uint64_t second) {
  register uint64_t a0 __asm__("a0") = first, a1 __asm__("a1") = second;
  register uint64_t a6 __asm__("a6") = function, a7 __asm__("a7") = extension;
  __asm__ volatile("ecall" : "+r"(a0), "+r"(a1) : "r"(a6), "r"(a7) : "memory");
  return (int64_t)a0;
}

/* A hart that has yet to start misses this, but it looks at the runtime's flags before it sleeps. */
void sbi_ring(uint32_t hart) { call(IPI, SEND_IPI, 1, BOARD_FIRST_HART + hart); }

/* Harts that the image was not built for stay stopped, and so do not count. */
uint32_t sbi_count_harts(void) {
  uint32_t count = 0;
  while (count < tq_config.harts && !call(HSM, HART_GET_STATUS, BOARD_FIRST_HART + count, 0)) {
    count++;
  }
  return count;
}

_Noreturn void tq_board_power_off(int status) {
  call(SRST, SYSTEM_RESET, SHUTDOWN, status ? SYSTEM_FAILURE : NO_REASON);
  tq_board_park();
}
