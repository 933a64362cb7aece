/* This hart's cycle counter. It is the same on every RISC-V board, so no board has to supply it. */
#ifndef TQ_CYCLES_H
#define TQ_CYCLES_H

#include <stdint.h>

#ifdef BOARD_LINUX
uint64_t tq_cycles(void); /* tq_counters.c */
#else
static inline uint64_t tq_cycles(void) {
  uint64_t count = 0; /* the host board has no counter */
#if defined(BOARD_SBI)
  __asm__ volatile("csrr %0, cycle" : "=r"(count)::"memory");
#elif defined(__riscv) && !__STDC_HOSTED__
  __asm__ volatile("csrr %0, mcycle" : "=r"(count)::"memory");
#endif
  return count;
}
#endif

/* QEMU has no cycles to count, so those between these marks are modelled: see timing/plugin.c.
 * Each is a hint, which a core passes over. */
#ifdef __riscv
#define TQ_MODEL_START() __asm__ volatile("slti zero, zero, 1" ::: "memory")
#define TQ_MODEL_STOP() __asm__ volatile("slti zero, zero, 2" ::: "memory")
/* Opens a signal's handler that stands in for an instruction, and so is not to be modelled. */
#define TQ_MODEL_TRAP() __asm__ volatile("slti zero, zero, 3" ::: "memory")
#else
#define TQ_MODEL_START() (void)0
#define TQ_MODEL_STOP() (void)0
#endif

#endif
