#include "tq_runtime.h"
#include "tq_sequence.h"

static bool run(void *model, const struct tq_batch *batch, uint32_t rows, uint64_t steps) {
  (void)model;
  tq_generate_batch(batch, rows, steps);
  return true;
}

struct tq_generator *tq_program_generator(void) {
  static struct tq_generator generator;
  generator.loop = (struct tq_token_loop){.run = run, .io = tq_arenas.io};
  return &generator;
}

enum tq_finish tq_generate(const uint32_t *prompt, uint32_t length, const struct tq_generation *how) {
  return tq_generator_run(tq_program_generator(), prompt, length, how);
}
