/* A chat on the standard streams. By now app/command.c has read the command line. */
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "app/tq_command.h"
#include "app/tq_console.h"
#include "app/tq_conversation.h"
#include "app/tq_dialogue.h"
#include "tq_hosted.h"
#include "tq_ram.h"

/* The system gives zeroed arenas, and the weights are checked below, once the threads can help. */
void tq_prepare_ram(void) {}

static void check_chunk(int64_t index, void *is_damaged) {
  if (!tq_ram_chunk_is_sound((uint64_t)index)) *(atomic_bool *)is_damaged = true;
}

/* This also reads the file in, which the first token would have had to wait for anyway. */
static void check_weights(void) {
  atomic_bool is_damaged = false;
  TVMBackendParallelLaunch(check_chunk, &is_damaged, (int64_t)tq_chunk_count(&tq_config.chunks));
  if (is_damaged) tq_hosted_stop("%s is damaged; copy it again", tq_command.weights);
}

/* Only the answer goes to the standard output. */
static void answer_once(const char *prompt) {
  const struct tq_text message = {(const uint8_t *)prompt, strlen(prompt)};
  enum tq_finish finish = tq_answer(message, tq_show);
  if (finish == TQ_FINISH_REFUSED) {
    tq_hosted_stop("the prompt does not fit in the context of %d tokens", TQ_MAX_LENGTH);
  }
  tq_print("\n");
  if (finish == TQ_FINISH_CONTEXT) fputs("[The context is full.]\n", stderr);
  if (finish == TQ_FINISH_LENGTH) fputs("[Cut short by --max-new-tokens.]\n", stderr);
}

int tq_main(void) {
  check_weights();
  if (tq_command.is_bench) tq_bench();
  else if (tq_command.prompt) answer_once(tq_command.prompt);
  else tq_converse();
  return 0;
}

/* tq_model.h and tq_runtime.h list the faults, and metadata.json the calls. */
_Noreturn void tq_on_fault(const struct tq_fault_report *report) {
  tq_hosted_stop("%s%sfault %u in call %d, detail %lld", tq_explanation,
                 tq_explanation[0] ? ": " : "", report->fault, (int32_t)report->call,
                 (long long)report->detail);
}
