/* The board's conversation around a model that says what it is told to.
 *
 * The arguments are a system message or "-", and then messages and answers in turn. Each prompt is
 * printed as a line of ids. */
#include <stdio.h>
#include <string.h>

#include "tq_chat.h"

static struct tq_text next_answer;

static struct tq_text text(const char *string) {
  return (struct tq_text){(const uint8_t *)string, strlen(string)};
}

enum tq_finish tq_generator_run(struct tq_generator *generator, const uint32_t *prompt,
                                uint32_t length, const struct tq_generation *how) {
  static uint32_t ids[TQ_MAX_LENGTH], work[CHAT_WORK_WORDS];
  for (uint32_t i = 0; i < length; i++) printf("%u ", prompt[i]);
  size_t count = tq_encode_plain(next_answer, ids, TQ_MAX_LENGTH, work, CHAT_WORK_WORDS);
  for (size_t i = 0; i < count; i++) how->on_token(ids[i], how->user);
  return TQ_FINISH_END_ID;
}

static bool go_on(struct tq_text shown, void *user) { return true; }

int main(int count, char **arguments) {
  static struct tq_chat chat;
  struct tq_answering how = {.on_text = go_on};
  if (strcmp(arguments[1], "-")) how.system = text(arguments[1]);
  for (int i = 2; i + 1 < count; i += 2) {
    next_answer = text(arguments[i + 1]);
    bool is_refused = tq_chat_answer(&chat, NULL, text(arguments[i]), &how) == TQ_FINISH_REFUSED;
    puts(is_refused ? "refused" : "");
  }
}
