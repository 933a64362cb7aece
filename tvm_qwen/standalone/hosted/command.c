#include "tq_command.h"

#include <errno.h>
#include <float.h>
#include <getopt.h>
#include <stdlib.h>
#include <string.h>

#include "command_settings.h"
#include "settings.h"
#include "tq_console.h"
#include "tq_conversation.h"
#include "tq_hosted.h"
#include "tq_runtime.h"

struct tq_command tq_command;

static const char usage[] =
    "usage: chat WEIGHTS [--prompt TEXT] [--threads N] [--bench] [FLAG ...]\n"
    "\n"
    "Answers each line of its input as a message of one chat, until the input ends.\n"
    "WEIGHTS is the weights.bin that was exported with this program.\n"
    "\n"
    "  --prompt TEXT           answer this one message, and end\n"
    "  --system TEXT           the system message\n"
    "  --threads N             by default, one for each core that it may run on\n"
    "  --bench                 print the speeds of prefill and of decoding, and end\n"
    "  --prompt-tokens N       the length of that prefill; --max-new-tokens sets the other\n"
    "\n"
    "sampling (the defaults are those of the export):\n"
    "  --max-new-tokens N      unless the context fills first\n"
    "  --greedy                always take the likeliest token\n"
    "  --temperature X         divides logits; 0 is greedy\n"
    "  --top-k N               keep the N likeliest; 0 keeps all\n"
    "  --top-p X               keep the likeliest that sum to X\n"
    "  --repetition-penalty X  above 1, discourages repeats\n"
    "  --seed N                repeats an answer\n"
    "  --stop TEXT             end before it; may be repeated\n";

enum flag {
  HELP = 'h', PROMPT = 256, SYSTEM, THREADS, BENCH, PROMPT_TOKENS, MAX_NEW_TOKENS,
  GREEDY, TEMPERATURE, TOP_K, TOP_P, REPETITION_PENALTY, SEED, STOP,
};

static const struct option flags[] = {
    {"help", no_argument, NULL, HELP},
    {"prompt", required_argument, NULL, PROMPT},
    {"system", required_argument, NULL, SYSTEM},
    {"threads", required_argument, NULL, THREADS},
    {"bench", no_argument, NULL, BENCH},
    {"prompt-tokens", required_argument, NULL, PROMPT_TOKENS},
    {"max-new-tokens", required_argument, NULL, MAX_NEW_TOKENS},
    {"greedy", no_argument, NULL, GREEDY},
    {"temperature", required_argument, NULL, TEMPERATURE},
    {"top-k", required_argument, NULL, TOP_K},
    {"top-p", required_argument, NULL, TOP_P},
    {"repetition-penalty", required_argument, NULL, REPETITION_PENALTY},
    {"seed", required_argument, NULL, SEED},
    {"stop", required_argument, NULL, STOP},
    {0},
};

static const char *name_of(int flag) {
  const struct option *each = flags;
  while (each->name && each->val != flag) each++;
  return each->name;
}

static uint64_t whole(int flag, unsigned long long least, unsigned long long most) {
  char *end;
  errno = 0;
  unsigned long long value = strtoull(optarg, &end, 10);
  if (errno || end == optarg || *end || strchr(optarg, '-') || value < least || value > most) {
    tq_hosted_stop("--%s %s: give a whole number from %llu to %llu", name_of(flag), optarg, least,
                   most);
  }
  return value;
}

static float real(int flag, float least, float most, const char *range) {
  char *end;
  double value = strtod(optarg, &end); /* rounded twice, as Python's is */
  if (end == optarg || *end || !(value >= least && value <= most)) {
    tq_hosted_stop("--%s %s: give %s", name_of(flag), optarg, range);
  }
  return (float)value;
}

static struct tq_text text(int flag) {
  const struct tq_text given = {(const uint8_t *)optarg, strlen(optarg)};
  for (size_t at = 0, next = 0; at < given.size; at = next) {
    uint8_t bytes[4];
    size_t size = tq_write_character(tq_read_character(given, &next), bytes);
    if (size != next - at || memcmp(bytes, given.bytes + at, size)) {
      tq_hosted_stop("--%s is not UTF-8, from its byte %zu", name_of(flag), at + 1);
    }
  }
  return given;
}

static void check(int flag, const char *problem) {
  if (problem) tq_hosted_stop("--%s: %s", name_of(flag), problem);
}

