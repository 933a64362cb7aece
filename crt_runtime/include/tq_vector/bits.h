/* Floats as their bits. */
#ifndef TQ_VECTOR_BITS_H
#define TQ_VECTOR_BITS_H

#include <riscv_vector.h>
#include <stddef.h>

#include "../tq_math/bits.h"

TQ_INLINE vfloat32m2_t tq_float_v(vuint32m2_t bits, size_t vl) {
  (void)vl;
  return __riscv_vreinterpret_f32m2(bits);
}

TQ_INLINE vuint32m2_t tq_bits_v(vfloat32m2_t value, size_t vl) {
  (void)vl;
  return __riscv_vreinterpret_u32m2(value);
}

TQ_INLINE vuint32m2_t tq_magnitude_v(vfloat32m2_t x, size_t vl) {
  return __riscv_vand(tq_bits_v(x, vl), ~TQ_SIGN, vl);
}

TQ_INLINE vbool16_t tq_is_nan_v(vfloat32m2_t x, size_t vl) { return __riscv_vmfne(x, x, vl); }

TQ_INLINE vfloat32m2_t tq_abs_v(vfloat32m2_t x, size_t vl) {
  return tq_float_v(tq_magnitude_v(x, vl), vl);
}

TQ_INLINE vfloat32m2_t tq_copy_sign_v(vfloat32m2_t x, vfloat32m2_t sign, size_t vl) {
  return __riscv_vfsgnj(x, sign, vl);
}

TQ_INLINE bool tq_any_lane(vbool16_t mask, size_t vl) { return __riscv_vfirst(mask, vl) >= 0; }

TQ_INLINE float tq_lane(vfloat32m2_t x, size_t lane) {
  return __riscv_vfmv_f(__riscv_vslidedown(x, lane, 1));
}

/* 2^n, for n from -1022 to 1023. */
TQ_INLINE vfloat64m4_t tq_power_of_two_v(vint64m4_t n, size_t vl) {
  return __riscv_vreinterpret_f64m4(__riscv_vsll(__riscv_vadd(n, 1023, vl), 52, vl));
}

/* x * 2^power, for an x within float's range. It is exact, or else so far outside that range that
 * the difference is lost in rounding. */
TQ_INLINE vfloat64m4_t tq_scale_lanes(vfloat64m4_t x, vint32m2_t power, size_t vl) {
  power = __riscv_vmin(__riscv_vmax(power, -400, vl), 400, vl);
  vint64m4_t scale = __riscv_vsll(__riscv_vwadd_vx(power, 1023, vl), 52, vl);
  return __riscv_vfmul(x, __riscv_vreinterpret_f64m4(scale), vl);
}

#endif
