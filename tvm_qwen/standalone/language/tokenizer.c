/* Encoding, by the steps that Hugging Face's tokenizers takes for the same tokenizer.json. */
#include "tq_tokenizer.h"

struct output {
  uint32_t *ids;
  size_t count, capacity;
  bool is_plain, is_fenced, is_prompt, lacks_room;
};

/* A piece of the text, the step that it has come to, and what is left of the caller's work. */
struct piece {
  struct tq_text text;
  bool is_first;
  const struct tq_step *step;
  uint32_t *work;
  size_t words;
};

static void take_step(const struct piece *piece, struct output *output);

static void emit(struct output *output, uint32_t id) {
  if (output->count < output->capacity) output->ids[output->count] = id;
  output->count++;
}

static bool has_room(const struct piece *piece, size_t words, struct output *output) {
  output->lacks_room |= words > piece->words;
  return !output->lacks_room;
}

static size_t words_for(size_t bytes) { return (bytes + 3) / 4; }

static void pass_part(const struct piece *piece, size_t start, size_t end, struct output *output) {
  if (start >= end) return;
  const struct piece part = {tq_slice(piece->text, start, end), piece->is_first && start == 0,
                             piece->step + 1, piece->work, piece->words};
  take_step(&part, output);
}

/* The piece with a new text, which lies at the start of its work. */
static struct piece rewritten(const struct piece *piece, size_t size) {
  return (struct piece){{(uint8_t *)piece->work, size}, piece->is_first, piece->step,
                        piece->work + words_for(size), piece->words - words_for(size)};
}

static void pass_rewritten(const struct piece *piece, size_t size, struct output *output) {
  const struct piece whole = rewritten(piece, size);
  pass_part(&whole, 0, size, output);
}

static struct tq_text text_of(const struct tq_added_token *token) {
  return (struct tq_text){tq_added_texts + token->start, token->size};
}

/* The first token that sorts after the text. */
static const struct tq_added_token *added_token_after(struct tq_text text) {
  size_t low = 0, high = tq_tokenizer.added_count;
  while (low < high) {
    size_t middle = (low + high) / 2;
    if (tq_compare(text_of(&tq_added_tokens[middle]), text) <= 0) low = middle + 1;
    else high = middle;
  }
  return &tq_added_tokens[low];
}

/* The longest that starts the text. All those sort before it, and a token between one of them and
 * the text starts with that one too, so each miss shortens the text to search for. */
static const struct tq_added_token *added_token_at(struct tq_text text, bool is_normalized) {
  const struct tq_added_token *token = added_token_after(text);
  while (token != tq_added_tokens) {
    const struct tq_text own = text_of(--token);
    size_t same = 0;
    while (same < own.size && same < text.size && own.bytes[same] == text.bytes[same]) same++;
    if (same == 0) break;
    if (same < own.size) token = added_token_after(tq_slice(text, 0, same));
    else if (token->is_normalized == is_normalized) return token;
  }
  return NULL;
}

static const struct tq_added_token *fenced_token_at(struct tq_text text) {
  size_t end = 1;
  while (end < text.size && text.bytes[end] != TQ_FENCE) end++;
  const struct tq_text name = tq_slice(text, 1, end);
  const struct tq_added_token *after = added_token_after(name);
  if (end == text.size || after == tq_added_tokens) return NULL;
  return tq_compare(text_of(after - 1), name) ? NULL : after - 1;
}

static bool is_text(const struct tq_added_token *token, const struct output *output) {
  return (token->is_reserved && output->is_plain) ||
         (token->is_special && tq_tokenizer.splits_special_tokens);
}

static size_t before_spaces(struct tq_text text, size_t start, size_t end) {
  size_t kept = start;
  while (start < end) {
    if (!tq_run_of(tq_read_character(text, &start))->is_space) kept = start;
  }
  return kept;
}

static size_t after_spaces(struct tq_text text, size_t at) {
  size_t next = at;
  while (at < text.size && tq_run_of(tq_read_character(text, &next))->is_space) at = next;
  return at;
}

static void find_added(const struct piece *piece, bool is_normalized, struct output *output) {
  const struct tq_text text = piece->text;
  size_t start = 0;
  for (size_t at = 0, end; at < text.size; at = end) {
    const struct tq_text rest = tq_slice(text, at, text.size);
    bool is_fenced = rest.bytes[0] == TQ_FENCE;
    const struct tq_added_token *token =
        is_fenced ? fenced_token_at(rest) : added_token_at(rest, is_normalized);
    end = at + (token ? token->size + 2 * is_fenced : 1);
    if (!token || (!is_fenced && is_text(token, output))) continue;
    pass_part(piece, start, token->strips_left ? before_spaces(text, start, at) : at, output);
    emit(output, token->id);
    start = token->strips_right ? after_spaces(text, end) : end;
  }
  pass_part(piece, start, text.size, output);
}