/* `stops` has room for every argument. */
static void take(int flag, struct tq_text *stops) {
  struct tq_answering *how = &tq_chat_settings;
  switch (flag) {
    case HELP:
      tq_print(usage);
      exit(0);
    case PROMPT:
      if (!tq_trimmed(text(flag), TQ_TRIM_BOTH).size) {
        tq_hosted_stop("--prompt is empty; give a message");
      }
      check(flag, tq_message_problem(text(flag)));
      tq_command.prompt = optarg;
      break;
    case SYSTEM:
      how->system = text(flag);
      check(flag, tq_system_problem(how->system));
      break;
    case THREADS:
      tq_command.threads = (uint32_t)whole(flag, 1, TQ_MAX_HARTS);
      break;
    case BENCH:
      tq_command.is_bench = true;
      break;
    case PROMPT_TOKENS:
      tq_command.prompt_tokens = (uint32_t)whole(flag, 1, TQ_MAX_LENGTH - 1);
      break;
    case MAX_NEW_TOKENS:
      tq_command.new_tokens = how->max_new_tokens = whole(flag, 1, UINT64_MAX);
      break;
    case TEMPERATURE:
      how->sampling.temperature = real(flag, 0, FLT_MAX, "a finite number, 0 or more");
      break;
    case TOP_K: {
      uint64_t kept = whole(flag, 0, UINT64_MAX);
      how->sampling.top_k = kept < TQ_VOCAB_SIZE ? (uint32_t)kept : 0;
      break;
    }
    case TOP_P:
      how->sampling.top_p = real(flag, FLT_MIN, 1, "a number above 0 and at most 1");
      break;
    case REPETITION_PENALTY:
      how->sampling.repetition_penalty = real(flag, FLT_MIN, FLT_MAX, "a finite number above 0");
      break;
    case SEED:
      how->seed = whole(flag, 0, UINT64_MAX);
      tq_chat_has_seed = true;
      break;
    case STOP:
      if (!*optarg) tq_hosted_stop("--stop is empty; give the text to stop at");
      if (how->stops != stops) how->stop_count = 0;
      how->stops = stops;
      stops[how->stop_count++] = text(flag);
      break;
  }
}

static void take_weights(const char *path) {
  if (tq_command.weights) {
    tq_hosted_stop("%s is one argument too many; a message goes after --prompt", path);
  }
  tq_command.weights = path;
}

static void read_command(int count, char **arguments) {
  struct tq_text *stops = calloc((size_t)count, sizeof *stops);
  if (!stops) tq_hosted_stop("out of memory");
  bool is_given[STOP + 1] = {false};
  /* After "-" a word that is no flag comes as 1, and after ":" a missing value as ':'. */
  for (int flag; (flag = getopt_long(count, arguments, "-:h", flags, NULL)) != -1;) {
    if (flag == ':') tq_hosted_stop("%s needs a value", arguments[optind - 1]);
    if (flag == '?' && optopt > 0 && optopt < PROMPT && optopt != HELP) {
      tq_hosted_stop("-%c is not a flag; --help lists them", optopt);
    }
    if (flag == '?') tq_hosted_stop("%s is not a flag; --help lists them", arguments[optind - 1]);
    if (flag == 1) take_weights(optarg);
    take(flag, stops);
    is_given[flag] = true;
  }
  while (optind < count) take_weights(arguments[optind++]);

  if (!tq_command.weights) tq_hosted_stop("give the path of weights.bin; --help says more");
  if (is_given[BENCH] && is_given[PROMPT]) tq_hosted_stop("with --bench, leave out --prompt");
  if (is_given[PROMPT_TOKENS] && !is_given[BENCH]) tq_hosted_stop("--prompt-tokens is for --bench");
  if (is_given[BENCH] && tq_command.new_tokens >= TQ_MAX_LENGTH) {
    tq_hosted_stop("--max-new-tokens: the context has room for %d", TQ_MAX_LENGTH - 1);
  }
  float *temperature = &tq_chat_settings.sampling.temperature;
  bool asks_to_sample = is_given[TOP_K] || is_given[TOP_P];
  if (asks_to_sample && !is_given[TEMPERATURE]) *temperature = CHAT_TEMPERATURE;
  if (is_given[GREEDY]) *temperature = 0;
}

int main(int count, char **arguments) {
  read_command(count, arguments);
  tq_hosted_boot((struct tq_hosted_options){
      .weights = tq_command.weights,
      .threads = tq_command.threads,
  });
}
