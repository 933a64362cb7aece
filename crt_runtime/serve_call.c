/* The CALL request: run one entry, and on demand time each kernel or pause after it. */
#include <stddef.h>

#include "tq_protocol.h"
#include "tq_runtime.h"
#include "tq_trace.h"

struct request {
  uint32_t entry;
  uint32_t flags;
  int64_t rows;
};

void tq_serve_call(const struct tq_frame *frame) {
  struct request request;
  if (!tq_unpack(frame, &request, sizeof request)) return;
  if (request.entry >= tq_entry_count || request.rows < 0 ||
      request.rows > tq_max_rows[request.entry] || request.flags > TQ_TRACE_ALL) {
    tq_refuse(TQ_REFUSED_ARGUMENTS);
    return;
  }
  bool by_call = request.flags & (TQ_TRACE_PROFILE | TQ_TRACE_STEP);
  tq_trace_begin(request.flags, tq_trace_capacity());
  tq_run_entry(request.entry, request.rows, by_call ? tq_trace_call : NULL);
  tq_trace_end();
}
