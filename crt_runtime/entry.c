/* The program's one context. Its monitor shows the call under way, so that a fault has an owner. */
#include <stdatomic.h>
#include <stddef.h>

#include "tq_board.h"
#include "tq_cycles.h"
#include "tq_runtime.h"

void (*tq_before_call)(void);
void (*tq_after_call)(uint32_t call);
/* Until then the monitor may hold anything. */
static bool has_called;

struct tq_monitor *tq_monitor(void) {
  return (struct tq_monitor *)(tq_board_ram() + tq_config.monitor.offset);
}

static void note_call(struct tq_context *context) {
  struct tq_monitor *monitor = tq_monitor();
  if (tq_after_call && monitor->call != TQ_NO_CALL) tq_after_call(monitor->call);
  monitor->entry = context->entry;
  monitor->call = context->call;
  has_called = true;
  if (context->call == TQ_NO_CALL) return;
  if (tq_before_call) tq_before_call();
  TQ_MODEL_START();
}

static void share(void *pool, tq_task task, void *closure, int64_t count) {
  (void)pool;
  TVMBackendParallelLaunch(task, closure, count);
}

struct tq_context tq_program = {.parallel = share, .on_call = note_call, .clock = tq_board_ticks};

void tq_run_entry(uint32_t entry, int64_t rows, void (*after_call)(uint32_t call)) {
  tq_after_call = after_call;
  if (tq_run(&tq_program, entry, rows)) tq_raise_failure();
  tq_after_call = NULL;
}

void tq_run_in_program(uint32_t entry, const void *tensors, const struct tq_memory *memory,
                       int64_t rows) {
  struct tq_memory own = tq_arenas;
  tq_arenas = *memory;
  if (tq_run_on(&tq_program, entry, tensors, rows)) tq_raise_failure();
  tq_arenas = own;
}

char tq_explanation[TQ_EXPLANATION_BYTES];

void tq_explain(const char *more) {
  char *end = tq_explanation;
  while (end < tq_explanation + TQ_EXPLANATION_BYTES - 1 && *end) end++;
  while (*more && end < tq_explanation + TQ_EXPLANATION_BYTES - 1) *end++ = *more++;
  *end = 0;
}

_Noreturn void tq_raise(struct tq_fault_report report) {
  static atomic_uint raised;
  if (atomic_exchange(&raised, 1)) tq_board_park();
  report.entry = has_called ? tq_monitor()->entry : 0;
  report.call = has_called ? tq_monitor()->call : TQ_NO_CALL;
  tq_on_fault(&report);
}

_Noreturn void tq_raise_failure(void) {
  struct tq_failure failure = tq_program.failure;
  tq_raise((struct tq_fault_report){.fault = failure.fault, .detail = failure.detail});
}
