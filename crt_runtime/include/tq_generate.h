/* The token loop of a language model. It knows nothing of frames or of a host. */
#ifndef TQ_GENERATE_H
#define TQ_GENERATE_H

#include <stdbool.h>
#include <stdint.h>

#include "tq_model.h"
#include "tq_sampler.h"

/* An entry for any number of rows, and a quicker one for a single row. */
struct tq_entry_pair {
  uint32_t many, one;
};

/* Where a model's tensors and entries are. A row is a token, with its position and sequence. The
 * body runs all rows, and the head turns those that `picks` names into logits. */
struct tq_decoder {
  uint64_t token_ids, positions, sequences, picks, logits; /* offsets in the io arena */
  struct tq_entry_pair body, head;
  uint32_t vocab_size;
};

/* The words of a set that has a bit for each token. */
#define TQ_SEEN_WORDS(vocab_size) (((vocab_size) + 63) / 64)

#define TQ_NONE_LEAVES UINT64_MAX

/* Sequences that advance together. Each has one pick: the row that ends it. */
struct tq_batch {
  const struct tq_decoder *decoder;
  struct tq_sampling sampling;
  uint32_t pick_count;
  uint32_t end_id_count;
  const uint64_t *seeds;   /* [pick_count] */
  const uint64_t *end_ids; /* [end_id_count] */
  uint64_t *seen;          /* [pick_count][TQ_SEEN_WORDS]: unused with no repetition penalty */
  uint32_t *tokens;        /* [pick_count]: gets those of each step */

  /* Where the penalty covers only the latest tokens: the one that leaves `seen` after each step,
   * or TQ_NONE_LEAVES. A token that is drawn again stays. */
  uint32_t leaving_count;
  uint64_t *leaving; /* [pick_count][leaving_count] */

  /* Hears of each step's tokens, and returns whether to go on. */
  bool (*on_tokens)(const struct tq_batch *batch, uint64_t sampling_ticks);
  /* Unless null, hears from tq_generate_batch of the end of each kernel call. */
  void (*after_call)(uint32_t call);
  void *user;
};

/* One of the decoder's tensors of whole numbers. */
static inline uint32_t *tq_tensor_in(const struct tq_context *context, uint64_t offset) {
  return (uint32_t *)(context->memory.io + offset);
}

/* The caller has written `rows` rows, and the picks in ascending order. Each step runs the model,
 * draws a token for every pick, and makes those the next step's rows. The first step always runs.
 * The last is the `steps`th, one that draws an end id, or one that `on_tokens` ends. */
enum tq_fault tq_run_batch(struct tq_context *context, const struct tq_batch *batch, uint32_t rows,
                           uint64_t steps);

/* The same two in the program's one context, where a fault goes to tq_on_fault. */
uint32_t *tq_tensor(uint64_t offset);
void tq_generate_batch(const struct tq_batch *batch, uint32_t rows, uint64_t steps);

#endif
