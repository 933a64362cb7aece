/* Chooses the next token from one row of logits. */
#ifndef TQ_SAMPLER_H
#define TQ_SAMPLER_H

#include <stdint.h>

/* Applied in this order, as in transformers. */
struct tq_sampling {
  float repetition_penalty; /* 1 is none */
  float temperature;        /* 0 is greedy, with ties going to the lowest id */
  uint32_t top_k;           /* 0 keeps every token */
  float top_p;              /* 1 keeps every token */
};

/* Penalises, in place, each token whose bit is set in `seen`. */
void tq_penalize(float *logits, uint32_t count, const uint64_t *seen, float penalty);

/* The random bits for one position of a sequence. No state, so a batch cannot disturb them. */
uint64_t tq_random(uint64_t seed, uint32_t position);

enum { TQ_SAMPLER_GROUPS = 4096, TQ_SAMPLER_BUCKETS = 2048 };

/* Room to work in, which holds nothing between draws. */
struct tq_sampler {
  float peaks[TQ_SAMPLER_GROUPS];
  uint64_t buckets[TQ_SAMPLER_BUCKETS];
};

/* Draws from finite logits, of which there are fewer than 2^23. */
uint32_t tq_sample(struct tq_sampler *sampler, const float *logits, uint32_t count,
                   const struct tq_sampling *sampling, uint64_t random);

#endif
