/* The token loop in the program's one context. */
#include "tq_generate.h"
#include "tq_runtime.h"

uint32_t *tq_tensor(uint64_t offset) { return tq_tensor_in(&tq_program, offset); }

void tq_generate_batch(const struct tq_batch *batch, uint32_t rows, uint64_t steps) {
  static struct tq_sampler sampler;
  tq_program.sampler = &sampler;
  tq_after_call = batch->after_call;
  if (tq_run_batch(&tq_program, batch, rows, steps)) tq_raise_failure();
  tq_after_call = 0;
}
