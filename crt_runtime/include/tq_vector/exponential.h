/* exp, and the functions that are made of it. */
#ifndef TQ_VECTOR_EXPONENTIAL_H
#define TQ_VECTOR_EXPONENTIAL_H

#include "../tq_math/exponential.h"
#include "bits.h"

/* tq_times_log2e of a magnitude. To round the product down to 53 bits first changes nothing. It
 * saturates, and takes NaN for infinity. */
TQ_INLINE vint64m4_t tq_times_log2e_lanes(vuint32m2_t size, size_t vl) {
  vfloat64m4_t wide = __riscv_vfwcvt_f(tq_float_v(size, vl), vl);
  vfloat64m4_t t = __riscv_vfmul(wide, TQ_LOG2E / 128., __RISCV_FRM_RDN, vl);
  return __riscv_vfcvt_x(t, __RISCV_FRM_RDN, vl);
}

/* The fraction of tq_exp2_fixed(t), which stays under 2^32. */
TQ_INLINE vuint32m2_t tq_exp2_fractions(vint64m4_t t, size_t vl) {
  vuint32m2_t low = __riscv_vreinterpret_u32m2(__riscv_vncvt_x(t, vl));
  vuint32m2_t offset = __riscv_vand(__riscv_vsrl(low, 24, vl), 63 * sizeof(uint32_t), vl);
  vuint32m2_t step = __riscv_vluxei32(tq_exp2_steps(), offset, vl);
  vuint32m2_t rest = __riscv_vand(low, 0x3ffffff, vl);
  vuint32m2_t growth = __riscv_vadd(__riscv_vmulhu(rest, TQ_EXP2_TERM3, vl), TQ_EXP2_TERM2, vl);
  growth = __riscv_vadd(__riscv_vmulhu(rest, growth, vl), TQ_EXP2_TERM1, vl);
  growth = __riscv_vmulhu(rest, growth, vl);
  return __riscv_vadd(step, __riscv_vmulhu(step, growth, vl), vl);
}

/* The fraction's leading bit, and any carry from rounding, add to the exponent's `field`. */
TQ_INLINE vfloat32m2_t tq_normal_floats(vuint32m2_t fraction, vuint32m2_t field, size_t vl) {
  vuint32m2_t rounded = __riscv_vssrl(fraction, 8, __RISCV_VXRM_RNU, vl);
  return tq_float_v(__riscv_vmacc(rounded, 1u << 23, field, vl), vl);
}

TQ_INLINE vfloat32m2_t tq_exp_v(vfloat32m2_t x, size_t vl) {
  vint64m4_t t = tq_times_log2e_lanes(tq_magnitude_v(x, vl), vl);
  t = __riscv_vrsub_mu(__riscv_vmsgeu(tq_bits_v(x, vl), TQ_SIGN, vl), t, t, 0, vl);
  vuint32m2_t fraction = tq_exp2_fractions(t, vl);
  vint32m2_t power = __riscv_vnsra(t, 32, vl);
  vuint32m2_t field = __riscv_vreinterpret_u32m2(__riscv_vadd(power, 126, vl));
  vfloat32m2_t normal = tq_normal_floats(fraction, field, vl);
  vbool16_t beyond = __riscv_vmsgtu(field, 126 + 127, vl);
  if (!tq_any_lane(beyond, vl)) return normal;

  power = __riscv_vssub(power, 31, vl);
  vfloat64m4_t exact = tq_scale_lanes(__riscv_vfwcvt_f(fraction, vl), power, vl);
  return __riscv_vmerge(__riscv_vfncvt_f_mu(beyond, normal, exact, vl), x, tq_is_nan_v(x, vl), vl);
}

/* A step of Horner's rule, in two roundings as the scalar code has it. */
TQ_INLINE vfloat64m4_t tq_horner_step(double term, vfloat64m4_t x, vfloat64m4_t tail, size_t vl) {
  return __riscv_vfadd(__riscv_vfmul(x, tail, vl), term, vl);
}

TQ_INLINE vfloat64m4_t tq_expm1_small_v(vfloat64m4_t x, size_t vl) {
  vfloat64m4_t tail = __riscv_vfadd(__riscv_vfmul(x, 1. / 39916800, vl), 1. / 3628800, vl);
  tail = tq_horner_step(1. / 40320, x, tq_horner_step(1. / 362880, x, tail, vl), vl);
  tail = tq_horner_step(1. / 720, x, tq_horner_step(1. / 5040, x, tail, vl), vl);
  tail = tq_horner_step(1. / 24, x, tq_horner_step(1. / 120, x, tail, vl), vl);
  tail = tq_horner_step(1. / 2, x, tq_horner_step(1. / 6, x, tail, vl), vl);
  return __riscv_vfadd(x, __riscv_vfmul(__riscv_vfmul(x, x, vl), tail, vl), vl);
}

TQ_INLINE vfloat64m4_t tq_exp_wide_v(vfloat64m4_t x, size_t vl) {
  vfloat64m4_t octaves = __riscv_vfadd(__riscv_vfmul(x, 1 / TQ_LN2, vl), 1024.5, vl);
  vint64m4_t n = __riscv_vsub(__riscv_vfcvt_x(octaves, __RISCV_FRM_RDN, vl), 1024, vl);
  vfloat64m4_t rest = __riscv_vfsub(x, __riscv_vfmul(__riscv_vfcvt_f(n, vl), TQ_LN2, vl), vl);
  vfloat64m4_t e = __riscv_vfadd(tq_expm1_small_v(rest, vl), 1, vl);
  e = __riscv_vfmul(e, tq_power_of_two_v(n, vl), vl);
  e = __riscv_vfmerge(e, 0, __riscv_vmfle(x, -700, vl), vl);
  return __riscv_vfmerge(e, __builtin_inf(), __riscv_vmfge(x, 700, vl), vl);
}

