/* Harts claim tasks by ticket, and sleep when there are none.
 *
 * Tickets count up across launches and never restart, so a hart that the host stalled cannot
 * mistake one launch for another, and a launch waits for its tasks rather than for every hart. */
#include "tq_parallel.h"

#include <stdatomic.h>

#include "tq_board.h"
#include "tq_runtime.h"

#define LEAD 0
#define MOMENT (1 << 23)

/* The lead changes this only while every ticket issued is finished. */
static struct {
  tq_task task;
  void *closure;
  int64_t first_ticket;
  uint64_t (*clock)(void);
} launch;

static _Atomic int64_t issued, claimed, finished;
static _Atomic uint64_t harts_ready;

/* A hart clears its bit, and waits for the lead to set it. So whatever a reset has left here, none
 * goes on while the lead is still clearing .bss. The lead's own bit is clear while it is gathering.
 * Not zero, so that it lies in .data. */
static _Atomic uint32_t let_go = UINT32_MAX;

static uint64_t busy_time[TQ_MAX_HARTS]; /* in tasks */
static uint64_t lead_idle_time;

__attribute__((weak)) uint32_t tq_hart_count(void) { return (uint32_t)tq_config.harts; }

static uint64_t now(void) { return launch.clock ? launch.clock() : 0; }

/* The number of a task of this launch, or a negative one if none is left. */
static int64_t claim(void) {
  for (int64_t ticket = claimed; ticket < issued;) {
    if (atomic_compare_exchange_weak(&claimed, &ticket, ticket + 1)) {
      return ticket - launch.first_ticket;
    }
  }
  return -1;
}

/* Tasks count as finished only at the end, so all of them belong to one launch. */
static void run_tasks(uint32_t hart) {
  int64_t index = claim(), count = 0;
  if (index < 0) return;
  uint64_t start = now();
  for (; index >= 0; index = claim(), count++) launch.task(index, launch.closure);
  if (launch.clock) busy_time[hart] += now() - start;
  if ((finished += count) == issued && hart != LEAD) tq_board_ring(LEAD);
}

void TVMBackendParallelLaunch(tq_task task, void *closure, int64_t task_count) {
  if (tq_program.threads <= 1 || task_count <= 1) {
    for (int64_t index = 0; index < task_count; index++) task(index, closure);
    return;
  }
  launch.task = task;
  launch.closure = closure;
  launch.first_ticket = issued;
  issued += task_count;
  for (uint32_t hart = 1; hart < tq_hart_count() && hart < task_count; hart++) tq_board_ring(hart);
  run_tasks(LEAD);

  uint64_t start = now();
  while (finished != issued) tq_board_sleep(LEAD);
  lead_idle_time += now() - start;
}

/* A hart that is late may still be in a boot loader that takes interrupts, so it gets a moment.
 * After that it is rung all the same, since it may be asleep short of tq_boot. */
void tq_gather_harts(void) {
  uint32_t others = (1u << tq_hart_count()) - 2;
  for (uint32_t spins = 0; spins < MOMENT && let_go & others; spins++) continue;
  while (harts_ready != tq_hart_count() - 1) {
    let_go = ~(1u << LEAD);
    for (uint32_t hart = 1; hart < tq_hart_count(); hart++) tq_board_ring(hart);
    tq_board_sleep(LEAD);
  }
  let_go = UINT32_MAX;
  tq_work_alone(false);
}

_Noreturn void tq_work(uint32_t hart) {
  if (!((let_go &= ~(1u << hart)) >> LEAD & 1)) tq_board_ring(LEAD);
  while (!(let_go >> hart & 1)) tq_board_sleep(hart);
  tq_start_vectors(hart);
  harts_ready++;
  tq_board_ring(LEAD);
  for (;;) {
    tq_board_sleep(hart);
    run_tasks(hart);
  }
}

void tq_work_alone(bool is_alone) { tq_program.threads = is_alone ? 1 : tq_hart_count(); }

void tq_time_harts(uint64_t (*clock)(void)) { launch.clock = clock; }

uint64_t tq_take_busy_time(uint32_t hart, uint64_t elapsed) {
  uint64_t busy = busy_time[hart];
  busy_time[hart] = 0;
  if (hart != LEAD) return busy;
  /* The lead also does all the serial work, so it is busy whenever it is not waiting. */
  busy = elapsed - lead_idle_time;
  lead_idle_time = 0;
  return busy;
}
