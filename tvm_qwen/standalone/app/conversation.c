#include "tq_board.h"
#include "tq_console.h"
#include "tq_conversation.h"

static const struct tq_text stops[] = {CHAT_STOPS{NULL, 0}};

struct tq_answering tq_chat_settings = {
    .sampling = CHAT_SAMPLING,
    .max_new_tokens = CHAT_MAX_NEW_TOKENS,
    .stops = stops,
    .stop_count = sizeof stops / sizeof *stops - 1,
};
bool tq_chat_has_seed;

static struct tq_chat chat;

void tq_reset_conversation(void) { tq_chat_reset(&chat); }
bool tq_conversation_is_new(void) { return tq_chat_is_new(&chat); }

static bool pass_on(struct tq_text text, void *user) {
  void (**on_character)(uint32_t character) = user;
  for (size_t at = 0; at < text.size;) (*on_character)(tq_read_character(text, &at));
  return !tq_interrupted();
}

static void poll(uint32_t call) {
  (void)call;
  tq_poll_input();
}

enum tq_finish tq_answer(struct tq_text message, void (*on_character)(uint32_t character)) {
  struct tq_answering how = tq_chat_settings;
  if (!tq_chat_has_seed) how.seed = CHAT_SEED;
  how.on_text = pass_on;
  how.after_call = poll;
  how.user = &on_character;
  return tq_chat_answer(&chat, tq_program_generator(), message, &how);
}
