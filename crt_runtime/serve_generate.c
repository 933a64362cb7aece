/* The GENERATE request: the token loop. generation/token_loop.py is the other end.
 *
 * The host has written the rows of the first step, and picked those that end a sequence. Each step
 * runs the model, draws a token for every pick, sends them, and makes them the next step's rows.
 * PROFILE_STEP is one such step with a trace, for generation/profiling_loop.py. */
#include <stddef.h>

#include "tq_board.h"
#include "tq_protocol.h"
#include "tq_runtime.h"
#include "tq_sampler.h"
#include "tq_trace.h"

#define MAX_PICKS 1022
#define MAX_VOCAB_SIZE (1u << 23)

/* An entry for any number of rows, and a quicker one for a single row. */
struct entry_pair {
  uint32_t many, one;
};

struct request {
  uint64_t token_ids, positions, sequences, picks, logits; /* offsets in the io arena */
  struct entry_pair body, head;
  uint32_t vocab_size;
  uint32_t rows;
  uint32_t pick_count;
  uint32_t end_id_count;
  uint64_t steps;
  struct tq_sampling sampling;
};

struct profile_request {
  struct request step;
  uint32_t flags;
  uint32_t trace_words;
};

/* Hears of the end of each kernel, of the sampling, and of the step. Null unless profiling. */
typedef void (*observer)(uint32_t call);

/* What is too long for a frame lies in the monitor region, after the room for a trace, if any. */
struct lists {
  const uint64_t *seeds;   /* [pick_count] */
  const uint64_t *end_ids; /* [end_id_count] */
  uint64_t *seen;          /* [pick_count][seen_words]: a bit for each token so far */
  uint64_t seen_words;     /* 0 with no repetition penalty */
};

/* The payload of TOKENS. */
struct report {
  uint64_t sampling_ticks;
  uint32_t tokens[MAX_PICKS];
};
_Static_assert(sizeof(struct report) <= TQ_MAX_PAYLOAD, "a step's tokens must fit in one frame");

static struct lists lists_of(const struct request *request, uint64_t trace_words) {
  uint64_t *words = tq_monitor()->trace + trace_words;
  return (struct lists){
      .seeds = words,
      .end_ids = words + request->pick_count,
      .seen = words + request->pick_count + request->end_id_count,
      .seen_words = request->sampling.repetition_penalty == 1 ? 0 : (request->vocab_size + 63) / 64,
  };
}

static bool takes(struct entry_pair pair, uint64_t rows) {
  return pair.many < tq_entry_count && pair.one < tq_entry_count &&
         (int64_t)rows <= tq_entries[pair.many].max_rows;
}

static bool in_io(uint64_t offset, uint64_t words) {
  uint64_t size = tq_config.io.size;
  return offset % 4 == 0 && offset <= size && words <= (size - offset) / 4;
}

static bool is_sound(const struct request *r, uint64_t trace_words) {
  uint64_t picks = r->pick_count;
  uint64_t list_words = picks + r->end_id_count + picks * lists_of(r, 0).seen_words;
  return r->rows >= 1 && picks <= r->rows && picks <= MAX_PICKS && r->vocab_size >= 1 &&
         r->vocab_size < MAX_VOCAB_SIZE && takes(r->body, r->rows) && takes(r->head, picks) &&
         in_io(r->token_ids, r->rows) && in_io(r->positions, r->rows) &&
         in_io(r->sequences, r->rows) && in_io(r->picks, picks) &&
         in_io(r->logits, picks * r->vocab_size) &&
         trace_words + list_words <= tq_trace_capacity();
}

static void run(struct entry_pair pair, uint32_t rows, observer after) {
  tq_run_entry(rows == 1 ? pair.one : pair.many, rows, after);
}

static uint32_t *tensor(uint64_t offset) { return (uint32_t *)(tq_arenas.io + offset); }

/* Draws a token for the `index`th pick, and makes it the next step's row of that index. Picks
 * ascend, so no row is overwritten before it is read. */
static uint32_t advance(const struct request *request, const struct lists *lists, uint32_t index) {
  uint32_t row = tensor(request->picks)[index], vocab_size = request->vocab_size;
  uint32_t position = tensor(request->positions)[row] + 1;
  float *logits = (float *)tensor(request->logits) + (size_t)index * vocab_size;
  uint64_t *seen = lists->seen + index * lists->seen_words;

  float penalty = request->sampling.repetition_penalty;
  if (lists->seen_words) tq_penalize(logits, vocab_size, seen, penalty);
  uint64_t random = tq_random(lists->seeds[index], position);
  uint32_t token = tq_sample(logits, vocab_size, &request->sampling, random);
  if (lists->seen_words) seen[token / 64] |= 1ull << token % 64;

  tensor(request->token_ids)[index] = token;
  tensor(request->positions)[index] = position;
  tensor(request->sequences)[index] = tensor(request->sequences)[row];
  tensor(request->picks)[index] = index;
  return token;
}

/* Returns whether a sequence has ended. */
static bool step(const struct request *request, struct lists lists, uint32_t rows, observer after) {
  static struct report report;
  uint32_t picks = request->pick_count;
  run(request->body, rows, after);
  if (picks) run(request->head, picks, after);

  bool ended = false;
  uint64_t start = tq_board_ticks();
  for (uint32_t index = 0; index < picks; index++) {
    uint32_t token = report.tokens[index] = advance(request, &lists, index);
    for (uint32_t i = 0; i < request->end_id_count; i++) ended |= token == lists.end_ids[i];
  }
  report.sampling_ticks = tq_board_ticks() - start;
  if (after) after(TQ_NO_CALL);
  tq_send(TQ_FRAME_TOKENS, &report, (uint16_t)(offsetof(struct report, tokens) + 4 * picks));
  if (after) after(TQ_NO_CALL);
  return ended;
}

void tq_serve_generate(const struct tq_frame *frame) {
  struct request request;
  if (!tq_unpack(frame, &request, sizeof request)) return;
  if (!is_sound(&request, 0)) {
    tq_refuse(TQ_REFUSED_ARGUMENTS);
    return;
  }
  const struct lists lists = lists_of(&request, 0);
  /* The first step always runs, because the host counts its rows as cached from the start. */
  bool ended = step(&request, lists, request.rows, NULL) || request.pick_count == 0;
  for (uint64_t done = 1; done < request.steps && !ended && !tq_cancel_requested(); done++) {
    ended = step(&request, lists, request.pick_count, NULL);
  }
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
  const struct lists lists = lists_of(&request.step, request.trace_words);
  tq_trace_begin(request.flags, request.trace_words);
  step(&request.step, lists, request.step.rows, tq_trace_call);
  tq_trace_end();
}
