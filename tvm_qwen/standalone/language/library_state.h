/* What a language model adds to a library's context. */
#ifndef LIBRARY_STATE_H
#define LIBRARY_STATE_H

#include "tq_generator.h"

struct tq_library_state {
  struct tq_generator generator;
};

static inline void tq_forget_cache(struct tq_library_state *state) {
  tq_generator_forget(&state->generator);
}

#endif
