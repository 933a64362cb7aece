/* The board's tokenizer on this machine, for check_tokenizer.py.
 *
 * Each request is three u32 (an `enum task`, size, words of work) and its bytes. Each reply is a
 * u32 count and that many u32: ids, characters or bytes. Every buffer has its exact size, so that a
 * sanitizer sees any overrun. */
#include <stdio.h>
#include <stdlib.h>

#include "tq_tokenizer.h"

static void reply(const uint32_t *values, size_t count) {
  fwrite(&(uint32_t){(uint32_t)count}, 4, 1, stdout);
  if (count != TQ_NO_ROOM) fwrite(values, 4, count, stdout);
}

enum task { ENCODE_PROMPT, ENCODE_FENCED, DETOKENIZE, SPELL };

static void encode(enum task task, struct tq_text text, size_t words) {
  size_t capacity = 8 * text.size + tq_tokenizer.leading_count + tq_tokenizer.trailing_count;
  uint32_t *work = malloc(4 * words), *ids = malloc(4 * capacity);
  reply(ids, (task == ENCODE_PROMPT ? tq_encode_prompt : tq_encode_fenced)(text, ids, capacity,
                                                                           work, words));
  free(work);
  free(ids);
}

static void keep(uint32_t value, void *user) { *(*(uint32_t **)user)++ = value; }

static void decode(enum task task, const uint32_t *ids, size_t count) {
  size_t room = 1;
  for (size_t i = 0; i < count; i++) room += tq_spelling(ids[i]).size;
  uint32_t *values = malloc(4 * room), *end = values;
  struct tq_detokenizer text = {.on_character = keep, .user = &end};
  for (size_t i = 0; i < count; i++) {
    const struct tq_text spelling = (i ? tq_spelling : tq_first_spelling)(ids[i]);
    if (task == DETOKENIZE) tq_detokenize(&text, ids[i]);
    for (size_t at = 0; task == SPELL && at < spelling.size; at++) keep(spelling.bytes[at], &end);
  }
  tq_detokenize_end(&text);
  reply(values, (size_t)(end - values));
  free(values);
}

int main(void) {
  for (uint32_t head[3]; fread(head, sizeof head, 1, stdin) == 1;) {
    size_t size = head[1];
    void *bytes = malloc(size);
    if (fread(bytes, 1, size, stdin) != size) return 1;
    if (head[0] >= DETOKENIZE) decode(head[0], bytes, size / 4);
    else encode(head[0], (struct tq_text){bytes, size}, head[2] ? head[2] : TQ_ENCODE_WORDS(size));
    free(bytes);
  }
  return 0;
}
