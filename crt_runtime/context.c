/* Runs an entry in a context, and shares its kernels' tasks among that context's threads. */
#include <stdatomic.h>

#include "tq_model.h"
#include "tq_unwind.h"

void tq_begin_call(struct tq_scope *scope, uint32_t index) {
  struct tq_context *context = scope->context;
  context->call = index;
  if (context->on_call) context->on_call(context);
}

enum tq_fault tq_run_on(struct tq_context *context, uint32_t entry, const void *tensors,
                        int64_t rows) {
  struct tq_scope scope = {.context = context};
  context->entry = entry;
  context->call = TQ_NO_CALL;
  tq_try(&scope, tensors, rows, tq_enter);
  context->failure = scope.failure;
  if (!scope.failure.fault) tq_begin_call(&scope, TQ_NO_CALL);
  return scope.failure.fault;
}

_Noreturn void tq_fail(struct tq_scope *scope, enum tq_fault fault, int64_t detail) {
  scope->failure = (struct tq_failure){fault, scope->context->call, detail};
  tq_unwind(scope);
}

struct launch {
  struct tq_scope *owner;
  const struct tq_tile_hooks *hooks;
  tq_kernel_task task;
  void *closure;
  int64_t count;
  _Atomic int64_t next;
  atomic_uint has_failed;
};

static void claim_tasks(struct tq_scope *scope, const void *argument, int64_t index) {
  struct launch *launch = (struct launch *)argument;
  for (; index < launch->count; index = launch->next++) launch->task(scope, index, launch->closure);
}

/* Each worker claims tasks until none is left, so the load is even whatever the pool does. */
static void work(int64_t worker, void *closure) {
  (void)worker;
  struct launch *launch = closure;
  int64_t first = launch->next++;
  if (first >= launch->count) return;
  struct tq_scope scope = {.context = launch->owner->context};
  if (launch->hooks) launch->hooks->setup();
  tq_try(&scope, launch, first, claim_tasks);
  if (launch->hooks) launch->hooks->teardown();
  if (!scope.failure.fault) return;
  launch->next = launch->count;
  if (!atomic_exchange(&launch->has_failed, 1)) launch->owner->failure = scope.failure;
}

void tq_launch(struct tq_scope *scope, const struct tq_tile_hooks *hooks, tq_kernel_task task,
               void *closure, int64_t count) {
  struct tq_context *context = scope->context;
  int64_t workers = count < context->threads ? count : context->threads;
  if (workers <= 1 && !hooks) {
    for (int64_t index = 0; index < count; index++) task(scope, index, closure);
    return;
  }
  struct launch launch = {scope, hooks, task, closure, count, 0, 0};
  if (workers > 1) {
    context->parallel(context->pool, work, &launch, workers);
  } else {
    work(0, &launch);
  }
  if (scope->failure.fault) tq_unwind(scope);
}
