/* Normalization Form C: decompose, put the marks in order, and compose. */
#include "tq_text.h"

/* Hangul syllables are made of a leading, a vowel and perhaps a trailing letter, by arithmetic. */
enum { SYLLABLE = 0xAC00, LEADING = 0x1100, VOWEL = 0x1161, TRAILING = 0x11A7 };
enum { LEADINGS = 19, VOWELS = 21, TRAILINGS = 28, SYLLABLES = LEADINGS * VOWELS * TRAILINGS };

/* In the work, a character carries its combining class in its top byte. */
static uint32_t with_class(uint32_t c) { return (uint32_t)tq_run_of(c)->combining_class << 24 | c; }
static uint32_t class_of(uint32_t entry) { return entry >> 24; }
static uint32_t character_of(uint32_t entry) { return entry & 0xFFFFFF; }

/* A syllable is left whole, since it would only be composed again. */
static size_t decompose(uint32_t character, uint32_t *entries) {
  for (size_t low = 0, high = tq_unicode.decomposition_count; low < high;) {
    size_t middle = (low + high) / 2, count = 0;
    const struct tq_decomposition *found = &tq_decompositions[middle];
    if (found->character == character) {
      for (; count < 4 && found->parts[count]; count++) {
        entries[count] = with_class(found->parts[count]);
      }
      return count;
    }
    if (found->character < character) low = middle + 1;
    else high = middle;
  }
  entries[0] = with_class(character);
  return 1;
}

/* A stable sort with one pass for each class, so that a long run of marks takes linear time. */
static void sort_marks(uint32_t *marks, size_t count, uint32_t *spare) {
  size_t sorted = 0;
  for (uint32_t current = 0, next; sorted < count; current = next) {
    next = UINT32_MAX;
    for (size_t i = 0; i < count; i++) {
      uint32_t own = class_of(marks[i]);
      if (own == current) spare[sorted++] = marks[i];
      if (own > current && own < next) next = own;
    }
  }
  for (size_t i = 0; i < count; i++) marks[i] = spare[i];
}

/* The character that two make, or 0. */
static uint32_t compose(uint32_t first, uint32_t second) {
  if (first - LEADING < LEADINGS && second - VOWEL < VOWELS) {
    return SYLLABLE + ((first - LEADING) * VOWELS + second - VOWEL) * TRAILINGS;
  }
  if (first - SYLLABLE < SYLLABLES && (first - SYLLABLE) % TRAILINGS == 0 &&
      second - (TRAILING + 1) < TRAILINGS - 1) {
    return first + second - TRAILING;
  }
  for (size_t low = 0, high = tq_unicode.composition_count; low < high;) {
    size_t middle = (low + high) / 2;
    const struct tq_composition *found = &tq_compositions[middle];
    if (found->first == first && found->second == second) return found->character;
    if (found->first < first || (found->first == first && found->second < second)) low = middle + 1;
    else high = middle;
  }
  return 0;
}

static size_t compose_all(uint32_t *entries, size_t count) {
  size_t kept = 0;
  uint32_t *starter = NULL;
  for (size_t i = 0; i < count; i++) {
    uint32_t entry = entries[i];
    bool reaches = starter && (starter == &entries[kept - 1] ||
                               class_of(entries[kept - 1]) < class_of(entry));
    uint32_t joined = reaches ? compose(*starter, character_of(entry)) : 0;
    if (joined) {
      *starter = joined;
      continue;
    }
    if (class_of(entry) == 0) starter = &entries[kept];
    entries[kept++] = entry;
  }
  return kept;
}

size_t tq_normalize(struct tq_text text, uint8_t *normal, uint32_t *work) {
  size_t count = 0, size = 0;
  for (size_t at = 0; at < text.size;) {
    count += decompose(tq_read_character(text, &at), work + count);
  }
  for (size_t start = 0, end; start < count; start = end + 1) {
    for (end = start; end < count && class_of(work[end]);) end++;
    sort_marks(work + start, end - start, work + count);
  }
  count = compose_all(work, count);
  for (size_t i = 0; i < count; i++) size += tq_write_character(character_of(work[i]), normal + size);
  return size;
}
