/* From float to fixed point and back. A product with a power of two is exact, so the float unit
 * does in two instructions what tq_fixed.h does in twenty. */
#ifndef TQ_VECTOR_FIXED_H
#define TQ_VECTOR_FIXED_H

#include "../tq_fixed.h"
#include "bits.h"

TQ_INLINE void tq_require_finite(struct tq_scope *scope, vfloat32m2_t x, enum tq_fault fault,
                                 size_t vl) {
  long lane = __riscv_vfirst(__riscv_vmsgeu(tq_magnitude_v(x, vl), TQ_INFINITY, vl), vl);
  if (TQ_RARELY(lane >= 0)) tq_fail(scope, fault, tq_bits(tq_lane(x, (size_t)lane)));
}

TQ_INLINE vfloat32m2_t tq_check_finite_v(struct tq_scope *scope, vfloat32m2_t x, size_t vl) {
  tq_require_finite(scope, x, TQ_FAULT_NON_FINITE_OUTPUT, vl);
  return x;
}

/* 126 more than the exponent that tq_raise_exponent finds for an x other than zero. */
TQ_INLINE vint32m2_t tq_biased_exponents(struct tq_scope *scope, vfloat32m2_t x, vint32m2_t shift,
                                         size_t vl) {
  tq_require_finite(scope, x, TQ_FAULT_NON_FINITE_INPUT, vl);
  vuint32m2_t field = __riscv_vmaxu(__riscv_vsrl(tq_magnitude_v(x, vl), 23, vl), 1, vl);
  return __riscv_vadd(__riscv_vreinterpret_i32m2(field), shift, vl);
}

TQ_INLINE vint32m2_t tq_raise_exponent_v(struct tq_scope *scope, vint32m2_t top, vfloat32m2_t x,
                                         vint32m2_t shift, size_t vl) {
  vint32m2_t exponent = __riscv_vsub(tq_biased_exponents(scope, x, shift, vl), 126, vl);
  return __riscv_vmax_mu(__riscv_vmsne(tq_magnitude_v(x, vl), 0, vl), top, top, exponent, vl);
}

TQ_INLINE int32_t tq_raise_exponent_fold(struct tq_scope *scope, int32_t top, vfloat32m2_t x,
                                         vint32m2_t shift, size_t vl) {
  vint32m2_t exponent = tq_biased_exponents(scope, x, shift, vl);
  vbool16_t counts = __riscv_vmsne(tq_magnitude_v(x, vl), 0, vl);
  vint32m1_t first = __riscv_vmv_s_x_i32m1(top + 126, vl);
  return __riscv_vmv_x(__riscv_vredmax(counts, exponent, first, vl)) - 126;
}

/* With one shift for all, the largest magnitude alone counts. */
TQ_INLINE int32_t tq_raise_exponent_fold_vx(struct tq_scope *scope, int32_t top, vfloat32m2_t x,
                                            int32_t shift, size_t vl) {
  vuint32m2_t sizes = tq_magnitude_v(x, vl);
  /* Usually no lane has the exponent's field that would raise the top, which is quicker to see. */
  int64_t field = tq_minimum_signed((int64_t)top + 127 - shift, 255);
  if (field > 1 && !tq_any_lane(__riscv_vmsgeu(sizes, (uint32_t)field << 23, vl), vl)) return top;
  uint32_t most = __riscv_vmv_x(__riscv_vredmaxu(sizes, __riscv_vlmul_trunc_u32m1(sizes), vl));
  if (TQ_RARELY(most >= TQ_INFINITY)) tq_require_finite(scope, x, TQ_FAULT_NON_FINITE_INPUT, vl);
  return tq_raise_exponent(scope, top, tq_float(most), shift);
}

/* The power of two nearest to 2^n among the normal floats. `*n` keeps what is left over. */
TQ_INLINE float tq_take_factor(int32_t *n) {
  int32_t taken = *n < -126 ? -126 : *n > 127 ? 127 : *n;
  *n -= taken;
  return tq_float((uint32_t)(taken + 127) << 23);
}

