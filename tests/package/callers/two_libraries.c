/* A Linux program with two contexts of `first` and one of `second`, all at work at once, under a
 * signal that needs tp. It prints what went wrong on purpose, and writes each context's output. */
#include <errno.h>
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>

#include "first.h"
#include "inputs.h"
#include "second.h"

static _Atomic int signals;

static void on_signal(int number) {
  volatile int *error = &errno, before = *error;
  *error = EINTR;
  signals++;
  *error = before;
}

struct job {
  void (*task)(int64_t, void *);
  void *closure;
  int64_t index;
};

static void *work(void *argument) {
  struct job *job = argument;
  job->task(job->index, job->closure);
  return NULL;
}

/* The caller does none of it, so every fault in a task is on another thread. */
static void parallel(void *launches, void (*task)(int64_t, void *), void *closure, int64_t count) {
  struct job jobs[count];
  pthread_t threads[count];
  ++*(int *)launches;
  for (int64_t i = 0; i < count; i++) {
    jobs[i] = (struct job){task, closure, i};
    pthread_create(&threads[i], NULL, work, &jobs[i]);
  }
  for (int64_t i = 0; i < count; i++) pthread_join(threads[i], NULL);
}

static void *junk(size_t size) { return memset(aligned_alloc(64, size + 64), 0xFF, size + 64); }

static void *weights_of(const char *path, size_t size) {
  void *data = junk(size);
  if (fread(data, 1, size, fopen(path, "rb")) != size) exit(2);
  return data;
}

#define SETUP(name, data, launches)                                                      \
  (struct name##_setup){                                                                 \
      .context = {junk(name##_query().context.size), name##_query().context.size},       \
      .weights = {data, name##_query().weights.size},                                    \
      .workspace = {junk(name##_query().workspace.size), name##_query().workspace.size}, \
      .parallel = parallel,                                                              \
      .pool = launches,                                                                  \
      .threads = 3}

static void *weights[2];

#define USER(name, index)                                                                       \
  static void *use_##name(void *y) {                                                            \
    int launches = 0;                                                                           \
    struct name##_context *context;                                                             \
    enum name##_status status = name##_init(&context, &SETUP(name, weights[index], &launches)); \
    fesetround(FE_UPWARD);                                                                      \
    for (int i = 0; i < 4 && !status; i++) {                                                    \
      status = name##_forward(context, &(struct name##_forward_tensors){ids, x, y}, 1);         \
    }                                                                                           \
    if (status) printf(#name ": %s\n", name##_describe(status)), exit(1);                       \
    if (!launches || fegetround() != FE_UPWARD) exit(3);                                        \
    return NULL;                                                                                \
  }
USER(first, 0)
USER(second, 1)

static void try_setup(const char *what, struct first_setup setup) {
  struct first_context *context;
  printf("%s: %s\n", what, first_describe(first_init(&context, &setup)));
}
#define TRY_SETUP(what, change)      \
  do {                               \
    struct first_setup setup = good; \
    change;                          \
    try_setup(what, setup);          \
  } while (0)

static void try_run(const char *what, struct first_context *context, const int64_t *some_ids,
                    const float *some_x, float *y, int64_t rows) {
  enum first_status status =
      first_forward(context, &(struct first_forward_tensors){some_ids, some_x, y}, rows);
  struct first_error error = first_last_error(context);
  printf("%s: %s, %#llx%s\n", what, first_describe(status), (long long)error.detail & 0x7FFFFFFF,
         error.call >= 0 ? ", in a kernel" : "");
}

static void misuse(float *y) {
  int launches = 0;
  const struct first_setup good = SETUP(first, weights[0], &launches);
  uint8_t *middle = (uint8_t *)weights[0] + FIRST_WEIGHTS_SIZE / 2;
  TRY_SETUP("foreign", setup.weights.data = weights[1]);
  TRY_SETUP("truncated", setup.weights.size--);
  TRY_SETUP("damaged", *middle ^= 1);
  *middle ^= 1;
  TRY_SETUP("short", setup.workspace.size--);
  TRY_SETUP("misaligned", setup.workspace.data = (char *)setup.workspace.data + 8);
  TRY_SETUP("null", setup.context.data = NULL);

  struct first_context *context;
  first_init(&context, &good);
  static float bad[sizeof x / sizeof *x];
  try_run("index", context, (int64_t[ROWS]){[ROWS - 1] = 99}, x, y, 1);
  bad[DEPTH + 1] = __builtin_inff();
  try_run("infinity", context, ids, bad, y, 1);
  for (size_t i = 0; i < sizeof x / sizeof *x; i++) bad[i] = 3e38f;
  launches = 0;
  try_run("overflow", context, ids, bad, y, 1);
  if (!launches) exit(3);
  try_run("rows", context, ids, x, y, 2);
  try_run("tensor", context, ids, (const float *)((const char *)x + 1), y, 1);
  try_run("afterwards", context, ids, x, y, 1);
}

int main(int count, char **arguments) {
  static float y[4][ROWS * WIDTH];
  weights[0] = weights_of(arguments[1], FIRST_WEIGHTS_SIZE);
  weights[1] = weights_of(arguments[2], SECOND_WEIGHTS_SIZE);
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART}, NULL);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
  /* Only the threads that compute hear it. */
  pthread_t users[3];
  for (int i = 0; i < 3; i++) pthread_create(&users[i], NULL, i < 2 ? use_first : use_second, y[i]);
  sigset_t alarm;
  sigemptyset(&alarm);
  sigaddset(&alarm, SIGALRM);
  pthread_sigmask(SIG_BLOCK, &alarm, NULL);
  for (int i = 0; i < 3; i++) pthread_join(users[i], NULL);
  misuse(y[3]);
  fwrite(y, sizeof y, 1, fopen(arguments[3], "wb"));
  return !signals;
}
