/* The steps of norms and Softmax, and plain sums. Floats are added in the order of their lanes. */
#ifndef TQ_VECTOR_ROWS_H
#define TQ_VECTOR_ROWS_H

#include "../tq_math/rows.h"
#include "bits.h"

TQ_INLINE vfloat64m4_t tq_square_v(vfloat32m2_t x, size_t vl) { return __riscv_vfwmul(x, x, vl); }

/* As integers, the bits of floats sort as their ranks do, but backwards if all are negative. */
TQ_INLINE vfloat32m2_t tq_larger_v(vfloat32m2_t peak, vfloat32m2_t x, size_t vl) {
  vint32m2_t a = __riscv_vreinterpret_i32m2(peak), b = __riscv_vreinterpret_i32m2(x);
  vint32m2_t most = __riscv_vmax(a, b, vl);
  return __riscv_vreinterpret_f32m2(__riscv_vmin_mu(__riscv_vmslt(most, 0, vl), most, a, b, vl));
}

TQ_INLINE float tq_larger_fold(float peak, vfloat32m2_t x, size_t vl) {
  /* That is usual in a long row, and takes half as long to see. */
  if (__riscv_vcpop(__riscv_vmflt(x, peak, vl), vl) == vl) return peak;
  vint32m2_t bits = __riscv_vreinterpret_i32m2(x);
  vint32m1_t first = __riscv_vmv_s_x_i32m1((int32_t)tq_bits(peak), vl);
  int32_t most = __riscv_vmv_x(__riscv_vredmax(bits, first, vl));
  return tq_float((uint32_t)(most >= 0 ? most : __riscv_vmv_x(__riscv_vredmin(bits, first, vl))));
}

TQ_INLINE float tq_sum_float32_fold(float total, vfloat32m2_t x, size_t vl) {
  return __riscv_vfmv_f(__riscv_vfredosum(x, __riscv_vfmv_s_f_f32m1(total, vl), vl));
}

TQ_INLINE double tq_sum_float64_fold(double total, vfloat64m4_t x, size_t vl) {
  return __riscv_vfmv_f(__riscv_vfredosum(x, __riscv_vfmv_s_f_f64m1(total, vl), vl));
}

TQ_INLINE int32_t tq_sum_int32_fold(int32_t total, vint32m2_t x, size_t vl) {
  return __riscv_vmv_x(__riscv_vredsum(x, __riscv_vmv_s_x_i32m1(total, vl), vl));
}

TQ_INLINE int64_t tq_sum_int64_fold(int64_t total, vint64m4_t x, size_t vl) {
  return __riscv_vmv_x(__riscv_vredsum(x, __riscv_vmv_s_x_i64m1(total, vl), vl));
}

TQ_INLINE uint64_t tq_sum_uint64_fold(uint64_t total, vuint64m4_t x, size_t vl) {
  return __riscv_vmv_x(__riscv_vredsum(x, __riscv_vmv_s_x_u64m1(total, vl), vl));
}

#endif