TQ_INLINE vfloat64m4_t tq_expm1_wide_v(vfloat64m4_t x, size_t vl) {
  vbool16_t is_small = __riscv_vmflt(__riscv_vfabs(x, vl), 0.34, vl);
  vfloat64m4_t large = __riscv_vfsub(tq_exp_wide_v(x, vl), 1, vl);
  return __riscv_vmerge(large, tq_expm1_small_v(x, vl), is_small, vl);
}

/* 1 + e^-x, which a sigmoid divides by. */
TQ_INLINE vfloat64m4_t tq_sigmoid_divisors(vfloat64m4_t x, size_t vl) {
  return __riscv_vfadd(tq_exp_wide_v(__riscv_vfneg(x, vl), vl), 1, vl);
}

/* The lanes that tq_swiglu does in integers, and whose gate's exponent is `least` or more. */
TQ_INLINE vbool16_t tq_swiglu_fits(vfloat32m2_t gate, vfloat32m2_t up, uint32_t least, size_t vl) {
  vuint32m2_t g = tq_magnitude_v(gate, vl), u = tq_magnitude_v(up, vl);
  vbool16_t fits = __riscv_vmsgeu(g, least << 23, vl);
  fits = __riscv_vmsltu_mu(fits, fits, g, 131u << 23, vl);
  fits = __riscv_vmsgeu_mu(fits, fits, u, 80u << 23, vl);
  return __riscv_vmsltu_mu(fits, fits, u, 175u << 23, vl);
}

/* The integer steps of tq_swiglu, where `size` has the bits of the |gate| that goes into exp. */
TQ_INLINE vfloat32m2_t tq_swiglu_in_integers(vfloat32m2_t gate, vfloat32m2_t up, vuint32m2_t size,
                                             size_t vl) {
  vuint32m2_t g = tq_bits_v(gate, vl), u = tq_bits_v(up, vl);
  vint64m4_t t = __riscv_vneg(tq_times_log2e_lanes(size, vl), vl);
  vuint32m2_t fraction = tq_exp2_fractions(t, vl);
  vuint32m2_t power = __riscv_vreinterpret_u32m2(__riscv_vnsra(t, 32, vl));
  vuint32m2_t e = __riscv_vsrl(fraction, __riscv_vrsub(power, 0, vl), vl);

  const uint32_t one = 1u << 31;
  vbool16_t above = __riscv_vmsltu(g, TQ_SIGN, vl);
  vuint64m4_t numerator = __riscv_vwmulu(__riscv_vmerge(fraction, one, above, vl), one, vl);
  vuint64m4_t sigmoid = __riscv_vdivu(numerator, __riscv_vwaddu_vx(e, one, vl), vl);
  vuint32m2_t significands = __riscv_vmulhu(__riscv_vor(__riscv_vsll(g, 8, vl), one, vl),
                                            __riscv_vor(__riscv_vsll(u, 8, vl), one, vl), vl);
  vuint64m4_t product =
      __riscv_vwmulu(__riscv_vsrl(significands, 1, vl), __riscv_vncvt_x(sigmoid, vl), vl);

  /* One sum does for the exponents and the signs, whose carry falls off the top. */
  vuint32m2_t heads = __riscv_vadd(__riscv_vsrl(g, 23, vl), __riscv_vsrl(u, 23, vl), vl);
  heads = __riscv_vadd(heads, __riscv_vmerge(power, 0, above, vl), vl);
  vuint32m2_t rounded = tq_bits_v(__riscv_vfncvt_f(product, vl), vl);
  return tq_float_v(__riscv_vmacc(rounded, 1u << 23, __riscv_vsub(heads, 314, vl), vl), vl);
}

/* Under this exponent field, tq_times_log2e shifts no further. */
#define TQ_LEAST_SHIFTED 94u

TQ_COLD vfloat32m2_t tq_swiglu_anywhere(vfloat32m2_t gate, vfloat32m2_t up, size_t vl) {
  vuint32m2_t size = tq_magnitude_v(gate, vl);
  vuint32m2_t least = __riscv_vor(__riscv_vand(size, 0x7fffff, vl), TQ_LEAST_SHIFTED << 23, vl);
  vfloat32m2_t usual = tq_swiglu_in_integers(gate, up, __riscv_vmaxu(size, least, vl), vl);
  vfloat64m4_t wide = __riscv_vfwcvt_f(gate, vl);
  wide = __riscv_vfdiv(wide, tq_sigmoid_divisors(wide, vl), vl);
  wide = __riscv_vfmul(wide, __riscv_vfwcvt_f(up, vl), vl);
  return __riscv_vmerge(__riscv_vfncvt_f(wide, vl), usual, tq_swiglu_fits(gate, up, 80, vl), vl);
}

TQ_INLINE vfloat32m2_t tq_swiglu_v(vfloat32m2_t gate, vfloat32m2_t up, size_t vl) {
  if (TQ_RARELY(__riscv_vcpop(tq_swiglu_fits(gate, up, TQ_LEAST_SHIFTED, vl), vl) < vl)) {
    return tq_swiglu_anywhere(gate, up, vl);
  }
  return tq_swiglu_in_integers(gate, up, tq_magnitude_v(gate, vl), vl);
}

#endif
