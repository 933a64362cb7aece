/* Times llama.cpp on one thread: llama_driver MODEL.gguf DECODED_TOKENS ID...
 * Prints what `tvm-qwen generate --greedy --json` does. Loading the model is not timed. */
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { CONTEXT = 256 };

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static llama_token next(struct llama_context *context, llama_token *ids, int count) {
  if (llama_decode(context, llama_batch_get_one(ids, count))) exit(1);
  const float *logits = llama_get_logits_ith(context, -1);
  int words = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
  llama_token best = 0;
  for (llama_token id = 1; id < words; id++) best = logits[id] > logits[best] ? id : best;
  return best;
}

int main(int argc, char **argv) {
  llama_token prompt[CONTEXT];
  int count = argc - 3;
  if (count < 1 || count > CONTEXT) return 2;
  for (int n = 0; n < count; n++) prompt[n] = atoi(argv[3 + n]);

  llama_log_set(log_errors, NULL);
  llama_backend_init();
  struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
  struct llama_context_params settings = llama_context_default_params();
  settings.n_ctx = CONTEXT;
  settings.n_threads = settings.n_threads_batch = 1;
  struct llama_context *context = model ? llama_init_from_model(model, settings) : NULL;
  if (!context) return 1;

  double start = now();
  llama_token token = next(context, prompt, count);
  double first = now();
  printf("{\"token_ids\": [%d", token);
  for (int n = atoi(argv[2]); n > 0; n--) printf(", %d", token = next(context, &token, 1));
  printf("], \"prefill_seconds\": %f, \"decode_seconds\": %f}\n", first - start, now() - first);
  return 0;
}
