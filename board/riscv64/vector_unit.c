/* The vector unit, from machine mode. */
#include "tq_board.h"

#ifdef TQ_VLEN
/* misa does not show Zve64d, and mstatus may take the bit with no unit behind it. So the test is
 * to read vlenb, with a trap vector that steps over the read. */
uint32_t tq_board_start_vectors(void) {
  const uint64_t unit_on = 1 << 9;
  uint64_t bytes = 0, handler, status;
  __asm__ volatile(
      "csrs mstatus, %[unit_on]\n"
      "csrrci %[status], mstatus, 8\n" /* no interrupt meanwhile */
      "lla %[handler], 1f\n"
      "csrrw %[handler], mtvec, %[handler]\n"
      "csrr %[bytes], vlenb\n"
      ".balign 4\n"
      "1: csrw mtvec, %[handler]\n"
      "csrw mstatus, %[status]\n"
      : [bytes] "+&r"(bytes), [handler] "=&r"(handler), [status] "=&r"(status)
      : [unit_on] "r"(unit_on)
      : "memory");
  return (uint32_t)bytes * 8;
}
#endif