/* The float 2^(n - 126), for n up to 253. */
TQ_INLINE vfloat32m2_t tq_normal_powers(vuint32m2_t n, size_t vl) {
  return tq_float_v(__riscv_vsll(__riscv_vadd(n, 1, vl), 23, vl), vl);
}

TQ_INLINE vuint64m4_t tq_scale_up_v(vfloat32m2_t x, vint32m2_t shift, size_t vl) {
  vuint32m2_t above_least = __riscv_vreinterpret_u32m2(__riscv_vadd(shift, 126, vl));
  if (TQ_RARELY(tq_any_lane(__riscv_vmsgtu(above_least, 253, vl), vl))) {
    vfloat64m4_t size = tq_scale_lanes(__riscv_vfwcvt_f(tq_abs_v(x, vl), vl), shift, vl);
    return __riscv_vfcvt_xu(size, __RISCV_FRM_RUP, vl);
  }
  vfloat32m2_t size = tq_abs_v(x, vl), power = tq_normal_powers(above_least, vl);
  return __riscv_vfwcvt_xu(__riscv_vfmul(size, power, __RISCV_FRM_RUP, vl), __RISCV_FRM_RUP, vl);
}

/* The products round up too, so that one which underflows still comes to 1. */
TQ_INLINE vuint64m4_t tq_scale_up_vx(vfloat32m2_t x, int32_t shift, size_t vl) {
  vfloat32m2_t size = __riscv_vfmul(tq_abs_v(x, vl), tq_take_factor(&shift), __RISCV_FRM_RUP, vl);
  if (TQ_RARELY(shift)) size = __riscv_vfmul(size, tq_take_factor(&shift), __RISCV_FRM_RUP, vl);
  return __riscv_vfwcvt_xu(size, __RISCV_FRM_RUP, vl);
}

TQ_INLINE vint32m2_t tq_quantize_v(vfloat32m2_t x, vint32m2_t shift, size_t vl) {
  vuint32m2_t above_least = __riscv_vreinterpret_u32m2(__riscv_vadd(shift, 126, vl));
  if (TQ_RARELY(tq_any_lane(__riscv_vmsgtu(above_least, 253, vl), vl))) {
    return __riscv_vfncvt_x(tq_scale_lanes(__riscv_vfwcvt_f(x, vl), shift, vl), vl);
  }
  return __riscv_vfcvt_x(__riscv_vfmul(x, tq_normal_powers(above_least, vl), vl), vl);
}

TQ_INLINE vint32m2_t tq_quantize_vx(vfloat32m2_t x, int32_t shift, size_t vl) {
  x = __riscv_vfmul(x, tq_take_factor(&shift), vl);
  if (TQ_RARELY(shift)) x = __riscv_vfmul(x, tq_take_factor(&shift), vl);
  return __riscv_vfcvt_x(x, vl);
}

TQ_INLINE vint32m2_t tq_multiply_high_v(vint32m2_t a, vint32m2_t b, size_t vl) {
  return __riscv_vmulh(a, b, vl);
}

TQ_INLINE vint64m4_t tq_multiply_high_wide_v(vint64m4_t a, vint64m4_t b, size_t vl) {
#ifdef __riscv_v
  return __riscv_vmulh(a, b, vl);
#else /* Zve64d leaves that instruction out, so the product is made of its factors' halves. */
  vint32m2_t a_high = __riscv_vnsra(a, 32, vl), b_high = __riscv_vnsra(b, 32, vl);
  vuint32m2_t a_low = __riscv_vreinterpret_u32m2(__riscv_vncvt_x(a, vl));
  vuint32m2_t b_low = __riscv_vreinterpret_u32m2(__riscv_vncvt_x(b, vl));
  vuint64m4_t carry = __riscv_vzext_vf2(__riscv_vmulhu(a_low, b_low, vl), vl);
  vint64m4_t first = __riscv_vwmaccsu(__riscv_vreinterpret_i64m4(carry), a_high, b_low, vl);
  vint64m4_t second = __riscv_vwmaccsu(__riscv_vand(first, UINT32_MAX, vl), b_high, a_low, vl);
  vint64m4_t rest = __riscv_vadd(__riscv_vsra(first, 32, vl), __riscv_vsra(second, 32, vl), vl);
  return __riscv_vwmacc(rest, a_high, b_high, vl);
#endif
}

