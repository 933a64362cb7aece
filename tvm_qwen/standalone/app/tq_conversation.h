/* The program's one conversation. */
#ifndef TQ_CONVERSATION_H
#define TQ_CONVERSATION_H

#include "tq_chat.h"
#include "tq_sequence.h"

/* They start as those of settings.h. Unless tq_chat_has_seed, each answer's seed is CHAT_SEED. */
extern struct tq_answering tq_chat_settings;
extern bool tq_chat_has_seed;

/* Answers the user's next message, by those settings. `on_character` hears of each character
 * once it is certain. A message that does not fit is refused, and leaves no trace. */
enum tq_finish tq_answer(struct tq_text message, void (*on_character)(uint32_t character));

/* Forgets all but the system message. */
void tq_reset_conversation(void);
bool tq_conversation_is_new(void);

#endif
