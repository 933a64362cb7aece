#include "tq_chat.h"

#define PIECE(literal) ((struct tq_text)TQ_TEXT(literal))

static const uint64_t end_ids[] = {CHAT_END_IDS TQ_NO_TOKEN};

static void append(struct tq_chat *chat, struct tq_text text) {
  for (size_t i = 0; i < text.size; i++, chat->size++) {
    if (chat->size < sizeof chat->history) chat->history[chat->size] = text.bytes[i];
  }
}

static void append_message(struct tq_chat *chat, struct tq_text text, enum tq_trim trim) {
  text = tq_trimmed(text, trim);
  for (size_t at = 0; at < text.size;) {
    uint8_t bytes[4];
    append(chat, (struct tq_text){bytes, tq_write_character(tq_read_character(text, &at), bytes)});
  }
}

/* Appends the system message between its pieces, or `otherwise` if this is not its place. */
static void append_system(struct tq_chat *chat, struct tq_text system, bool is_here,
                          struct tq_text otherwise) {
  if (system.bytes && is_here) {
    append(chat, PIECE(CHAT_BEFORE_SYSTEM));
    append_message(chat, system, CHAT_SYSTEM_TRIM);
    append(chat, PIECE(CHAT_AFTER_SYSTEM));
  } else {
    append(chat, otherwise);
  }
}

/* Part of the history, or nothing if that had no room for it. */
static struct tq_text recalled(const struct tq_chat *chat, size_t start, size_t end) {
  return (struct tq_text){chat->history + start, end <= sizeof chat->history ? end - start : 0};
}

struct tq_text tq_trimmed(struct tq_text text, enum tq_trim trim) {
  size_t start = text.size, end = 0;
  for (size_t at = 0, next = 0; at < text.size; at = next) {
    uint32_t character = tq_read_character(text, &next);
    /* Python also counts the four information separators. */
    bool is_space = tq_run_of(character)->is_space || character - 0x1C < 4;
    if (trim & TQ_TRIM_ONLY_NEWLINES ? character == '\n' : is_space) continue;
    if (end == 0) start = at;
    end = next;
  }
  if (!(trim & TQ_TRIM_START)) start = 0;
  if (!(trim & TQ_TRIM_END)) end = text.size;
  return tq_slice(text, start, end > start ? end : start);
}

/* Where the last `word` in a text ends, or 0. */
static size_t end_of_last(struct tq_text text, struct tq_text word) {
  size_t end = text.size;
  while (end >= word.size && tq_compare(tq_slice(text, end - word.size, end), word)) end--;
  return end >= word.size ? end : 0;
}

__attribute__((unused)) static bool has_word(struct tq_text text, struct tq_text word,
                                             bool only_at_start) {
  return only_at_start ? tq_starts_with(tq_trimmed(text, TQ_TRIM_START), word)
                       : end_of_last(text, word) > 0;
}

#define RULE(word, only_at_start) \
  if (has_word(text, PIECE(word), only_at_start)) return RULE_FOR word;
#define RULE_FOR "only `tvm-qwen chat` follows the chat template's rule for "

const char *tq_message_problem(struct tq_text text) {
  (void)text;
  CHAT_RULED_WORDS(RULE)
  return NULL;
}

const char *tq_system_problem(struct tq_text text) {
  if (!CHAT_TAKES_SYSTEM) return "the chat template has no place for it";
  bool is_blank = !tq_trimmed(text, TQ_TRIM_BOTH).size;
  if (is_blank && !CHAT_TAKES_BLANK_SYSTEM) return RULE_FOR "a blank one";
  CHAT_RULED_SYSTEM_WORDS(RULE)
  return NULL;
}

static struct tq_text without_reasoning(struct tq_text answer) {
  size_t start = CHAT_DROPS_REASONING ? end_of_last(answer, PIECE("</think>")) : 0;
  return start ? tq_trimmed(tq_slice(answer, start, answer.size), CHAT_REASONED_TRIM) : answer;
}

static void hold(struct tq_reply *answer, uint32_t character, bool is_hidden) {
  answer->is_full |= answer->size + 4 > sizeof answer->bytes;
  if (answer->is_full) return;
  size_t size = tq_write_character(character, answer->bytes + answer->size);
  while (size--) answer->is_hidden[answer->size++] = is_hidden;
}

static void hold_shown(uint32_t character, void *answer) { hold(answer, character, false); }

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
    tq_detokenize(&answer->detokenizer, id);
  } else if (!is_end(id)) {
    for (size_t at = 0; at < spelling.size;) hold(answer, tq_read_character(spelling, &at), true);
  }
  return release(answer, false) && !answer->has_stopped && !answer->is_full;
}

