/* Two contexts of one language model, which generate at once on a thread each.
 * A thread records each result as a line of numbers: ids, or the bytes of a text. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define EXPECT(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)

struct side {
  struct model_context *context;
  struct model_sampling sampling;
  const char *prompt, *system, *stop;
  struct model_chat chat;
  FILE *record;
};

static pthread_barrier_t barrier;

static struct model_text text_of(const char *text) {
  return (struct model_text){text, text ? strlen(text) : 0};
}

/* Neither thread leaves its first token before the other has come to its own. */
static bool meet(uint32_t id, void *has_met) {
  if (!*(bool *)has_met) pthread_barrier_wait(&barrier);
  return *(bool *)has_met = true;
}

static bool stop_at_once(uint32_t id, void *user) { return false; }

static bool record_text(struct model_text text, void *record) {
  for (size_t i = 0; i < text.size; i++) fprintf(record, " %d", (uint8_t)text.data[i]);
  return true;
}

static void record_ids(FILE *record, const uint32_t *ids, size_t count) {
  for (size_t i = 0; i < count; i++) fprintf(record, " %u", ids[i]);
  fprintf(record, "\n");
}

static void *talk(void *argument) {
  struct side *side = argument;
  uint32_t ids[MODEL_MAX_LENGTH], work[1024];
  size_t length;
  for (enum model_encoding how = MODEL_ENCODE_PLAIN; how <= MODEL_ENCODE_PROMPT; how++) {
    EXPECT(!model_encode(text_of(side->prompt), how, ids, MODEL_MAX_LENGTH, &length, work, 1024));
    record_ids(side->record, ids, length);
  }
  for (size_t i = 0; i < length; i++) {
    if (!model_is_special(ids[i])) record_text(model_token_text(ids[i]), side->record);
  }
  fprintf(side->record, "\n");

  struct model_completion done;
  bool has_met = false;
  for (int round = 0; round < 3; round++) {
    if (round == 2) model_forget_cache(side->context);
    EXPECT(!model_generate(side->context, ids, length, &side->sampling, meet, &has_met, &done));
    EXPECT(done.prompt_tokens == length && done.reused_tokens == (round == 1 ? length - 1 : 0));
    record_ids(side->record, done.ids, done.new_tokens);
  }

  const struct model_text stop = text_of(side->stop);
  const struct model_answering how = {
      side->sampling, text_of(side->system), &stop, side->stop != NULL, record_text, side->record};
  char long_message[2 * MODEL_MAX_LENGTH] = {0};
  memset(long_message, '~', sizeof long_message - 1);
  for (int turn = 0; turn < 2; turn++) {
    EXPECT(model_answer(side->context, &side->chat, text_of(long_message), &how, NULL) ==
           MODEL_CONTEXT_FULL);
    EXPECT(!model_answer(side->context, &side->chat, text_of(side->prompt), &how, &done));
    EXPECT(turn == 0 || done.reused_tokens >= length);
    fprintf(side->record, "\n");
    record_ids(side->record, done.ids, done.new_tokens);
  }
  return NULL;
}

static void check_errors(struct model_context *context) {
  uint32_t ids[MODEL_MAX_LENGTH] = {1, MODEL_VOCAB_SIZE}, work[256];
  struct model_sampling sampling = model_default_sampling();
  struct model_completion done;
  EXPECT(model_generate(context, ids, 0, &sampling, NULL, NULL, NULL) == MODEL_BAD_ARGUMENT);
  EXPECT(model_generate(context, ids, 2, &sampling, NULL, NULL, NULL) == MODEL_BAD_INDEX);
  EXPECT(model_last_error(context).detail == MODEL_VOCAB_SIZE);
  ids[1] = 1;
  EXPECT(model_generate(context, ids, MODEL_MAX_LENGTH, &sampling, NULL, NULL, NULL) ==
         MODEL_CONTEXT_FULL);
  EXPECT(!model_generate(context, ids, 2, &sampling, stop_at_once, NULL, &done));
  EXPECT(done.finish == MODEL_FINISH_STOPPED && done.new_tokens == 1);
  sampling.temperature = NAN;
  EXPECT(model_generate(context, ids, 2, &sampling, NULL, NULL, NULL) == MODEL_BAD_ARGUMENT);

  size_t count;
  const struct model_text text = MODEL_TEXT("1 2 3");
  EXPECT(model_encode(text, MODEL_ENCODE_PLAIN, ids, 1, &count, work, 256) == MODEL_SHORT_BUFFER);
  EXPECT(count > 1 && ids[1] == 1);
  EXPECT(model_encode(text, MODEL_ENCODE_PLAIN, ids, 9, &count, work, 1) == MODEL_SHORT_BUFFER);
}

/* A fault ends an answer, and nothing that it left in the cache is used again. */
static void check_fault(struct side *side, struct model_buffer weights) {
  const uint32_t ids[] = {1, 1, 1};
  struct model_completion done;
  EXPECT(!model_generate(side->context, ids, 3, &side->sampling, stop_at_once, NULL, &done));
  uint32_t first = done.ids[0];
  void *saved = memcpy(malloc(weights.size), weights.data, weights.size);
  memset(weights.data, 0xFF, weights.size);
  EXPECT(model_generate(side->context, ids, 3, &side->sampling, NULL, NULL, NULL) ==
         MODEL_NON_FINITE_INPUT);
  memcpy(weights.data, saved, weights.size);
  EXPECT(!model_generate(side->context, ids, 3, &side->sampling, stop_at_once, NULL, &done));
  EXPECT(done.reused_tokens == 0 && done.ids[0] == first);
}

static struct model_buffer allocate(struct model_need need) {
  size_t size = (need.size / need.alignment + 1) * need.alignment;
  return (struct model_buffer){memset(aligned_alloc(need.alignment, size), 0xA5, size), need.size};
}

static struct model_context *new_context(struct model_buffer weights) {
  const struct model_needs needs = model_query();
  const struct model_setup setup = {
      .context = allocate(needs.context),
      .weights = {weights.data, weights.size},
      .cache = allocate(needs.cache),
      .workspace = allocate(needs.workspace),
      .io = allocate(needs.io),
  };
  struct model_context *context;
  EXPECT(model_init(&context, &setup) == MODEL_OK);
  return context;
}

/* Arguments: a prompt and a file for each side, and the second's system and stop. */
int main(int count, char **arguments) {
  static struct side sides[2] = {
      {.sampling = {1, 0, 0, 1, .max_new_tokens = 10}},
      {.sampling = {1.3f, 1.5f, 50, 0.9f, .seed = 7, .max_new_tokens = 10}},
  };
  sides[1].system = arguments[5];
  sides[1].stop = arguments[6];
  const struct model_buffer weights = allocate(model_query().weights);
  EXPECT(fread(weights.data, weights.size, 1, fopen(MODEL_WEIGHTS_FILE, "rb")));
  pthread_t threads[2];
  pthread_barrier_init(&barrier, NULL, 2);
  for (int i = 0; i < 2; i++) {
    sides[i].context = new_context(weights);
    sides[i].prompt = arguments[1 + 2 * i];
    sides[i].record = fopen(arguments[2 + 2 * i], "w");
    EXPECT(!pthread_create(&threads[i], NULL, talk, &sides[i]));
  }
  for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
  check_errors(sides[0].context);
  check_fault(&sides[0], weights);
}
