/* The steps of encoding, in the order of Hugging Face's tokenizers: added tokens, NFC, the added
 * tokens that are normalized, digits, words, merges. Each step hands its pieces to the next. */
#include "tq_tokenizer.h"

struct output {
  uint32_t *ids;
  size_t count, capacity;
  bool is_plain, is_prompt, lacks_room;
};

/* What is left of the caller's work. A step takes what it needs from its own copy. */
struct work {
  uint32_t *words;
  size_t count;
};

typedef void (*step)(struct tq_text text, struct work work, struct output *output);

static void emit(struct output *output, uint32_t id) {
  if (output->count < output->capacity) output->ids[output->count] = id;
  output->count++;
}

static bool has_room(struct work work, size_t words, struct output *output) {
  output->lacks_room |= words > work.count;
  return !output->lacks_room;
}

static size_t words_for(size_t bytes) { return (bytes + 3) / 4; }

static struct work after(struct work work, size_t bytes) {
  return (struct work){work.words + words_for(bytes), work.count - words_for(bytes)};
}

static void encode_words(struct tq_text text, struct work work, struct output *output) {
  for (size_t at = 0, size; at < text.size; at += size) {
    size = tq_word_size(tq_slice(text, at, text.size), tq_tokenizer.pattern);
    if (!has_room(work, TQ_MERGE_WORDS(size), output)) return;
    size_t count = tq_merge_word(tq_slice(text, at, at + size), work.words);
    for (size_t i = 0; i < count; i++) emit(output, work.words[i]);
  }
}

static void split_digits(struct tq_text text, struct work work, struct output *output) {
  size_t start = 0;
  for (size_t at = 0, next = 0; tq_tokenizer.splits_digits && at < text.size; at = next) {
    if (!(tq_run_of(tq_read_character(text, &next))->classes & TQ_DIGIT)) continue;
    encode_words(tq_slice(text, start, at), work, output);
    encode_words(tq_slice(text, at, next), work, output);
    start = next;
  }
  encode_words(tq_slice(text, start, text.size), work, output);
}

static const struct tq_added_token *added_token_at(struct tq_text text, bool is_normalized) {
  for (size_t i = 0; i < tq_tokenizer.added_count; i++) {
    const struct tq_added_token *token = &tq_added_tokens[i];
    const struct tq_text own = {tq_added_texts + token->start, token->size};
    if (token->is_normalized == is_normalized && tq_starts_with(text, own)) return token;
  }
  return NULL;
}

static bool is_text(const struct tq_added_token *token, const struct output *output) {
  return (token->is_reserved && output->is_plain) ||
         (token->is_special && tq_tokenizer.splits_special_tokens);
}

static void split_added(struct tq_text text, bool is_normalized, step next, struct work work,
                        struct output *output) {
  size_t start = 0;
  for (size_t at = 0; at < text.size;) {
    const struct tq_added_token *token = added_token_at(tq_slice(text, at, text.size), is_normalized);
    if (token && !is_text(token, output)) {
      next(tq_slice(text, start, at), work, output);
      emit(output, token->id);
      start = at + token->size;
    }
    at += token ? token->size : 1;
  }
  next(tq_slice(text, start, text.size), work, output);
}

static void normalize(struct tq_text text, struct work work, struct output *output) {
  if (tq_tokenizer.normalizes) {
    if (!has_room(work, words_for(3 * text.size) + 4 * text.size, output)) return;
    uint8_t *normal = (uint8_t *)work.words;
    text = (struct tq_text){normal, tq_normalize(text, normal, after(work, 3 * text.size).words)};
    work = after(work, text.size);
  }
  split_added(text, true, split_digits, work, output);
}

static size_t encode(struct tq_text text, struct work work, struct output output) {
  uint8_t *valid = (uint8_t *)work.words;
  size_t size = 0;
  for (size_t at = 0; at < text.size;) {
    if (!has_room(work, words_for(size + 4), &output)) return TQ_NO_ROOM;
    size += tq_write_character(tq_read_character(text, &at), valid + size);
  }
  size_t leading = output.is_prompt ? tq_tokenizer.leading_count : 0;
  size_t trailing = output.is_prompt ? tq_tokenizer.trailing_count : 0;
  for (size_t i = 0; i < leading; i++) emit(&output, tq_ids_around[i]);
  split_added((struct tq_text){valid, size}, false, normalize, after(work, size), &output);
  for (size_t i = 0; i < trailing; i++) emit(&output, tq_ids_around[leading + i]);
  return output.lacks_room ? TQ_NO_ROOM : output.count;
}

size_t tq_encode(struct tq_text text, uint32_t *ids, size_t capacity, uint32_t *words, size_t count) {
  const struct output output = {.ids = ids, .capacity = capacity};
  return encode(text, (struct work){words, count}, output);
}

size_t tq_encode_plain(struct tq_text text, uint32_t *ids, size_t capacity, uint32_t *words,
                       size_t count) {
  const struct output output = {.ids = ids, .capacity = capacity, .is_plain = true};
  return encode(text, (struct work){words, count}, output);
}

size_t tq_encode_prompt(struct tq_text text, uint32_t *ids, size_t capacity, uint32_t *words,
                        size_t count) {
  const struct output output = {.ids = ids, .capacity = capacity, .is_prompt = true};
  return encode(text, (struct work){words, count}, output);
}

struct tq_text tq_spelling(uint32_t id) {
  if (id >= tq_tokenizer.id_count) return (struct tq_text){tq_spellings, 0};
  const uint32_t *first = &tq_first_byte[id];
  return (struct tq_text){tq_spellings + first[0], first[1] - first[0]};
}

bool tq_is_special(uint32_t id) {
  for (size_t i = 0; i < tq_tokenizer.added_count; i++) {
    if (tq_added_tokens[i].id == id) return tq_added_tokens[i].is_special;
  }
  return false;
}
