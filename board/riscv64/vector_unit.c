/* The vector unit. */
#include "tq_board.h"
#include "tq_privilege.h"

#ifdef TQ_VLEN
/* misa does not show Zve64d, and the status may take the bit with no unit behind it. So the test
 * is to read vlenb, with a trap vector that steps over the read. Firmware passes the trap on. */
uint32_t tq_board_start_vectors(void) {
  const uint64_t unit_on = 1 << 9;
  uint64_t bytes = 0, handler, status;
  __asm__ volatile(
      "csrs " MODE_CSR(status) ", %[unit_on]\n"
      "csrrci %[status], " MODE_CSR(status) ", %[interrupts]\n" /* no interrupt meanwhile */
      "lla %[handler], 1f\n"
      "csrrw %[handler], " MODE_CSR(tvec) ", %[handler]\n"
      "csrr %[bytes], vlenb\n"
      ".balign 4\n"
      "1: csrw " MODE_CSR(tvec) ", %[handler]\n"
      "csrw " MODE_CSR(status) ", %[status]\n"
      : [bytes] "+&r"(bytes), [handler] "=&r"(handler), [status] "=&r"(status)
      : [unit_on] "r"(unit_on), [interrupts] "i"(INTERRUPTS_ON)
      : "memory");
  return (uint32_t)bytes * 8;
}
#endif
