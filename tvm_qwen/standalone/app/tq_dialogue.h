/* Messages, commands and answers on the console. */
#ifndef TQ_DIALOGUE_H
#define TQ_DIALOGUE_H

/* Returns after /exit, or at the end of the input. */
void tq_converse(void);

#endif
