/* A user's own program, in place of an exported project's example. It prints every output's bits. */
#include <stddef.h>

#include "model.h"
#include "tq_board.h"
#include "tq_runtime.h"

enum { TOKENS = 7, VOCABULARY = 37 };

static const int64_t ids[TOKENS] = {5, 17, 36, 0, 17, 9, 22};
static union {
  float values[TOKENS * VOCABULARY];
  uint8_t bytes[sizeof(float) * TOKENS * VOCABULARY];
} logits;

static void print_hex(uint64_t value, int digits) {
  while (digits--) tq_board_write_byte((uint8_t)"0123456789abcdef"[value >> 4 * digits & 15]);
}

int tq_main(void) {
  const struct tq_model_forward_tensors tensors = {.in_ids = ids, .out_logits = logits.values};
  uint64_t start = tq_board_ticks();
  tq_model_forward(&tensors, &tq_arenas, 1);
  for (size_t i = 0; i < sizeof logits.bytes; i++) print_hex(logits.bytes[i], 2);
  tq_board_write_byte('\n');
  return tq_board_ticks() > start ? 0 : 1;
}

_Noreturn void tq_on_fault(const struct tq_fault_report *report) {
  print_hex(report->fault, 8);
  print_hex(report->call, 8);
  print_hex((uint64_t)report->detail, 16);
  print_hex(report->pc, 16);
  tq_board_power_off(1);
}
