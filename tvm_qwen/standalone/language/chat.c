#include "tq_chat.h"

#include "tq_tokenizer.h"

/* On either side of the template's special tokens. No UTF-8 has it, so no message can. */
#define FENCE 0xFF

#define PIECE(literal) ((struct tq_text)TQ_TEXT(literal))

static const uint64_t end_ids[] = {CHAT_END_IDS TQ_NO_TOKEN};

static void append(struct tq_chat *chat, struct tq_text text) {
  for (size_t i = 0; i < text.size; i++, chat->size++) {
    if (chat->size < sizeof chat->history) chat->history[chat->size] = text.bytes[i];
  }
}

static void append_message(struct tq_chat *chat, struct tq_text text, bool trims) {
  if (trims) text = tq_trimmed(text);
  for (size_t at = 0; at < text.size;) {
    uint8_t bytes[4];
    append(chat, (struct tq_text){bytes, tq_write_character(tq_read_character(text, &at), bytes)});
  }
}

static void append_opening(struct tq_chat *chat, struct tq_text system) {
  if (system.bytes) {
    append(chat, PIECE(CHAT_BEFORE_SYSTEM));
    append_message(chat, system, CHAT_TRIMS_SYSTEM);
    append(chat, PIECE(CHAT_AFTER_SYSTEM));
  } else {
    append(chat, PIECE(CHAT_OPENING));
  }
}

struct tq_text tq_trimmed(struct tq_text text) {
  size_t start = 0, end = 0;
  for (size_t at = 0, next = 0; at < text.size; at = next) {
    uint32_t character = tq_read_character(text, &next);
    /* Python also counts the four information separators. */
    if (tq_run_of(character)->classes & TQ_SPACE || character - 0x1C < 4) continue;
    if (end == 0) start = at;
    end = next;
  }
  return tq_slice(text, start, end);
}

/* What the template keeps of an answer once another message follows it. */
static struct tq_text as_earlier_answer(struct tq_text text) {
  const struct tq_text mark = PIECE("</think>");
  size_t start = 0;
  for (size_t at = 0; CHAT_DROPS_REASONING && at < text.size; at++) {
    if (tq_starts_with(tq_slice(text, at, text.size), mark)) start = at + mark.size;
  }
  if (start || CHAT_DROPS_NEWLINES) {
    while (start < text.size && text.bytes[start] == '\n') start++;
  }
  text = tq_slice(text, start, text.size);
  return CHAT_TRIMS_ANSWERS ? tq_trimmed(text) : text;
}

static void hold(struct tq_reply *answer, uint32_t character, bool is_hidden) {
  answer->is_full |= answer->size + 4 > sizeof answer->bytes;
  if (answer->is_full) return;
  size_t size = tq_write_character(character, answer->bytes + answer->size);
  while (size--) answer->is_hidden[answer->size++] = is_hidden;
}

/* Passes on what comes before the first stop text, or before what may yet become one. Returns
 * whether the caller wants more. */
static bool release(struct tq_reply *answer, bool is_last) {
  const struct tq_answering *how = answer->how;
  const struct tq_text text = {answer->bytes, answer->size};
  size_t end = text.size;
  for (size_t at = answer->passed; at < text.size && !answer->has_stopped; at++) {
    const struct tq_text rest = tq_slice(text, at, text.size);
    for (size_t i = 0; i < how->stop_count && !answer->has_stopped; i++) {
      const struct tq_text stop = how->stops[i];
      answer->has_stopped = tq_starts_with(rest, stop);
      if (answer->has_stopped || (!is_last && at < end && tq_starts_with(stop, rest))) end = at;
    }
  }
  size_t start = answer->shown;
  while (answer->passed < end) {
    bool is_hidden = answer->is_hidden[answer->passed];
    uint32_t character = tq_read_character(text, &answer->passed);
    if (is_hidden) continue;
    answer->shown += tq_write_character(character, answer->bytes + answer->shown);
  }
  if (is_last && answer->shown == start) return true;
  return how->on_text(tq_slice(text, start, answer->shown), how->user);
}

