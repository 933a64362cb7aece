/* The program's one conversation. */
#ifndef TQ_CONVERSATION_H
#define TQ_CONVERSATION_H

#include "tq_chat.h"
#include "tq_sequence.h"

/* Answers the user's next message, by the settings of settings.h. `on_character` hears of each
 * character once it is certain. A message that does not fit is refused, and leaves no trace. */
enum tq_finish tq_answer(struct tq_text message, void (*on_character)(uint32_t character));

/* Forgets all but the system message. */
void tq_reset_conversation(void);
bool tq_conversation_is_new(void);

#endif
