/* WEIGHTS, then for each prompt "COUNT ID...". Prints the tokens reused, and COUNT greedy ones. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static struct model_buffer allocate(struct model_need need) {
  size_t size = (need.size / need.alignment + 1) * need.alignment;
  return (struct model_buffer){aligned_alloc(need.alignment, size), size};
}

int main(int count, char **arguments) {
  const struct model_needs needs = model_query();
  struct model_buffer weights = allocate(needs.weights);
  weights.size = fread(weights.data, 1, weights.size, fopen(arguments[1], "rb"));
  const struct model_setup setup = {
      .context = allocate(needs.context),
      .weights = {weights.data, weights.size},
      .cache = allocate(needs.cache),
      .workspace = allocate(needs.workspace),
      .io = allocate(needs.io),
  };
  struct model_context *context;
  if (model_init(&context, &setup)) return 1;

  for (int i = 2; i < count; i++) {
    char *text = arguments[i];
    struct model_sampling sampling = {.repetition_penalty = 1};
    sampling.max_new_tokens = strtoul(text, &text, 10);
    uint32_t ids[100], length = 0;
    while (*text) ids[length++] = strtoul(text, &text, 10);
    struct model_completion done;
    if (model_generate(context, ids, length, &sampling, NULL, NULL, &done)) return 1;
    printf("%zu", (size_t)done.reused_tokens);
    for (size_t j = 0; j < done.new_tokens; j++) printf(" %u", done.ids[j]);
    printf("\n");
  }
}
