/* The float steps of attention, which a vector unit takes as they are. */
#ifndef TQ_VECTOR_ATTENTION_H
#define TQ_VECTOR_ATTENTION_H

#include "../tq_math/attention.h"
#include "exponential.h"

TQ_INLINE vfloat32m2_t tq_times_vx(vfloat32m2_t a, float b, size_t vl) {
  return __riscv_vfmul(a, b, vl);
}

TQ_INLINE vfloat32m2_t tq_exp_below_vx(vfloat32m2_t x, float peak, size_t vl) {
  return tq_exp_v(__riscv_vfsub(x, peak, vl), vl);
}

TQ_INLINE double tq_add_wide_fold(double total, vfloat32m2_t x, size_t vl) {
  return __riscv_vfmv_f(__riscv_vfwredosum(x, __riscv_vfmv_s_f_f64m1(total, vl), vl));
}

#endif
