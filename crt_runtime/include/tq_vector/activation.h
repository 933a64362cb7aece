/* S-shaped functions. */
#ifndef TQ_VECTOR_ACTIVATION_H
#define TQ_VECTOR_ACTIVATION_H

#include "../tq_math/activation.h"
#include "bits.h"
#include "exponential.h"

TQ_INLINE vfloat32m2_t tq_sigmoid_v(vfloat32m2_t x, size_t vl) {
  vfloat64m4_t divisor = tq_sigmoid_divisors(__riscv_vfwcvt_f(x, vl), vl);
  return __riscv_vfncvt_f(__riscv_vfrdiv(divisor, 1, vl), vl);
}

TQ_INLINE vfloat32m2_t tq_tanh_v(vfloat32m2_t x, size_t vl) {
  vfloat64m4_t e = tq_expm1_wide_v(__riscv_vfwmul(tq_abs_v(x, vl), -2, vl), vl);
  vfloat64m4_t ratio = __riscv_vfdiv(e, __riscv_vfadd(e, 2, vl), vl);
  return tq_copy_sign_v(__riscv_vfncvt_f(ratio, vl), x, vl);
}

TQ_INLINE vfloat32m2_t tq_gelu_tanh_v(vfloat32m2_t x, size_t vl) {
  vfloat64m4_t wide = __riscv_vfwcvt_f(x, vl), cubic = __riscv_vfmul(wide, 0.044715, vl);
  cubic = __riscv_vfmul(__riscv_vfmul(cubic, wide, vl), wide, vl);
  vfloat64m4_t twice_u = __riscv_vfmul(__riscv_vfadd(wide, cubic, vl), 1.5957691216057308, vl);
  return __riscv_vfncvt_f(__riscv_vfdiv(wide, tq_sigmoid_divisors(twice_u, vl), vl), vl);
}

#endif