/* Returns the number of ids, or TQ_MAX_LENGTH if they leave no room for an answer. */
static size_t encode_history(struct tq_chat *chat, size_t end) {
  if (end > sizeof chat->history) return TQ_MAX_LENGTH;
  size_t length = tq_encode_fenced(recalled(chat, chat->lead_size, end), chat->ids, TQ_MAX_LENGTH,
                                   chat->work, CHAT_WORK_WORDS);
  return length < TQ_MAX_LENGTH ? length : TQ_MAX_LENGTH;
}

/* Whether the latest answer has reasoning that it loses when the next one comes. */
static bool is_unsettled(const struct tq_chat *chat) {
  const struct tq_text latest = recalled(chat, chat->latest_start, chat->latest_end);
  return without_reasoning(latest).size < latest.size;
}

/* How many ids every later turn begins with. The last may merge with what follows. */
static uint32_t count_settled(struct tq_chat *chat, size_t asked) {
  size_t end = is_unsettled(chat) ? chat->latest_start : chat->lead_size ? asked : chat->size;
  size_t length = TQ_IS_RECURRENT ? encode_history(chat, end) : 0;
  return length ? (uint32_t)length - 1 : 0;
}

static enum tq_finish generate(struct tq_chat *chat, size_t asked, struct tq_generator *generator,
                               const struct tq_answering *how) {
  uint32_t settled = count_settled(chat, asked);
  append(chat, PIECE(CHAT_PROMPT));
  __builtin_memset(&chat->answer, 0, sizeof chat->answer);
  chat->answer.how = how;
  chat->answer.detokenizer.on_character = hold_shown;
  chat->answer.detokenizer.user = &chat->answer;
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
  uint32_t length = (uint32_t)encode_history(chat, chat->size);
  return tq_generator_run(generator, chat->ids, length, &generation);
}

/* Takes the place of the prompt's end, which began at `asked`. */
static void append_turn(struct tq_chat *chat, size_t asked, struct tq_text message,
                        struct tq_text answer) {
  chat->size = asked;
  if (is_unsettled(chat)) {
    chat->size = chat->latest_start;
    append(chat, without_reasoning(recalled(chat, chat->latest_start, chat->latest_end)));
    append(chat, PIECE(CHAT_AFTER_ANSWER));
  }
  append(chat, message);
  append(chat, PIECE(CHAT_BEFORE_ANSWER));
  answer = tq_trimmed(answer, CHAT_ANSWER_TRIM);
  chat->latest_start = chat->size;
  append(chat, CHAT_KEEPS_LATEST_REASONING ? answer : without_reasoning(answer));
  chat->latest_end = chat->size;
  append(chat, PIECE(CHAT_AFTER_ANSWER));
}

enum tq_finish tq_chat_answer(struct tq_chat *chat, struct tq_generator *generator,
                              struct tq_text message, const struct tq_answering *how) {
  if (tq_message_problem(message) || (how->system.bytes && tq_system_problem(how->system))) {
    return TQ_FINISH_REFUSED;
  }
  size_t before = chat->size;
  enum tq_trim trim = CHAT_MESSAGE_TRIM;
  if (tq_chat_is_new(chat)) {
    append_system(chat, how->system, CHAT_SYSTEM_IS_LEAD, PIECE(CHAT_LEAD));
    chat->lead_size = chat->size;
    chat->latest_start = chat->latest_end = 0;
    append_system(chat, how->system, !CHAT_SYSTEM_IS_LEAD, PIECE(CHAT_OPENING));
    trim = CHAT_FIRST_TRIM;
    if (how->system.bytes) trim = CHAT_FIRST_TRIM_AFTER_SYSTEM;
  }
  size_t asked = chat->size;
  append(chat, recalled(chat, 0, chat->lead_size));
  append_message(chat, message, trim);
  size_t message_end = chat->size;
  enum tq_finish finish = generate(chat, asked, generator, how);
  if (finish == TQ_FINISH_REFUSED || finish == TQ_FINISH_FAULT) {
    chat->size = before;
    return finish;
  }

  struct tq_reply *answer = &chat->answer;
  if (!answer->has_stopped) {
    tq_detokenize_end(&answer->detokenizer);
    release(answer, true);
  }
  append_turn(chat, asked, recalled(chat, asked + chat->lead_size, message_end),
              (struct tq_text){answer->bytes, answer->shown});
  return answer->is_full ? TQ_FINISH_CONTEXT : finish;
}
