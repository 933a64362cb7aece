/* The two tests of llama-bench, each from an empty cache: ppN is a prompt of N tokens, and tgN is N
 * tokens one at a time. A slow machine gets shorter and fewer runs, so that all take a minute. */
#include <math.h>
#include <stdio.h>

#include "command_settings.h"
#include "tq_board.h"
#include "tq_command.h"
#include "tq_console.h"
#include "tq_runtime.h"
#include "tq_sequence.h"

enum { MOST_RUNS = 5, SECONDS_A_RUN = 12, SECONDS_A_TEST = 30 };

struct test {
  const char *name;
  bool is_prefill;
  uint32_t warm_up_tokens, usual_tokens;
};

static bool go_on(uint32_t id, void *user) {
  (void)id, (void)user;
  return true;
}

static double seconds_for(const struct test *test, uint32_t tokens) {
  static uint32_t ids[TQ_MAX_LENGTH];
  for (uint32_t i = 0; i < tokens; i++) ids[i] = (uint32_t)(tq_random(0, i) % TQ_VOCAB_SIZE);
  const struct tq_generation how = {
      .sampling = {.repetition_penalty = 1, .top_p = 1},
      .max_new_tokens = test->is_prefill ? 1 : tokens,
      .on_token = go_on,
  };
  tq_generator_forget(tq_program_generator());
  uint64_t start = tq_board_ticks();
  tq_generate(ids, test->is_prefill ? tokens : 1, &how);
  return (double)(tq_board_ticks() - start) / CHAT_TICKS_A_SECOND;
}

/* `tokens` may be 0, for as many of the usual as fit the context and the time. */
static void print_row(const struct test *test, uint32_t tokens) {
  uint32_t few = test->warm_up_tokens < TQ_MAX_LENGTH ? test->warm_up_tokens : 1;
  double seconds_a_token = seconds_for(test, few) / few;
  if (!tokens) {
    tokens = test->usual_tokens;
    while (tokens > 1 && (tokens >= TQ_MAX_LENGTH || tokens * seconds_a_token > SECONDS_A_RUN)) {
      tokens /= 2;
    }
  }

  double rates[MOST_RUNS], spent = 0, mean = 0, squares = 0;
  int runs = 0;
  do {
    double seconds = seconds_for(test, tokens);
    rates[runs++] = tokens / seconds;
    spent += seconds;
  } while (runs < MOST_RUNS && spent + spent / runs < SECONDS_A_TEST);
  for (int i = 0; i < runs; i++) mean += rates[i] / runs;
  for (int i = 0; i < runs; i++) squares += (rates[i] - mean) * (rates[i] - mean);

  char name[16], rate[64], row[160];
  snprintf(name, sizeof name, "%s%u", test->name, tokens);
  snprintf(rate, sizeof rate, "%.2f ± %.2f", mean, runs > 1 ? sqrt(squares / (runs - 1)) : 0);
  snprintf(row, sizeof row, "| %-8s | %8.2f MiB | %7u | %4d | %6s | %19s |\n", CHAT_NUMERICS,
           (double)tq_config.weights.size / (1 << 20), tq_program.threads, runs, name, rate);
  tq_print(row);
}

void tq_bench(void) {
  tq_print("| numerics |         size | threads | runs |   test |                t/s |\n"
           "| -------- | -----------: | ------: | ---: | -----: | -----------------: |\n");
  print_row(&(struct test){"pp", true, 16, 512}, tq_command.prompt_tokens);
  print_row(&(struct test){"tg", false, 2, 128}, (uint32_t)tq_command.new_tokens);
}
