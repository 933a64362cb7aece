/* Generates from one prompt at a time, and keeps the cache between prompts. */
#ifndef TQ_GENERATOR_H
#define TQ_GENERATOR_H

#include "language_model.h"
#include "tq_generate.h"

enum tq_finish {
  TQ_FINISH_END_ID,
  TQ_FINISH_STOPPED, /* by `on_token` */
  TQ_FINISH_LENGTH,  /* `max_new_tokens` */
  TQ_FINISH_CONTEXT, /* prompt and answer fill TQ_MAX_LENGTH */
  TQ_FINISH_REFUSED, /* the prompt is empty, fills the context, or has an id the model lacks */
  TQ_FINISH_FAULT,   /* the token loop failed; a program's faults go to tq_on_fault instead */
};

struct tq_generation {
  struct tq_sampling sampling;
  uint64_t seed;
  uint64_t max_new_tokens; /* 0 is no limit */
  const uint64_t *end_ids;
  uint32_t end_id_count;
  /* Unless 0, how many of its tokens the next prompt will begin with. */
  uint32_t settled;

  /* Unless null, hears of each token, an end id too, and returns whether to go on. */
  bool (*on_token)(uint32_t id, void *user);
  /* Unless null, hears of the end of each kernel call: a place to poll a device. */
  void (*after_call)(uint32_t call);
  void *user;
};

/* `run` is tq_generate_batch on the context `model`, and returns false after a fault. */
struct tq_token_loop {
  bool (*run)(void *model, const struct tq_batch *batch, uint32_t rows, uint64_t steps);
  void *model;
  uint8_t *io; /* that context's arena */
};

/* Where a sequence's recurrent state lies after each position: in the slot `resumed` before
 * `start`, then in `kept` before `cut`, and then in `own`. */
struct tq_slot_route {
  uint32_t own, kept, cut, resumed, start;
};

/* Start it at zero, but for its `loop`. */
struct tq_generator {
  struct tq_token_loop loop;
  uint32_t ids[TQ_MAX_LENGTH]; /* the last prompt and its answer */
  uint32_t length, prompt_length;
  uint32_t cached; /* how many of the ids have their keys and values in the cache */
  uint32_t kept;   /* after how many of them the snapshot of any recurrent state stands */
  uint32_t reused; /* how many of the prompt's were there already */
  uint64_t seen[TQ_SEEN_WORDS(TQ_VOCAB_SIZE)];
  const struct tq_generation *how;
  enum tq_finish finish;
};

/* Computes only what follows the prefix shared with the last prompt and its answer. */
enum tq_finish tq_generator_run(struct tq_generator *generator, const uint32_t *prompt,
                                uint32_t length, const struct tq_generation *how);

/* The next prompt is computed in full. */
static inline void tq_generator_forget(struct tq_generator *generator) { generator->cached = 0; }

#endif
