/* A conversation, kept as the text that the chat template would give for it. */
#ifndef TQ_CHAT_H
#define TQ_CHAT_H

#include "settings.h"
#include "tq_generator.h"
#include "tq_text.h"

struct tq_answering {
  struct tq_sampling sampling;
  uint64_t seed;
  uint64_t max_new_tokens; /* 0 is no limit */
  /* Read with the first message. With no bytes it is that of `export`, or the template's own. */
  struct tq_text system;
  const struct tq_text *stops;
  size_t stop_count;

  /* Hears after each token of the whole characters that are now certain, which may be none, and
   * returns whether to go on. What it was not yet told follows the last token. */
  bool (*on_text)(struct tq_text text, void *user);
  void (*after_call)(uint32_t call); /* as in `struct tq_generation` */
  void *user;
};

/* The answer so far. Special tokens are spelt out in it for stop texts to match, but hidden. */
struct tq_reply {
  uint8_t bytes[CHAT_TEXT_BYTES];
  bool is_hidden[CHAT_TEXT_BYTES];
  size_t size;
  size_t passed; /* the bytes in which no stop text starts */
  size_t shown;  /* those of them that are not hidden, which have moved to the front */
  bool has_stopped, is_full;
  struct tq_utf8_stream stream;
  const struct tq_answering *how;
};

/* Start it at zero, or with tq_chat_reset. */
struct tq_chat {
  uint8_t history[CHAT_TEXT_BYTES]; /* all that comes before the next message */
  size_t size;                      /* which goes on growing when `history` is full */
  struct tq_reply answer;
  uint32_t ids[TQ_MAX_LENGTH], work[CHAT_WORK_WORDS];
};

/* Answers the user's next message. One that does not fit is refused, as is a system message without
 * CHAT_TAKES_SYSTEM. A refusal or a fault leaves no trace in the conversation. */
enum tq_finish tq_chat_answer(struct tq_chat *chat, struct tq_generator *generator,
                              struct tq_text message, const struct tq_answering *how);

static inline void tq_chat_reset(struct tq_chat *chat) { chat->size = 0; }
static inline bool tq_chat_is_new(const struct tq_chat *chat) { return chat->size == 0; }

/* Without the white space at either end, as Jinja's `trim`. */
struct tq_text tq_trimmed(struct tq_text text);

#endif
