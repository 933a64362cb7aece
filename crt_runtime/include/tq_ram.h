/* RAM that may hold anything: clearing the arenas, and checking the weights a chunk at a time. */
#ifndef TQ_RAM_H
#define TQ_RAM_H

#include "tq_runtime.h"

/* Zeroes io, state and workspace. `now_and_then` may be null. */
void tq_clear_arenas(void (*now_and_then)(void));

/* One of tq_config.chunks. */
bool tq_ram_chunk_is_sound(uint64_t index);

/* Where the header of these weights differs from that of the image's own, or -1. */
int64_t tq_first_foreign_byte(const uint8_t *weights);

#endif
