/* Splits text into words, as these regular expressions do.
 *
 * GPT-2:  's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
 * Qwen:   (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|
 *         \s*[\r\n]+|\s+(?!\S)|\s+ */
#include "tq_tokenizer.h"

enum { OTHER = 0, END = -1, LONG_S = 0x17F };

/* The kind of the character at `*at`, which is then passed. */
static int read_kind(struct tq_text text, size_t *at) {
  if (*at == text.size) return END;
  return tq_run_of(tq_read_character(text, at))->classes & (TQ_LETTER | TQ_NUMBER | TQ_SPACE);
}

static int kind_at(struct tq_text text, size_t at) { return read_kind(text, &at); }

static size_t skip(struct tq_text text, size_t at, int kind) {
  for (size_t next = at; read_kind(text, &next) == kind;) at = next;
  return at;
}

static bool is_newline(uint8_t byte) { return byte == '\r' || byte == '\n'; }

static uint32_t folded(uint32_t c) { return c == LONG_S ? 's' : c - 'A' < 26 ? c - 'A' + 'a' : c; }

static size_t contraction_size(struct tq_text text, bool any_case) {
  static const char endings[][3] = {"s", "t", "re", "ve", "m", "ll", "d"};
  if (text.bytes[0] != '\'') return 0;
  for (size_t i = 0; i < sizeof endings / sizeof *endings; i++) {
    size_t at = 1;
    const char *letter = endings[i];
    for (; *letter && at < text.size; letter++) {
      uint32_t character = tq_read_character(text, &at);
      if ((any_case ? folded(character) : character) != (uint32_t)*letter) break;
    }
    if (!*letter) return at;
  }
  return 0;
}

/* \s+(?!\S)|\s+, which leaves the last of several spaces to the word that follows. */
static size_t spaces_size(struct tq_text text) {
  size_t end = skip(text, 0, TQ_SPACE), last = end - 1;
  while ((text.bytes[last] & 0xC0) == 0x80) last--;
  return end < text.size && last > 0 ? last : end;
}

static size_t gpt2_word_size(struct tq_text text) {
  size_t start = text.bytes[0] == ' ';
  int kind = kind_at(text, start);
  return kind == TQ_SPACE || kind == END ? spaces_size(text) : skip(text, start, kind);
}

static size_t qwen_word_size(struct tq_text text) {
  size_t second = 0, start = text.bytes[0] == ' ';
  int kind = read_kind(text, &second);
  if (kind == TQ_NUMBER) return second;
  if (kind == TQ_LETTER || (!is_newline(text.bytes[0]) && kind_at(text, second) == TQ_LETTER)) {
    return skip(text, second, TQ_LETTER);
  }
  if (kind_at(text, start) == OTHER) {
    size_t end = skip(text, start, OTHER);
    while (end < text.size && is_newline(text.bytes[end])) end++;
    return end;
  }
  for (size_t end = skip(text, 0, TQ_SPACE); end > 0; end--) {
    if (is_newline(text.bytes[end - 1])) return end;
  }
  return spaces_size(text);
}

size_t tq_word_size(struct tq_text text, enum tq_pattern pattern) {
  size_t size = contraction_size(text, pattern == TQ_PATTERN_QWEN);
  return size ? size : pattern == TQ_PATTERN_QWEN ? qwen_word_size(text) : gpt2_word_size(text);
}
