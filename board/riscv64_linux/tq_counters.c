/* This thread's counts of cycles and instructions. Each is 0 where Linux keeps it to itself. */
#define _GNU_SOURCE
#include <linux/perf_event.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "riscv64.h"
#include "tq_board.h"
#include "tq_cycles.h"
#include "tq_linux.h"

struct counter {
  bool is_open, is_readable;
  int event;
};

/* perf's count follows the thread from core to core. Kernels without it leave the CSR readable. */
static uint64_t count(struct counter *counter, uint64_t kind, uint64_t (*read_csr)(void)) {
  if (!counter->is_open) {
    struct perf_event_attr what = {
        .type = PERF_TYPE_HARDWARE, .size = sizeof what, .config = kind, .exclude_kernel = 1};
    int event = (int)syscall(SYS_perf_event_open, &what, 0, -1, -1, 0);
    *counter = (struct counter){true, event < 0 && tq_attempt(read_csr), event};
  }
  if (counter->is_readable) return read_csr();
  uint64_t value;
  return read(counter->event, &value, sizeof value) == sizeof value ? value : 0;
}

static uint64_t read_cycle(void) { return CSR_READ(cycle); }
static uint64_t read_instret(void) { return CSR_READ(instret); }

uint64_t tq_cycles(void) {
  static _Thread_local struct counter counter;
  return count(&counter, PERF_COUNT_HW_CPU_CYCLES, read_cycle);
}

uint64_t tq_board_instructions(void) {
  static _Thread_local struct counter counter;
  return count(&counter, PERF_COUNT_HW_INSTRUCTIONS, read_instret);
}
