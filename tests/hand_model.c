/* A model written by hand, to test the runtime without the compiler. hand_model.py describes it. */
#include "tq_model.h"

enum { ROWS = 64, COLUMNS = 8, LAUNCHES = 12000 };
enum { NOTHING, INDEX, NON_FINITE, DIVISION, TRAP, RECURSION, HANG, OVERRUN, SCRIBBLE, BIG_FRAME,
       ENDLESS_CALLS };

struct io {
  int64_t x[ROWS][COLUMNS];
  int64_t y[ROWS][COLUMNS];
  int64_t mischief;
};

struct context {
  const struct tq_memory *memory;
  struct io *io;
  int64_t *scaled;
  int64_t *calls;
  volatile int has_misbehaved;
};

static struct context context_of(const struct tq_memory *memory) {
  return (struct context){memory, (struct io *)memory->io, (int64_t *)memory->workspace,
                          (int64_t *)memory->state};
}

static void scale_row(struct tq_scope *scope, int64_t row, void *closure) {
  struct context *c = closure;
  const int64_t *scale = (const int64_t *)(c->memory->weights + SCALE_OFFSET);
  for (int i = 0; i < COLUMNS; i++) c->scaled[row * COLUMNS + i] = c->io->x[row][i] * scale[i];
}

/* It adds, so a task that ran twice or not at all shows in the result. */
static void shift_row(struct tq_scope *scope, int64_t row, void *closure) {
  struct context *c = closure;
  const int64_t *bias = (const int64_t *)(c->memory->weights + BIAS_OFFSET);
  for (int i = 0; i < COLUMNS; i++) c->io->y[row][i] = c->scaled[row * COLUMNS + i] += bias[i];
}

static void affine(struct tq_scope *scope, const void *tensors, int64_t rows) {
  struct context c = context_of(&scope->context->memory);
  tq_begin_call(scope, 0);
  tq_launch(scope, 0, scale_row, &c, rows);
  tq_begin_call(scope, 1);
  tq_launch(scope, 0, shift_row, &c, rows);
  ++*c.calls;
}

static int64_t recurse(volatile int64_t *depth) {
  volatile int64_t deeper = *depth + 1;
  return deeper < INT64_MAX ? recurse(&deeper) + deeper : 0;
}

static __attribute__((noinline)) void use_big_frame(int64_t index) {
  volatile uint8_t frame[1 << 20];
  frame[index] = 1;
  (void)frame[index];
}

static void misbehave(struct tq_scope *scope, int64_t index, void *closure) {
  struct context *c = closure;
  volatile int64_t zero = 0;
  switch (c->io->mischief) {
    case INDEX:
      tq_fail(scope, TQ_FAULT_INDEX, -7);
    case NON_FINITE:
      tq_fail(scope, TQ_FAULT_NON_FINITE_INPUT, 0xFF800000);
    case DIVISION:
      tq_fail(scope, TQ_FAULT_DIVISION_BY_ZERO, 42);
    case TRAP:
#ifdef __riscv
      __asm__ volatile("li gp, -1; li tp, -1");
#endif
      *(volatile int64_t *)(zero + 8) = 1;
      break;
    case RECURSION:
      recurse(&zero);
      break;
    case HANG:
      while (!zero) continue;
      break;
    case ENDLESS_CALLS:
      while (!zero) tq_begin_call(scope, 1);
      break;
    case OVERRUN:
      c->scaled[ROWS * COLUMNS] = 1;
      break;
    case SCRIBBLE:
      *(int64_t *)(c->memory->weights + BIAS_OFFSET) = -1;
      break;
    case BIG_FRAME:
      use_big_frame(index);
  }
}

/* With two tasks, the lead's waits for the other, so that it is another hart that misbehaves. */
static void misbehave_elsewhere(struct tq_scope *scope, int64_t index, void *closure) {
  struct context *c = closure;
  if ((uintptr_t)closure - (uintptr_t)&index < 4096) {
    while (!c->has_misbehaved) continue;
    return;
  }
  c->has_misbehaved = 1;
  misbehave(scope, index, closure);
}

static void mischief(struct tq_scope *scope, const void *tensors, int64_t rows) {
  struct context c = context_of(&scope->context->memory);
  tq_begin_call(scope, 0);
  tq_begin_call(scope, 1);
  tq_launch(scope, 0, rows == 1 ? misbehave : misbehave_elsewhere, &c, rows);
}

static void count(struct tq_scope *scope, int64_t index, void *closure) {
  ((int64_t *)closure)[index]++;
}

static void many_launches(struct tq_scope *scope, const void *tensors, int64_t rows) {
  for (uint32_t call = 0; call < LAUNCHES; call++) {
    tq_begin_call(scope, call);
    tq_launch(scope, 0, count, ((struct io *)scope->context->memory.io)->y, rows);
  }
}

void tq_enter(struct tq_scope *scope, const void *tensors, int64_t rows) {
  uint32_t entry = scope->context->entry;
  (entry == 0 ? affine : entry == 1 ? mischief : many_launches)(scope, tensors, rows);
}

const int64_t tq_max_rows[] = {ROWS, 2, ROWS};
const uint32_t tq_entry_count = 3;
