/* Prints how much of each prompt was reused, and the answer's ids. The arguments are a chat's
 * messages. Then one prompt is given twice, continued with its answer, and changed. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

/* The library may not count on zeros. */
#define BUFFER(size) {memset(aligned_alloc(MODEL_ALIGNMENT, size), 0x7F, size), size}

static bool ignore(struct model_text text, void *user) { return true; }

static struct model_completion completion;

static void print_completion(enum model_status status) {
  if (status != MODEL_OK) exit(1);
  printf("%zu", completion.reused_tokens);
  for (size_t i = 0; i < completion.new_tokens; i++) printf(" %u", completion.ids[i]);
  printf("\n");
}

int main(int count, char **arguments) {
  const struct model_setup setup = {
      .context = BUFFER(MODEL_CONTEXT_SIZE),
      .weights = BUFFER(MODEL_WEIGHTS_SIZE),
      .cache = BUFFER(MODEL_CACHE_SIZE),
      .workspace = BUFFER(MODEL_WORKSPACE_SIZE),
      .io = BUFFER(MODEL_IO_SIZE),
  };
  struct model_context *context;
  FILE *file = fopen(MODEL_WEIGHTS_FILE, "rb");
  if (!fread((void *)setup.weights.data, MODEL_WEIGHTS_SIZE, 1, file)) return 1;
  if (model_init(&context, &setup) != MODEL_OK) return 1;

  struct model_answering how = {.sampling = model_default_sampling(), .on_text = ignore};
  how.sampling.max_new_tokens = 6;
  static struct model_chat chat;
  for (int i = 1; i < count; i++) {
    const struct model_text message = {arguments[i], strlen(arguments[i])};
    print_completion(model_answer(context, &chat, message, &how, &completion));
  }

  uint32_t ids[12] = {5, 6, 7, 8, 9, 10};
  for (int i = 0; i < 2; i++) {
    print_completion(model_generate(context, ids, 6, &how.sampling, NULL, NULL, &completion));
  }
  memcpy(ids + 6, completion.ids, 6 * sizeof *ids);
  print_completion(model_generate(context, ids, 12, &how.sampling, NULL, NULL, &completion));
  ids[3] = 11;
  print_completion(model_generate(context, ids, 12, &how.sampling, NULL, NULL, &completion));
}
