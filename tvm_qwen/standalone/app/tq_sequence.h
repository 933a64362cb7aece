/* Generates from one prompt at a time, and keeps the KV cache between prompts. */
#ifndef TQ_SEQUENCE_H
#define TQ_SEQUENCE_H

#include "language_model.h"
#include "tq_generate.h"

enum tq_finish {
  TQ_FINISH_END_ID,
  TQ_FINISH_STOPPED, /* by `on_token` */
  TQ_FINISH_LENGTH,  /* `max_new_tokens` */
  TQ_FINISH_CONTEXT, /* prompt and answer fill TQ_MAX_LENGTH */
  TQ_FINISH_REFUSED, /* the prompt is empty, fills the context, or has an id the model lacks */
};

struct tq_generation {
  struct tq_sampling sampling;
  uint64_t seed;
  uint64_t max_new_tokens; /* 0 is no limit */
  const uint64_t *end_ids;
  uint32_t end_id_count;

  /* Hears of each token, an end id too, and returns whether to go on. */
  bool (*on_token)(uint32_t id, void *user);
  /* Unless null, hears of the end of each kernel call: a place to poll a device. */
  void (*after_call)(uint32_t call);
  void *user;
};

/* Computes only what follows the prefix shared with the last prompt and its answer. */
enum tq_finish tq_generate(const uint32_t *prompt, uint32_t length, const struct tq_generation *how);

#endif
