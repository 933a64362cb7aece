/* Runs the automaton that `tvm-qwen export` made of the tokenizer's regular expressions. */
#include "tq_tokenizer.h"

size_t tq_match(struct tq_text text, uint32_t state) {
  size_t end_of_text = tq_unicode.kind_count, size = 0;
  for (size_t at = 0, next = 0; state; at = next) {
    size_t kind = at < text.size ? tq_run_of(tq_read_character(text, &next))->kind : end_of_text;
    uint32_t move = tq_moves[state * (end_of_text + 1) + kind];
    if (move % 2) size = at;
    state = move / 2;
  }
  return size;
}
