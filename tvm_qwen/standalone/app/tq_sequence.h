/* Generation on the program's one context. */
#ifndef TQ_SEQUENCE_H
#define TQ_SEQUENCE_H

#include "tq_generator.h"

struct tq_generator *tq_program_generator(void);

/* tq_generator_run on that generator. */
enum tq_finish tq_generate(const uint32_t *prompt, uint32_t length, const struct tq_generation *how);

#endif
