/* The command line of the chat, where there is an operating system. */
#ifndef TQ_COMMAND_H
#define TQ_COMMAND_H

#include "tq_text.h"

/* How to answer is not here: the flags change tq_chat_settings. */
struct tq_command {
  const char *weights;
  const char *prompt; /* or null */
  bool is_bench;
  uint32_t threads, prompt_tokens; /* 0 unless given */
  uint64_t new_tokens;             /* likewise */
};
extern struct tq_command tq_command;

/* Prints the speeds of prefill and of decoding. */
void tq_bench(void);

#endif
