/* The GENERATE request: the token loop, with each step's tokens sent to the host.
 * generation/token_loop.py is the other end, and has written the rows of the first step.
 * PROFILE_STEP is one step with a trace, for generation/profiling_loop.py. */
#include <stddef.h>

#include "tq_generate.h"
#include "tq_protocol.h"
#include "tq_runtime.h"
#include "tq_trace.h"

#define MAX_PICKS 1022
#define MAX_VOCAB_SIZE (1u << 23)

struct request {
  uint64_t token_ids, positions, sequences, picks, logits; /* offsets in the io arena */
  struct tq_entry_pair body, head;
  uint32_t vocab_size;
  uint32_t rows;
  uint16_t pick_count, leaving_count;
  uint32_t end_id_count;
  uint64_t steps;
  struct tq_sampling sampling;
};

struct profile_request {
  struct request step;
  uint32_t flags;
  uint32_t trace_words;
};

/* The payload of TOKENS. */
static struct report {
  uint64_t sampling_ticks;
  uint32_t tokens[MAX_PICKS];
} report;
_Static_assert(sizeof report <= TQ_MAX_PAYLOAD, "a step's tokens must fit in one frame");

static bool takes(struct tq_entry_pair pair, uint64_t rows) {
  return pair.many < tq_entry_count && pair.one < tq_entry_count &&
         (int64_t)rows <= tq_max_rows[pair.many];
}

static bool in_io(uint64_t offset, uint64_t words) {
  uint64_t size = tq_config.io.size;
  return offset % 4 == 0 && offset <= size && words <= (size - offset) / 4;
}

static bool is_sound(const struct request *r, uint64_t trace_words) {
  uint64_t picks = r->pick_count;
  uint64_t seen_words = r->sampling.repetition_penalty == 1 ? 0 : TQ_SEEN_WORDS(r->vocab_size);
  uint64_t list_words = picks + r->end_id_count + picks * (r->leaving_count + seen_words);
  return r->rows >= 1 && picks <= r->rows && picks <= MAX_PICKS && r->vocab_size >= 1 &&
         r->vocab_size < MAX_VOCAB_SIZE && takes(r->body, r->rows) && takes(r->head, picks) &&
         in_io(r->token_ids, r->rows) && in_io(r->positions, r->rows) &&
         in_io(r->sequences, r->rows) && in_io(r->picks, picks) &&
         in_io(r->logits, picks * r->vocab_size) &&
         trace_words + list_words <= tq_trace_capacity();
}

static void send_tokens(const struct tq_batch *batch, uint64_t sampling_ticks) {
  report.sampling_ticks = sampling_ticks;
  size_t size = offsetof(struct report, tokens) + 4 * batch->pick_count;
  tq_send(TQ_FRAME_TOKENS, &report, (uint16_t)size);
}

static bool report_step(const struct tq_batch *batch, uint64_t sampling_ticks) {
  send_tokens(batch, sampling_ticks);
  return !tq_cancel_requested();
}

/* The trace ends with the sampling and the sending, as if they were two more kernels. */
static bool report_traced_step(const struct tq_batch *batch, uint64_t sampling_ticks) {
  tq_trace_call(TQ_NO_CALL);
  (void)sampling_ticks; /* the trace has them, and escaping them would vary the count of this call */
  send_tokens(batch, 0);
  tq_trace_call(TQ_NO_CALL);
  return false;
}

/* What is too long for a frame lies in the monitor region, after the room for a trace, if any. */
static void generate(const struct request *r, uint64_t trace_words) {
  const struct tq_decoder decoder = {
      r->token_ids, r->positions, r->sequences, r->picks, r->logits,
      r->body,      r->head,      r->vocab_size,
  };
  uint64_t *lists = tq_monitor()->trace + trace_words;
  uint64_t *leaving = lists + r->pick_count + r->end_id_count;
  const struct tq_batch batch = {
      .decoder = &decoder,
      .sampling = r->sampling,
      .pick_count = r->pick_count,
      .end_id_count = r->end_id_count,
      .seeds = lists,
      .end_ids = lists + r->pick_count,
      .leaving_count = r->leaving_count,
      .leaving = leaving,
      .seen = leaving + (size_t)r->pick_count * r->leaving_count,
      .tokens = report.tokens,
      .on_tokens = trace_words ? report_traced_step : report_step,
      .after_call = trace_words ? tq_trace_call : NULL,
  };
  tq_generate_batch(&batch, r->rows, r->steps);
}

void tq_serve_generate(const struct tq_frame *frame) {
  struct request request;
  if (!tq_unpack(frame, &request, sizeof request)) return;
  if (!is_sound(&request, 0)) {
    tq_refuse(TQ_REFUSED_ARGUMENTS);
    return;
  }
  generate(&request, 0);
  tq_send(TQ_FRAME_DONE, NULL, 0);
}

void tq_serve_profile_step(const struct tq_frame *frame) {
  struct profile_request request;
  if (!tq_unpack(frame, &request, sizeof request)) return;
  if (request.flags > TQ_TRACE_ALL || request.trace_words < tq_trace_width() ||
      !is_sound(&request.step, request.trace_words)) {
    tq_refuse(TQ_REFUSED_ARGUMENTS);
    return;
  }
  tq_trace_begin(request.flags, request.trace_words);
  generate(&request.step, request.trace_words);
  tq_trace_end();
}
