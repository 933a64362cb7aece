/* The contract between generated code and the runtime. All that a run changes is in its context or
 * on its stack, so any number of models and contexts can share a program. */
#ifndef TQ_MODEL_H
#define TQ_MODEL_H

#include <stdint.h>

/* The arenas of the memory map. They are pointers because a symbol cannot reach past 2 GiB. */
struct tq_memory {
  const uint8_t *weights;
  uint8_t *io;        /* inputs and outputs */
  uint8_t *state;     /* zero at boot, and kept between calls */
  uint8_t *workspace; /* holds nothing between calls */
};

enum tq_fault {
  TQ_NO_FAULT = 0,
  TQ_FAULT_INDEX = 1,             /* detail: the index */
  TQ_FAULT_NON_FINITE_INPUT = 2,  /* detail: the bits of the float */
  TQ_FAULT_NON_FINITE_OUTPUT = 3, /* detail: the bits of the float */
  TQ_FAULT_DIVISION_BY_ZERO = 4,  /* detail: the dividend */
};

#define TQ_NO_CALL UINT32_MAX

struct tq_failure {
  enum tq_fault fault;
  uint32_t call;
  int64_t detail;
};

typedef void (*tq_task)(int64_t index, void *closure);

/* One use of a model. Every field but `memory` may be zero. */
struct tq_context {
  struct tq_memory memory;

  /* Runs task(0) to task(count - 1), each once and on any thread, and returns when all have ended.
   * `count` is from 2 to `threads`. */
  void (*parallel)(void *pool, tq_task task, void *closure, int64_t count);
  void *pool;
  uint32_t threads;

  void (*on_call)(struct tq_context *context); /* hears that `call` has changed */
  uint64_t (*clock)(void);                     /* times the token loop's sampling */
  struct tq_sampler *sampler;                  /* which the token loop needs */

  uint32_t entry, call;      /* under way */
  struct tq_failure failure; /* of the latest run */
};

/* One thread's part in a run. It lies on that thread's stack. */
struct tq_scope {
  struct tq_context *context;
  void *way_out;
  struct tq_failure failure;
};

/* Generated code defines these three. tq_enter computes the entry that the context names, on
 * `tensors`, which is its struct of model.h, or null for those of the io arena. */
void tq_enter(struct tq_scope *scope, const void *tensors, int64_t rows);
extern const int64_t tq_max_rows[];
extern const uint32_t tq_entry_count;

/* Runs an entry. The context is as good after a fault as before it. */
enum tq_fault tq_run_on(struct tq_context *context, uint32_t entry, const void *tensors,
                        int64_t rows);

static inline enum tq_fault tq_run(struct tq_context *context, uint32_t entry, int64_t rows) {
  return tq_run_on(context, entry, 0, rows);
}

/* An entry calls this before each kernel, so that faults, progress and time have an owner. */
void tq_begin_call(struct tq_scope *scope, uint32_t index);

/* Ends the run, from any thread, and blames the current call. */
_Noreturn void tq_fail(struct tq_scope *scope, enum tq_fault fault, int64_t detail);

/* The hooks of a board's own tile. */
struct tq_tile_hooks {
  void (*setup)(void), (*teardown)(void);
};

/* Shares task(0) to task(count - 1) among the context's threads. Tasks do not launch tasks. Unless
 * `hooks` is null, each thread that takes part calls them around all of its tasks. */
typedef void (*tq_kernel_task)(struct tq_scope *scope, int64_t index, void *closure);
void tq_launch(struct tq_scope *scope, const struct tq_tile_hooks *hooks, tq_kernel_task task,
               void *closure, int64_t count);

/* The last two are not in a library, but in a program that has the whole runtime. */

/* Runs task(0) to task(task_count - 1), each once and on whichever hart claims it, and returns
 * when all have ended. Tasks do not launch tasks. */
void TVMBackendParallelLaunch(tq_task task, void *closure, int64_t task_count);

/* tq_run_on, in the program's one context. A fault goes to tq_on_fault. */
void tq_run_in_program(uint32_t entry, const void *tensors, const struct tq_memory *memory,
                       int64_t rows);

#endif
