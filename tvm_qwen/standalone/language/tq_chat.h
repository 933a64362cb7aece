/* A conversation, kept as the text that the chat template would give for it. */
#ifndef TQ_CHAT_H
#define TQ_CHAT_H

#include "settings.h"
#include "tq_generator.h"
#include "tq_tokenizer.h"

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
  struct tq_detokenizer detokenizer;
  const struct tq_answering *how;
};

/* Start it at zero, or with tq_chat_reset. */
struct tq_chat {
  uint8_t history[CHAT_TEXT_BYTES]; /* the lead, and then the opening and the earlier turns */
  size_t size;                      /* which goes on growing when `history` is full */
  size_t lead_size;
  size_t latest_start, latest_end; /* of the latest answer */
  struct tq_reply answer;
  uint32_t ids[TQ_MAX_LENGTH], work[CHAT_WORK_WORDS];
};

/* Why the chat cannot take a text as a message, or as the system message. Null if it can. */
const char *tq_message_problem(struct tq_text text);
const char *tq_system_problem(struct tq_text text);

/* Answers the user's next message. One that does not fit or has a problem is refused. A refusal or
 * a fault leaves no trace in the conversation. */
enum tq_finish tq_chat_answer(struct tq_chat *chat, struct tq_generator *generator,
                              struct tq_text message, const struct tq_answering *how);

static inline void tq_chat_reset(struct tq_chat *chat) { chat->size = 0; }
static inline bool tq_chat_is_new(const struct tq_chat *chat) { return chat->size == 0; }

/* Where white space is taken away. TQ_TRIM_BOTH is Jinja's `trim`. */
enum tq_trim { TQ_TRIM_START = 1, TQ_TRIM_END, TQ_TRIM_BOTH, TQ_TRIM_ONLY_NEWLINES };
struct tq_text tq_trimmed(struct tq_text text, enum tq_trim trim);

#endif
