#include <stddef.h>

#include "tq_board.h"
#include "tq_cycles.h"
#include "tq_parallel.h"
#include "tq_protocol.h"
#include "tq_runtime.h"
#include "tq_trace.h"

/* The payload of PAUSED and DONE. */
struct report {
  uint64_t elapsed;
  uint32_t call;
  uint32_t trace_words;
};

static struct {
  uint32_t flags;
  uint64_t (*clock)(void);
  void (*report_progress)(void); /* what tq_before_call was, while a count leaves it out */
  uint64_t origin; /* moved on by each pause, so that pauses take no time */
  uint64_t call_start;
  uint64_t capacity;
  uint32_t trace_words;
} run;

static uint64_t elapsed(void) { return run.clock() - run.origin; }

static void send_report(uint8_t kind, uint32_t call, uint64_t time) {
  struct report report = {time, call, run.trace_words};
  tq_send(kind, &report, sizeof report);
  run.trace_words = 0;
}

static void pause_for_host(uint32_t call, uint64_t time) {
  send_report(TQ_FRAME_PAUSED, call, time);
  tq_serve_pause();
  run.origin = run.clock() - time;
}

static void record(uint64_t end) {
  uint64_t *trace = tq_monitor()->trace;
  trace[run.trace_words++] = run.call_start;
  trace[run.trace_words++] = end;
  for (uint32_t hart = 0; hart < tq_config.harts; hart++) {
    trace[run.trace_words++] = tq_take_busy_time(hart, end - run.call_start);
  }
  run.call_start = end;
}

uint64_t tq_trace_capacity(void) {
  return (tq_config.monitor.size - sizeof(struct tq_monitor)) / sizeof(uint64_t);
}

uint64_t tq_trace_width(void) { return 2 + tq_config.harts; }

void tq_trace_begin(uint32_t flags, uint64_t capacity) {
  run.flags = flags;
  run.capacity = capacity;
  run.clock = flags & TQ_TRACE_INSTRUCTIONS ? tq_board_instructions : tq_board_ticks;
  if (flags & TQ_TRACE_CYCLES) run.clock = tq_cycles;
  /* When the host asks is a matter of chance, and a count must repeat. */
  if (flags & TQ_TRACE_PROFILE && run.clock != tq_board_ticks) {
    run.report_progress = tq_before_call;
    tq_before_call = NULL;
  }
  run.call_start = 0;
  tq_work_alone(flags & TQ_TRACE_LEAD_ALONE);
  tq_time_harts(flags & TQ_TRACE_PROFILE ? run.clock : NULL);
  run.origin = run.clock();
}

void tq_trace_call(uint32_t call) {
  TQ_MODEL_STOP();
  uint64_t end = elapsed();
  if (run.flags & TQ_TRACE_PROFILE) record(end);
  bool is_full = run.trace_words + tq_trace_width() > run.capacity;
  if (run.flags & TQ_TRACE_STEP || is_full) pause_for_host(call, end);
  if (run.report_progress) {
    run.report_progress();
    run.origin = run.clock() - end;
  }
}

void tq_trace_end(void) {
  uint64_t time = elapsed();
  tq_time_harts(NULL);
  if (run.report_progress) tq_before_call = run.report_progress;
  run.report_progress = NULL;
  tq_work_alone(false);
  send_report(TQ_FRAME_DONE, TQ_NO_CALL, time);
}