static bool is_end(uint32_t id) {
  const uint64_t *end = end_ids;
  while (*end != TQ_NO_TOKEN && *end != id) end++;
  return *end == id;
}

static bool take_token(uint32_t id, void *user) {
  struct tq_reply *answer = user;
  const struct tq_text spelling = tq_spelling(id);
  if (!tq_is_special(id)) {
    for (size_t at = 0; at < spelling.size; at++) {
      uint32_t characters[2];
      size_t count = tq_utf8_push(&answer->stream, spelling.bytes[at], characters);
      for (size_t i = 0; i < count; i++) hold(answer, characters[i], false);
    }
  } else if (!is_end(id)) {
    for (size_t at = 0; at < spelling.size;) hold(answer, tq_read_character(spelling, &at), true);
  }
  return release(answer, false) && !answer->has_stopped && !answer->is_full;
}

/* Returns the number of ids, or TQ_MAX_LENGTH if they leave no room for an answer. */
static size_t encode_history(struct tq_chat *chat) {
  if (chat->size > sizeof chat->history) return TQ_MAX_LENGTH;
  size_t length = 0;
  bool is_fenced = false;
  for (size_t start = 0, end = 0; start < chat->size; start = ++end, is_fenced = !is_fenced) {
    while (end < chat->size && chat->history[end] != FENCE) end++;
    const struct tq_text text = {chat->history + start, end - start};
    size_t room = TQ_MAX_LENGTH - length;
    size_t count = (is_fenced ? tq_encode : tq_encode_plain)(text, chat->ids + length, room,
                                                             chat->work, CHAT_WORK_WORDS);
    if (count >= room) return TQ_MAX_LENGTH;
    length += count;
  }
  return length;
}

/* How many ids every later turn begins with. The history's last may merge with what follows. */
static uint32_t count_settled(struct tq_chat *chat) {
  size_t length = TQ_IS_RECURRENT ? encode_history(chat) : 0;
  return length ? (uint32_t)length - 1 : 0;
}

static enum tq_finish generate(struct tq_chat *chat, struct tq_generator *generator,
                               const struct tq_answering *how) {
  uint32_t settled = count_settled(chat);
  append(chat, PIECE(CHAT_PROMPT));
  __builtin_memset(&chat->answer, 0, sizeof chat->answer);
  chat->answer.how = how;
  const struct tq_generation generation = {
      .sampling = how->sampling,
      .seed = how->seed,
      .max_new_tokens = how->max_new_tokens,
      .end_ids = end_ids,
      .end_id_count = sizeof end_ids / sizeof *end_ids - 1,
      .settled = settled,
      .on_token = take_token,
      .after_call = how->after_call,
      .user = &chat->answer,
  };
  return tq_generator_run(generator, chat->ids, (uint32_t)encode_history(chat), &generation);
}

enum tq_finish tq_chat_answer(struct tq_chat *chat, struct tq_generator *generator,
                              struct tq_text message, const struct tq_answering *how) {
  if (how->system.bytes && !CHAT_TAKES_SYSTEM) return TQ_FINISH_REFUSED;
  size_t before = chat->size;
  if (tq_chat_is_new(chat)) append_opening(chat, how->system);
  append_message(chat, message, CHAT_TRIMS_MESSAGES);
  size_t asked = chat->size;
  enum tq_finish finish = generate(chat, generator, how);
  bool has_failed = finish == TQ_FINISH_REFUSED || finish == TQ_FINISH_FAULT;
  chat->size = has_failed ? before : asked;
  if (has_failed) return finish;

  struct tq_reply *answer = &chat->answer;
  if (!answer->has_stopped) {
    if (tq_utf8_end(&answer->stream)) hold(answer, TQ_REPLACEMENT, false);
    release(answer, true);
  }
  append(chat, PIECE(CHAT_BEFORE_ANSWER));
  append(chat, as_earlier_answer((struct tq_text){answer->bytes, answer->shown}));
  append(chat, PIECE(CHAT_AFTER_ANSWER));
  return answer->is_full ? TQ_FINISH_CONTEXT : finish;
}
