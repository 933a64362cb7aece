/* The float steps of attention, which a vector unit takes as they are. */
#ifndef TQ_VECTOR_ATTENTION_H
#define TQ_VECTOR_ATTENTION_H

#include "../tq_math/attention.h"
#include "exponential.h"

TQ_INLINE vfloat32m2_t tq_times_vx(vfloat32m2_t a, float b, size_t vl) {
  return __riscv_vfmul(a, b, vl);
}

TQ_INLINE vfloat32m2_t tq_exp_below_vx(vfloat32m2_t x, float peak, size_t vl) {
  vfloat32m2_t gap = __riscv_vfrsub(x, peak, vl);
  /* From a gap of 0 to one of 87, the result is a normal float. */
  if (TQ_RARELY(tq_any_lane(__riscv_vmsgtu(tq_bits_v(gap, vl), tq_bits(87), vl), vl))) {
    return tq_exp_v(__riscv_vfsub(x, peak, vl), vl);
  }
  /* Added to 2^52, the product is rounded to an integer, which is then the low bits of the sum. */
  vfloat64m4_t bias = __riscv_vfmv_v_f_f64m4(0x1p52 + 126 * 0x1p32, vl);
  vfloat64m4_t wide = __riscv_vfwcvt_f(gap, vl);
  wide = __riscv_vfmadd(wide, TQ_LOG2E / -128., bias, __RISCV_FRM_RUP, vl);
  vint64m4_t t = __riscv_vreinterpret_i64m4(wide);
  vuint32m2_t field = __riscv_vreinterpret_u32m2(__riscv_vnsra(t, 32, vl));
  return tq_normal_floats(tq_exp2_fractions(t, vl), field, vl);
}

TQ_INLINE double tq_add_wide_fold(double total, vfloat32m2_t x, size_t vl) {
  return __riscv_vfmv_f(__riscv_vfwredosum(x, __riscv_vfmv_s_f_f64m1(total, vl), vl));
}

#endif
