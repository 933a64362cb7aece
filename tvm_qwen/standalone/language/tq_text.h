/* UTF-8, and the tables of Unicode that a tokenizer needs. */
#ifndef TQ_TEXT_H
#define TQ_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct tq_text {
  const uint8_t *bytes;
  size_t size;
};
#define TQ_TEXT(literal) {(const uint8_t *)(literal), sizeof(literal) - 1}
#define TQ_REPLACEMENT 0xFFFD

static inline struct tq_text tq_slice(struct tq_text text, size_t start, size_t end) {
  return (struct tq_text){text.bytes + start, end - start};
}
bool tq_starts_with(struct tq_text text, struct tq_text prefix);

/* Negative, zero or positive, as `a` sorts before `b`, equals it or sorts after it. */
int tq_compare(struct tq_text a, struct tq_text b);

/* Reads the character at `*at`, and moves past it. A byte that starts none, or the longest start
 * of one that is not completed, reads as TQ_REPLACEMENT. */
uint32_t tq_read_character(struct tq_text text, size_t *at);

/* Returns the bytes written, which are at most 4. */
size_t tq_write_character(uint32_t character, uint8_t *bytes);

/* Joins bytes that come one by one into characters. Start it at zero. */
struct tq_utf8_stream {
  uint8_t bytes[4];
  size_t size;
};

/* Returns how many characters are now certain: 0, 1 or 2. */
size_t tq_utf8_push(struct tq_utf8_stream *stream, uint8_t byte, uint32_t characters[2]);

/* Ends the stream. Returns whether it held part of a character, which is one TQ_REPLACEMENT. */
bool tq_utf8_end(struct tq_utf8_stream *stream);

/* A run of characters that lasts until the next one starts. */
struct tq_run {
  uint32_t first;
  uint16_t kind; /* the tokenizer's patterns treat the characters of a kind alike */
  bool is_space;
  uint8_t combining_class;
};
struct tq_decomposition {
  uint32_t character, parts[4]; /* in full, and padded with zeros */
};
struct tq_composition {
  uint32_t first, second, character;
};

/* Each table ascends. None holds a pointer, which a loader would have to write. */
extern const struct tq_run tq_runs[];
extern const struct tq_decomposition tq_decompositions[];
extern const struct tq_composition tq_compositions[];
extern const struct tq_unicode {
  size_t kind_count, run_count, decomposition_count, composition_count;
} tq_unicode;

const struct tq_run *tq_run_of(uint32_t character);

/* Writes the NFC of valid UTF-8 to `normal`, and returns its size, which is at most three times
 * the text's. `work` has 4 words for each byte of the text. */
size_t tq_normalize(struct tq_text text, uint8_t *normal, uint32_t *work);

#endif
