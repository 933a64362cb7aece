/* Runs a scalar and a vector function over the same steps. vector_forms.py adds the functions. */

#include "tq_fixed.h"
#include "tq_unwind.h"
#include "tq_vector.h"

struct io {
  int64_t bounds[SLOTS], in[3][SLOTS], scalar[SLOTS], vector[SLOTS];
  int64_t scalar_faults[SLOTS], vector_faults[SLOTS];
};

/* Returns 0, or the fault of that step with its detail above it. */
static int64_t attempt(struct tq_scope scope, struct io *io, int64_t step, tq_body run) {
  tq_try(&scope, io, step, run);
  return (int64_t)((uint64_t)scope.failure.detail << 8 | scope.failure.fault);
}

static void run_both(struct tq_scope *scope, tq_body scalar, tq_body vector, int64_t steps) {
  struct io *io = (struct io *)scope->context->memory.io;
  for (int64_t i = 0; i < steps; i++) {
    io->scalar_faults[i] = attempt(*scope, io, i, scalar);
    io->vector_faults[i] = attempt(*scope, io, i, vector);
  }
}

#define STEP(name, ...)                                                          \
  static void name(struct tq_scope *scope, const void *argument, int64_t step) { \
    struct io *io = (struct io *)argument;                                       \
    size_t at = io->bounds[step], vl = io->bounds[step + 1] - at;                \
    __VA_ARGS__                                                                  \
  }
#define EACH_LANE for (size_t i = 0; i < vl; i++)

#define LOAD(from)                                                  \
  _Generic(*from,                                                   \
      float: __riscv_vle32_v_f32m2((const void *)from, vl),         \
      int32_t: __riscv_vle32_v_i32m2((const void *)from, vl),       \
      uint32_t: __riscv_vle32_v_u32m2((const void *)from, vl),      \
      double: __riscv_vle64_v_f64m4((const void *)from, vl),        \
      int64_t: __riscv_vle64_v_i64m4((const void *)from, vl),       \
      uint64_t: __riscv_vle64_v_u64m4((const void *)from, vl))
#define STORE_MASK(to, mask, vl) \
  __riscv_vse8((uint8_t *)(to), __riscv_vmerge(__riscv_vmv_v_x_u8mf2(0, vl), 1, mask, vl), vl)

#define tq_sum_float32(total, x) (total + x)
#define tq_sum_float64(total, x) (total + x)
#define tq_sum_int32 tq_add_signed
#define tq_sum_int64 tq_add_signed
#define tq_sum_uint64 tq_add_unsigned
