/* From ids back to text. */
#include "tq_tokenizer.h"

struct tq_text tq_spelling(uint32_t id) {
  if (id >= tq_tokenizer.id_count) return (struct tq_text){tq_spellings, 0};
  const uint32_t *first = &tq_first_byte[id];
  return (struct tq_text){tq_spellings + first[0], first[1] - first[0]};
}

struct tq_text tq_first_spelling(uint32_t id) {
  const struct tq_text text = tq_spelling(id);
  bool strips = tq_tokenizer.strips_first_space && text.size && text.bytes[0] == ' ';
  return tq_slice(text, strips, text.size);
}

bool tq_is_special(uint32_t id) {
  for (size_t i = 0; i < tq_tokenizer.added_count; i++) {
    if (tq_added_tokens[i].id == id) return tq_added_tokens[i].is_special;
  }
  return false;
}

static void replace(const struct tq_detokenizer *text, size_t count) {
  while (count--) text->on_character(TQ_REPLACEMENT, text->user);
}

/* SentencePiece's kind replaces each byte token from a damaged character to the end of their run. */
static void take_byte_token(struct tq_detokenizer *text, uint8_t byte) {
  const struct tq_text held = {text->stream.bytes, text->stream.size};
  bool spells_replacement = byte == 0xBD && !tq_compare(held, (struct tq_text)TQ_TEXT("\xEF\xBF"));
  uint32_t characters[2];
  if (!text->is_spoilt && !tq_utf8_push(&text->stream, byte, characters)) return;
  if (text->is_spoilt || (characters[0] == TQ_REPLACEMENT && !spells_replacement)) {
    replace(text, text->unsure + held.size + 1);
    text->is_spoilt = true;
    text->stream.size = 0;
  } else {
    text->on_character(characters[0], text->user);
  }
  text->unsure = spells_replacement ? text->unsure + held.size : 0;
}

void tq_detokenize(struct tq_detokenizer *text, uint32_t id) {
  const struct tq_text spelling = tq_spelling(id);
  if (!spelling.size || tq_is_special(id)) return;
  if (tq_byte_ids[spelling.bytes[0]] == id) {
    take_byte_token(text, spelling.bytes[0]);
    return;
  }
  if (!tq_tokenizer.is_byte_level) tq_detokenize_end(text);
  for (size_t at = 0; at < spelling.size; at++) {
    uint32_t characters[2];
    size_t count = tq_utf8_push(&text->stream, spelling.bytes[at], characters);
    for (size_t i = 0; i < count; i++) text->on_character(characters[i], text->user);
  }
}

void tq_detokenize_end(struct tq_detokenizer *text) {
  size_t count = tq_tokenizer.is_byte_level ? 1 : text->unsure + text->stream.size;
  if (tq_utf8_end(&text->stream)) replace(text, count);
  text->unsure = 0;
  text->is_spoilt = false;
}
