/* Runs a scalar and a vector function over the same steps. vector_forms.py adds the functions. */

/* The runtime's own tq_fail would end the guest at the first fault. */
#define tq_fail caught_fail
#define tq_dequantize_any caught_dequantize_any
#define tq_leading_zeros caught_leading_zeros
_Noreturn void caught_fail(enum tq_fault fault, int64_t detail);

#include "../crt_runtime/tq_fixed.c"
#include "tq_vector.h"

struct io {
  int64_t bounds[SLOTS], in[3][SLOTS], scalar[SLOTS], vector[SLOTS];
  int64_t scalar_faults[SLOTS], vector_faults[SLOTS];
};

typedef void step(struct io *io, size_t at, size_t vl);

/* Returns 0, or the fault that `run` raised with its detail above it. */
int64_t attempt(struct io *io, size_t at, size_t vl, step *run);
__asm__(
    ".pushsection .text.attempt, \"ax\"\n"
    ".lcomm saved, 208\n"
    ".macro registers integer, real\n"
    "  lla t0, saved\n"
    "  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11\n"
    "    \\integer s\\n, 16 * \\n(t0)\n"
    "    \\real fs\\n, 16 * \\n + 8(t0)\n"
    "  .endr\n"
    "  \\integer ra, 192(t0)\n"
    "  \\integer sp, 200(t0)\n"
    ".endm\n"
    "attempt:\n"
    "  registers sd, fsd\n"
    "  jalr a3\n"
    "  li a0, 0\n"
    "  li a1, 0\n"
    "caught_fail:\n"
    "  slli a1, a1, 8\n"
    "  or a0, a0, a1\n"
    "  registers ld, fld\n"
    "  ret\n"
    ".popsection");

static void run_both(step *scalar, step *vector, struct io *io, int64_t steps) {
  for (int64_t i = 0; i < steps; i++) {
    size_t at = io->bounds[i], vl = io->bounds[i + 1] - at;
    io->scalar_faults[i] = attempt(io, at, vl, scalar);
    io->vector_faults[i] = attempt(io, at, vl, vector);
  }
}

#define STEP(name) static void name(struct io *io, size_t at, size_t vl)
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