TQ_INLINE vfloat32m2_t tq_dequantize_v(struct tq_scope *scope, vuint64m4_t sum, vint32m2_t shift,
                                       size_t vl) {
  vfloat32m2_t rounded = __riscv_vfncvt_f(__riscv_vreinterpret_i64m4(sum), vl);
  /* From 2^-126 to 2^64, the scale is a normal float and no product overflows. */
  vuint32m2_t above_least = __riscv_vreinterpret_u32m2(__riscv_vrsub(shift, 126, vl));
  if (TQ_RARELY(tq_any_lane(__riscv_vmsgtu(above_least, 126 + 64, vl), vl))) {
    vfloat64m4_t exact = tq_scale_lanes(__riscv_vfwcvt_f(rounded, vl), __riscv_vneg(shift, vl), vl);
    return tq_check_finite_v(scope, __riscv_vfncvt_f(exact, vl), vl);
  }
  return __riscv_vfmul(rounded, tq_normal_powers(above_least, vl), vl);
}

/* tq_sum_again for the lanes that need it, one at a time. */
TQ_INLINE vfloat32m2_t tq_small_sums_again(struct tq_scope *scope, vfloat32m2_t sums,
                                           int32_t row_shift, vint32m2_t shifts, vint64m4_t columns,
                                           const float *row, int64_t depth,
                                           struct tq_columns matrix, size_t vl) {
  vuint32m2_t fields = __riscv_vsrl(tq_magnitude_v(sums, vl), 23, vl);
  vint32m2_t sizes = __riscv_vadd(__riscv_vreinterpret_i32m2(fields), shifts, vl);
  vbool16_t is_small = __riscv_vmslt(sizes, TQ_TRUSTED_BITS + 127 - row_shift, vl);
  for (long lane; TQ_RARELY((lane = __riscv_vfirst(is_small, vl)) >= 0);) {
    int32_t shift = __riscv_vmv_x(__riscv_vslidedown(shifts, (size_t)lane, 1));
    int64_t column = __riscv_vmv_x(__riscv_vslidedown(columns, (size_t)lane, 1));
    struct tq_columns copy = matrix; /* so that only this path stores it */
    float sum = tq_lane(sums, (size_t)lane);
    sum = tq_sum_again(scope, sum, row_shift, shift, column, row, depth, &copy);
    vbool16_t first = __riscv_vmsof(is_small, vl);
    sums = __riscv_vfmerge(sums, sum, first, vl);
    is_small = __riscv_vmandn(is_small, first, vl);
  }
  return sums;
}

TQ_INLINE vfloat32m2_t tq_recompute_v(struct tq_scope *scope, vfloat32m2_t sums, int32_t row_shift,
                                      vint32m2_t shifts, vint64m4_t columns, const float *row,
                                      int64_t depth, const float *floats, size_t vl) {
  struct tq_columns matrix = {.floats = floats};
  return tq_small_sums_again(scope, sums, row_shift, shifts, columns, row, depth, matrix, vl);
}

TQ_INLINE vfloat32m2_t tq_recompute_packed_v(struct tq_scope *scope, vfloat32m2_t sums,
                                             int32_t row_shift, vint32m2_t shifts,
                                             vint64m4_t columns, const float *row, int64_t depth,
                                             const int32_t *packed, int64_t lines, int64_t panel,
                                             int64_t cell, const uint64_t *tiny, int64_t count,
                                             const int32_t *balance, int64_t stride, size_t vl) {
  struct tq_columns matrix = {0, packed, lines, panel, cell, tiny, count, balance, stride};
  return tq_small_sums_again(scope, sums, row_shift, shifts, columns, row, depth, matrix, vl);
}

#endif
