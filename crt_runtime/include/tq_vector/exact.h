/* Float operations with one right answer: comparisons, roundings and conversions. */
#ifndef TQ_VECTOR_EXACT_H
#define TQ_VECTOR_EXACT_H

#include "../tq_math/exact.h"
#include "bits.h"

TQ_INLINE vbool16_t tq_equal_v(vfloat32m2_t a, vfloat32m2_t b, size_t vl) {
  return __riscv_vmfeq(a, b, vl);
}

TQ_INLINE vbool16_t tq_less_v(vfloat32m2_t a, vfloat32m2_t b, size_t vl) {
  return __riscv_vmflt(a, b, vl);
}

TQ_INLINE vbool16_t tq_less_equal_v(vfloat32m2_t a, vfloat32m2_t b, size_t vl) {
  return __riscv_vmfle(a, b, vl);
}

TQ_INLINE vbool16_t tq_above_v(vfloat32m2_t x, vfloat32m2_t best, size_t vl) {
  return __riscv_vmandn(tq_equal_v(best, best, vl), tq_less_equal_v(x, best, vl), vl);
}

TQ_INLINE vbool16_t tq_below_v(vfloat32m2_t x, vfloat32m2_t best, size_t vl) {
  return __riscv_vmandn(tq_equal_v(best, best, vl), tq_less_equal_v(best, x, vl), vl);
}

TQ_INLINE vfloat32m2_t tq_maximum_v(vfloat32m2_t a, vfloat32m2_t b, size_t vl) {
  return __riscv_vmerge(a, b, tq_above_v(b, a, vl), vl);
}

TQ_INLINE vfloat32m2_t tq_minimum_v(vfloat32m2_t a, vfloat32m2_t b, size_t vl) {
  return __riscv_vmerge(a, b, tq_below_v(b, a, vl), vl);
}

/* The lane that a scalar loop would keep, given the extreme that the vector unit found. The unit
 * passes over NaNs and tells the zeros apart, where the loop keeps the first of either. */
TQ_INLINE float tq_first_extreme(vfloat32m2_t x, vfloat32m1_t found, size_t vl) {
  float extreme = __riscv_vfmv_f(found);
  long lane = __riscv_vfirst(tq_is_nan_v(x, vl), vl);
  if (lane < 0 && extreme == 0) lane = __riscv_vfirst(__riscv_vmfeq(x, 0, vl), vl);
  return lane < 0 ? extreme : tq_lane(x, (size_t)lane);
}

TQ_INLINE float tq_maximum_fold(float total, vfloat32m2_t x, size_t vl) {
  vfloat32m1_t found = __riscv_vfredmax(x, __riscv_vlmul_trunc_f32m1(x), vl);
  return tq_maximum(total, tq_first_extreme(x, found, vl));
}

TQ_INLINE float tq_minimum_fold(float total, vfloat32m2_t x, size_t vl) {
  vfloat32m1_t found = __riscv_vfredmin(x, __riscv_vlmul_trunc_f32m1(x), vl);
  return tq_minimum(total, tq_first_extreme(x, found, vl));
}

TQ_INLINE vfloat32m2_t tq_negative_v(vfloat32m2_t x, size_t vl) {
  return tq_float_v(__riscv_vxor(tq_bits_v(x, vl), TQ_SIGN, vl), vl);
}

TQ_INLINE vfloat32m2_t tq_sign_v(vfloat32m2_t x, size_t vl) {
  vfloat32m2_t raised = __riscv_vfmerge(x, 1, __riscv_vmfgt(x, 0, vl), vl);
  return __riscv_vfmerge(raised, -1, __riscv_vmflt(x, 0, vl), vl);
}

TQ_INLINE vfloat32m2_t tq_zero_nan_v(vfloat32m2_t x, size_t vl) {
  return __riscv_vfmerge(x, 0, tq_is_nan_v(x, vl), vl);
}

TQ_INLINE vfloat32m2_t tq_subtract_v(vfloat32m2_t a, vfloat32m2_t b, size_t vl) {
  return __riscv_vfsub(a, b, vl);
}

TQ_INLINE vfloat32m2_t tq_divide_v(vfloat32m2_t a, vfloat32m2_t b, size_t vl) {
  return __riscv_vfdiv(a, b, vl);
}

TQ_INLINE vfloat32m2_t tq_sqrt_v(vfloat32m2_t x, size_t vl) { return __riscv_vfsqrt(x, vl); }

/* The integers that x was rounded to, as floats. From 2^23 on, x is its own. */
TQ_INLINE vfloat32m2_t tq_whole_floats(vfloat32m2_t x, vint32m2_t whole, size_t vl) {
  vbool16_t is_small = __riscv_vmsltu(tq_magnitude_v(x, vl), tq_bits(0x1p23f), vl);
  return __riscv_vfsgnj_mu(is_small, x, __riscv_vfcvt_f(whole, vl), x, vl);
}

TQ_INLINE vfloat32m2_t tq_round_v(vfloat32m2_t x, size_t vl) {
  return tq_whole_floats(x, __riscv_vfcvt_x(x, vl), vl);
}

TQ_INLINE vfloat32m2_t tq_floor_v(vfloat32m2_t x, size_t vl) {
  return tq_whole_floats(x, __riscv_vfcvt_x(x, __RISCV_FRM_RDN, vl), vl);
}

TQ_INLINE vfloat32m2_t tq_ceil_v(vfloat32m2_t x, size_t vl) {
  return tq_whole_floats(x, __riscv_vfcvt_x(x, __RISCV_FRM_RUP, vl), vl);
}

TQ_INLINE vint64m4_t tq_to_int64_v(vfloat32m2_t x, size_t vl) {
  vint64m4_t down = __riscv_vfwcvt_x(tq_zero_nan_v(x, vl), __RISCV_FRM_RDN, vl);
  return __riscv_vfwcvt_x_mu(__riscv_vmflt(x, 0, vl), down, x, __RISCV_FRM_RUP, vl);
}

TQ_INLINE vuint64m4_t tq_to_uint64_v(vfloat32m2_t x, size_t vl) {
  return __riscv_vfwcvt_xu(tq_zero_nan_v(x, vl), __RISCV_FRM_RDN, vl);
}

#endif
