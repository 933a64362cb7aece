#include "tq_generate.h"

#include <stddef.h>

#include "tq_cycles.h"

static enum tq_fault run(struct tq_context *context, struct tq_entry_pair pair, uint32_t rows) {
  return tq_run(context, rows == 1 ? pair.one : pair.many, rows);
}

static uint64_t now(const struct tq_context *context) {
  return context->clock ? context->clock() : 0;
}

/* Takes the first of `leaving` out of `seen`, and moves the others up. */
static void slide(uint64_t *seen, uint32_t vocab_size, uint64_t *leaving, uint32_t count,
                  uint32_t drawn) {
  if (leaving[0] < vocab_size) seen[leaving[0] / 64] &= ~(1ull << leaving[0] % 64);
  for (uint32_t i = 1; i <= count; i++) {
    leaving[i - 1] = i < count && leaving[i] != drawn ? leaving[i] : TQ_NONE_LEAVES;
  }
}

/* Draws a token for the `index`th pick, and makes it the next step's row of that index. Picks
 * ascend, so no row is overwritten before it is read. */
static uint32_t advance(struct tq_context *context, const struct tq_batch *batch, uint32_t index) {
  const struct tq_decoder *decoder = batch->decoder;
  uint32_t row = tq_tensor_in(context, decoder->picks)[index], vocab_size = decoder->vocab_size;
  uint32_t position = tq_tensor_in(context, decoder->positions)[row] + 1;
  float *logits = (float *)tq_tensor_in(context, decoder->logits) + (size_t)index * vocab_size;

  float penalty = batch->sampling.repetition_penalty;
  uint64_t *seen = penalty == 1 ? NULL : batch->seen + (size_t)index * TQ_SEEN_WORDS(vocab_size);
  if (seen) tq_penalize(logits, vocab_size, seen, penalty);
  uint64_t random = tq_random(batch->seeds[index], position);
  uint32_t token = tq_sample(context->sampler, logits, vocab_size, &batch->sampling, random);
  uint32_t count = batch->leaving_count;
  if (seen && count) slide(seen, vocab_size, batch->leaving + (size_t)index * count, count, token);
  if (seen) seen[token / 64] |= 1ull << token % 64;

  tq_tensor_in(context, decoder->token_ids)[index] = token;
  tq_tensor_in(context, decoder->positions)[index] = position;
  tq_tensor_in(context, decoder->sequences)[index] = tq_tensor_in(context, decoder->sequences)[row];
  tq_tensor_in(context, decoder->picks)[index] = index;
  return token;
}

/* Returns whether another step may follow. */
static bool step(struct tq_context *context, const struct tq_batch *batch, uint32_t rows) {
  if (run(context, batch->decoder->body, rows)) return false;
  if (batch->pick_count && run(context, batch->decoder->head, batch->pick_count)) return false;

  bool ended = batch->pick_count == 0;
  uint64_t start = now(context);
  TQ_MODEL_START();
  for (uint32_t index = 0; index < batch->pick_count; index++) {
    uint32_t token = batch->tokens[index] = advance(context, batch, index);
    for (uint32_t i = 0; i < batch->end_id_count; i++) ended |= token == batch->end_ids[i];
  }
  return batch->on_tokens(batch, now(context) - start) && !ended;
}

enum tq_fault tq_run_batch(struct tq_context *context, const struct tq_batch *batch, uint32_t rows,
                           uint64_t steps) {
  for (uint64_t done = 1; step(context, batch, rows) && done < steps; done++) {
    rows = batch->pick_count;
  }
  return context->failure.fault;
}