static void normalize(const struct piece *piece, struct output *output) {
  size_t longest = words_for(3 * piece->text.size);
  if (!has_room(piece, longest + 4 * piece->text.size, output)) return;
  size_t size = tq_normalize(piece->text, (uint8_t *)piece->work, piece->work + longest);
  pass_rewritten(piece, size, output);
}

/* Puts the step's character before the text, or else in the place of each space. */
static void mark(const struct piece *piece, bool prepends, struct output *output) {
  uint8_t *marked = (uint8_t *)piece->work;
  if (!has_room(piece, 1, output)) return;
  size_t size = prepends ? tq_write_character(piece->step->value, marked) : 0;
  for (size_t at = 0; at < piece->text.size; at++) {
    if (!has_room(piece, words_for(size + 4), output)) return;
    uint8_t byte = piece->text.bytes[at];
    if (byte == ' ' && !prepends) size += tq_write_character(piece->step->value, marked + size);
    else marked[size++] = byte;
  }
  pass_rewritten(piece, size, output);
}

static void prefix(const struct piece *piece, bool is_wanted, struct output *output) {
  if (is_wanted && tq_read_character(piece->text, &(size_t){0}) != piece->step->value) {
    mark(piece, true, output);
  } else {
    pass_part(piece, 0, piece->text.size, output);
  }
}

static void split(const struct piece *piece, bool keeps_rest, struct output *output) {
  const struct tq_text text = piece->text;
  size_t start = 0;
  for (size_t at = 0; at < text.size;) {
    size_t size = tq_match(tq_slice(text, at, text.size), piece->step->value);
    if (size) {
      if (keeps_rest) pass_part(piece, start, at, output);
      pass_part(piece, at, at + size, output);
      start = at += size;
    } else {
      tq_read_character(text, &at);
    }
  }
  if (keeps_rest) pass_part(piece, start, text.size, output);
}

static void merge(const struct piece *piece, struct output *output) {
  size_t count = tq_merge_word(piece->text, piece->work, piece->words);
  if (!has_room(piece, count, output)) return;
  for (size_t i = 0; i < count; i++) emit(output, piece->work[i]);
}

static void take_step(const struct piece *piece, struct output *output) {
  switch (piece->step->kind) {
    case TQ_STEP_FIND_ADDED: find_added(piece, false, output); break;
    case TQ_STEP_FIND_NORMALIZED: find_added(piece, true, output); break;
    case TQ_STEP_NFC: normalize(piece, output); break;
    case TQ_STEP_MARK_SPACES: mark(piece, false, output); break;
    case TQ_STEP_PREPEND: mark(piece, true, output); break;
    case TQ_STEP_PREFIX: prefix(piece, true, output); break;
    case TQ_STEP_PREFIX_FIRST: prefix(piece, piece->is_first, output); break;
    case TQ_STEP_SPLIT: split(piece, true, output); break;
    case TQ_STEP_KEEP_MATCHES: split(piece, false, output); break;
    case TQ_STEP_MERGE: merge(piece, output); break;
  }
}

static size_t encode(struct tq_text text, uint32_t *work, size_t words, struct output output) {
  const struct piece given = {text, true, tq_steps, work, words};
  uint8_t *valid = (uint8_t *)work;
  size_t size = 0;
  for (size_t at = 0; at < text.size;) {
    if (!has_room(&given, words_for(size + 4), &output)) return TQ_NO_ROOM;
    if (output.is_fenced && text.bytes[at] == TQ_FENCE) valid[size++] = text.bytes[at++];
    else size += tq_write_character(tq_read_character(text, &at), valid + size);
  }
  const struct piece whole = rewritten(&given, size);
  size_t leading = output.is_prompt ? tq_tokenizer.leading_count : 0;
  size_t trailing = output.is_prompt ? tq_tokenizer.trailing_count : 0;
  for (size_t i = 0; i < leading; i++) emit(&output, tq_ids_around[i]);
  take_step(&whole, &output);
  for (size_t i = 0; i < trailing; i++) emit(&output, tq_ids_around[leading + i]);
  return output.lacks_room ? TQ_NO_ROOM : output.count;
}

size_t tq_encode(struct tq_text text, uint32_t *ids, size_t capacity, uint32_t *words, size_t count) {
  const struct output output = {.ids = ids, .capacity = capacity};
  return encode(text, words, count, output);
}

size_t tq_encode_plain(struct tq_text text, uint32_t *ids, size_t capacity, uint32_t *words,
                       size_t count) {
  const struct output output = {.ids = ids, .capacity = capacity, .is_plain = true};
  return encode(text, words, count, output);
}

size_t tq_encode_fenced(struct tq_text text, uint32_t *ids, size_t capacity, uint32_t *words,
                        size_t count) {
  const struct output output = {
      .ids = ids, .capacity = capacity, .is_plain = true, .is_fenced = true};
  return encode(text, words, count, output);
}

size_t tq_encode_prompt(struct tq_text text, uint32_t *ids, size_t capacity, uint32_t *words,
                        size_t count) {
  const struct output output = {.ids = ids, .capacity = capacity, .is_prompt = true};
  return encode(text, words, count, output);
}
