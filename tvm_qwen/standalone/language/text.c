#include "tq_text.h"

bool tq_starts_with(struct tq_text text, struct tq_text prefix) {
  return prefix.size <= text.size && !tq_compare(tq_slice(text, 0, prefix.size), prefix);
}

int tq_compare(struct tq_text a, struct tq_text b) {
  for (size_t i = 0; i < a.size && i < b.size; i++) {
    if (a.bytes[i] != b.bytes[i]) return a.bytes[i] - b.bytes[i];
  }
  return (a.size > b.size) - (a.size < b.size);
}

/* The bytes in a character that starts with this one, or 0 if none does. */
static size_t size_of(uint8_t lead) {
  return lead < 0x80 ? 1 : lead < 0xC2 ? 0 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : lead < 0xF5 ? 4 : 0;
}

/* The second byte rules out overlong forms, surrogates, and all past U+10FFFF. */
static bool continues(uint8_t lead, size_t index, uint8_t byte) {
  uint8_t low = index > 1 ? 0x80 : lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = index > 1 ? 0xBF : lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  return low <= byte && byte <= high;
}

uint32_t tq_read_character(struct tq_text text, size_t *at) {
  uint8_t lead = text.bytes[(*at)++];
  size_t size = size_of(lead);
  if (size <= 1) return size ? lead : TQ_REPLACEMENT;
  uint32_t character = lead & 0x7F >> size;
  for (size_t index = 1; index < size; index++) {
    if (*at == text.size || !continues(lead, index, text.bytes[*at])) return TQ_REPLACEMENT;
    character = character << 6 | (text.bytes[(*at)++] & 0x3F);
  }
  return character;
}

size_t tq_write_character(uint32_t character, uint8_t *bytes) {
  size_t size = character < 0x80 ? 1 : character < 0x800 ? 2 : character < 0x10000 ? 3 : 4;
  for (size_t i = size - 1; i > 0; i--, character >>= 6) bytes[i] = 0x80 | (character & 0x3F);
  bytes[0] = (uint8_t)(size == 1 ? character : 0xFF00u >> size | character);
  return size;
}

size_t tq_utf8_push(struct tq_utf8_stream *stream, uint8_t byte, uint32_t characters[2]) {
  size_t count = 0;
  if (stream->size && !continues(stream->bytes[0], stream->size, byte)) {
    characters[count++] = TQ_REPLACEMENT;
    stream->size = 0;
  }
  stream->bytes[stream->size++] = byte;
  if (stream->size >= size_of(stream->bytes[0])) {
    size_t at = 0;
    characters[count++] = tq_read_character((struct tq_text){stream->bytes, stream->size}, &at);
    stream->size = 0;
  }
  return count;
}

bool tq_utf8_end(struct tq_utf8_stream *stream) {
  bool is_cut = stream->size;
  stream->size = 0;
  return is_cut;
}

const struct tq_run *tq_run_of(uint32_t character) {
  size_t low = 0, high = tq_unicode.run_count;
  while (high - low > 1) {
    size_t middle = (low + high) / 2;
    *(tq_runs[middle].first <= character ? &low : &high) = middle;
  }
  return &tq_runs[low];
}
