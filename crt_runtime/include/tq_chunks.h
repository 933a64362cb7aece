/* Checks the weights a chunk at a time. */
#ifndef TQ_CHUNKS_H
#define TQ_CHUNKS_H

#include <stdbool.h>
#include <stdint.h>

/* A part of any memory, from a base such as the start of RAM. Below that, the offset wraps. */
struct tq_region {
  uint64_t offset;
  uint64_t size;
};

/* How the weights are cut up to be checked and loaded, as package/chunks.py has it. */
struct tq_chunks {
  const struct tq_region *spans; /* the weights region, but for the board's holes and `hashes` */
  uint64_t span_count;
  uint64_t bytes;          /* of a chunk, unless its span ends first */
  struct tq_region hashes; /* a u64 for each chunk */
  uint64_t hash_of_hashes;
};

/* Chunk 0 is the table of the others' hashes, so they can be judged only once it is sound. */
uint64_t tq_chunk_count(const struct tq_chunks *chunks);
struct tq_region tq_chunk(const struct tq_chunks *chunks, uint64_t index);
bool tq_chunk_is_sound(const struct tq_chunks *chunks, const uint8_t *base, uint64_t index);

#endif
