/* A conversation, kept as the text that the chat template would give for it. */
#ifndef TQ_CONVERSATION_H
#define TQ_CONVERSATION_H

#include "tq_sequence.h"
#include "tq_text.h"

/* Answers the user's next message, by the settings of settings.h. `on_character` hears of each
 * character once it is certain. A message that does not fit is refused, and leaves no trace. */
enum tq_finish tq_answer(struct tq_text message, void (*on_character)(uint32_t character));

/* Forgets all but the system message. */
void tq_reset_conversation(void);
bool tq_conversation_is_new(void);

/* Without the white space at either end, as Jinja's `trim`. */
struct tq_text tq_trimmed(struct tq_text text);

#endif
