#include "tq_dialogue.h"

#include "settings.h"
#include "tq_console.h"
#include "tq_conversation.h"

static const char help[] =
    "[/reset forgets the conversation, /help shows this, and /exit or Ctrl-D leaves.]\n";

static bool is(struct tq_text text, const char *word) {
  size_t i = 0;
  while (i < text.size && word[i] && text.bytes[i] == (uint8_t)word[i]) i++;
  return i == text.size && !word[i];
}

/* Qwen3 itself heeds /think and /no_think. */
static bool looks_like_command(struct tq_text text) {
  for (size_t i = 1; i < text.size; i++) {
    if (text.bytes[i] < 'a' || text.bytes[i] > 'z') return false;
  }
  return text.size > 1 && text.bytes[0] == '/' && !is(text, "/think");
}

static void refuse(bool is_too_long_alone) {
  tq_print("[The context is full: this message does not fit in its ");
  tq_print_number(TQ_MAX_LENGTH);
  tq_print(is_too_long_alone ? " tokens. Shorten it.]\n" : " tokens. /reset starts again.]\n");
}

static void answer(struct tq_text message) {
  enum tq_finish finish = tq_answer(message, tq_show);
  if (finish == TQ_FINISH_REFUSED) {
    refuse(tq_conversation_is_new());
    return;
  }
  tq_print("\n");
  if (finish == TQ_FINISH_CONTEXT) tq_print("[The context is full. /reset starts again.]\n");
  if (finish == TQ_FINISH_LENGTH) tq_print("[Cut short by --max-new-tokens.]\n");
  if (finish == TQ_FINISH_STOPPED && tq_interrupted()) tq_print("[Interrupted.]\n");
}

void tq_converse(void) {
  static uint8_t line[CHAT_TEXT_BYTES];
  tq_print(help);
  for (;;) {
    tq_print("> ");
    struct tq_text message = {line, 0};
    enum tq_line_status status = tq_read_line(line, sizeof line, &message.size);
    const struct tq_text word = tq_trimmed(message, TQ_TRIM_BOTH);
    if (status == TQ_LINE_END_OF_INPUT) {
      tq_print("\n");
      return;
    } else if (status == TQ_LINE_TOO_LONG) {
      refuse(true);
    } else if (is(word, "/exit") || is(word, "/quit")) {
      return;
    } else if (is(word, "/help")) {
      tq_print(help);
    } else if (is(word, "/reset")) {
      tq_reset_conversation();
      tq_print("[The conversation starts again.]\n");
    } else if (looks_like_command(word)) {
      tq_print("[That is not a command; there are /reset, /help and /exit.]\n");
    } else if (tq_message_problem(message)) {
      tq_print("[That cannot be sent: ");
      tq_print(tq_message_problem(message));
      tq_print(".]\n");
    } else if (word.size) {
      answer(message);
    }
  }
}
