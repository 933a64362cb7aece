/* RAM that may hold anything: clearing the arenas, and checking the weights a chunk at a time. */
#ifndef TQ_RAM_H
#define TQ_RAM_H

#include "tq_runtime.h"

/* Zeroes io, state and workspace. `now_and_then` may be null. */
void tq_clear_arenas(void (*now_and_then)(void));

/* Chunk 0 is the table of the others' hashes, so they can be judged only once it is sound. */
uint64_t tq_chunk_count(void);
struct tq_region tq_chunk(uint64_t index);
bool tq_chunk_is_sound(uint64_t index);

#endif
