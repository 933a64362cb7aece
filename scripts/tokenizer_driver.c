/* The board's tokenizer on this machine, for check_tokenizer.py.
 *
 * Each request is three u32 (decode or not, size, words of work) and its bytes. Each reply is a
 * u32 count and that many u32: ids, or characters. Every buffer has its exact size, so that a
 * sanitizer sees any overrun. */
#include <stdio.h>
#include <stdlib.h>

#include "tq_tokenizer.h"

static void reply(const uint32_t *values, size_t count) {
  fwrite(&(uint32_t){(uint32_t)count}, 4, 1, stdout);
  if (count != TQ_NO_ROOM) fwrite(values, 4, count, stdout);
}

static void encode(struct tq_text text, size_t words) {
  size_t capacity = 3 * text.size + tq_tokenizer.leading_count + tq_tokenizer.trailing_count;
  uint32_t *work = malloc(4 * words), *ids = malloc(4 * capacity);
  reply(ids, tq_encode_prompt(text, ids, capacity, work, words));
  free(work);
  free(ids);
}

static void decode(const uint32_t *ids, size_t count) {
  size_t size = 0, room = 1;
  for (size_t i = 0; i < count; i++) room += tq_spelling(ids[i]).size;
  uint32_t *characters = malloc(4 * room);
  struct tq_utf8_stream stream = {0};
  for (size_t i = 0; i < count; i++) {
    const struct tq_text spelling = tq_spelling(ids[i]);
    for (size_t at = 0; at < spelling.size && !tq_is_special(ids[i]); at++) {
      size += tq_utf8_push(&stream, spelling.bytes[at], characters + size);
    }
  }
  if (tq_utf8_end(&stream)) characters[size++] = TQ_REPLACEMENT;
  reply(characters, size);
  free(characters);
}

int main(void) {
  for (uint32_t head[3]; fread(head, sizeof head, 1, stdin) == 1;) {
    size_t size = head[1];
    void *bytes = malloc(size);
    if (fread(bytes, 1, size, stdin) != size) return 1;
    if (head[0]) decode(bytes, size / 4);
    else encode((struct tq_text){bytes, size}, head[2] ? head[2] : TQ_ENCODE_WORDS(size));
    free(bytes);
  }
  return 0;
}
