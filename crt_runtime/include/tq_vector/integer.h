/* Integer arithmetic in 64 bits, which wraps around. */
#ifndef TQ_VECTOR_INTEGER_H
#define TQ_VECTOR_INTEGER_H

#include "../tq_math/integer.h"
#include "bits.h"

TQ_INLINE vint64m4_t tq_add_signed_v(vint64m4_t a, vint64m4_t b, size_t vl) {
  return __riscv_vadd(a, b, vl);
}

TQ_INLINE vuint64m4_t tq_add_unsigned_v(vuint64m4_t a, vuint64m4_t b, size_t vl) {
  return __riscv_vadd(a, b, vl);
}

TQ_INLINE vint64m4_t tq_subtract_signed_v(vint64m4_t a, vint64m4_t b, size_t vl) {
  return __riscv_vsub(a, b, vl);
}

TQ_INLINE vuint64m4_t tq_subtract_unsigned_v(vuint64m4_t a, vuint64m4_t b, size_t vl) {
  return __riscv_vsub(a, b, vl);
}

TQ_INLINE vint64m4_t tq_multiply_signed_v(vint64m4_t a, vint64m4_t b, size_t vl) {
  return __riscv_vmul(a, b, vl);
}

TQ_INLINE vuint64m4_t tq_multiply_unsigned_v(vuint64m4_t a, vuint64m4_t b, size_t vl) {
  return __riscv_vmul(a, b, vl);
}

TQ_INLINE vint64m4_t tq_maximum_signed_v(vint64m4_t a, vint64m4_t b, size_t vl) {
  return __riscv_vmax(a, b, vl);
}

TQ_INLINE vuint64m4_t tq_maximum_unsigned_v(vuint64m4_t a, vuint64m4_t b, size_t vl) {
  return __riscv_vmaxu(a, b, vl);
}

TQ_INLINE vint64m4_t tq_minimum_signed_v(vint64m4_t a, vint64m4_t b, size_t vl) {
  return __riscv_vmin(a, b, vl);
}

TQ_INLINE vuint64m4_t tq_minimum_unsigned_v(vuint64m4_t a, vuint64m4_t b, size_t vl) {
  return __riscv_vminu(a, b, vl);
}

TQ_INLINE vint64m4_t tq_bitwise_and_signed_v(vint64m4_t a, vint64m4_t b, size_t vl) {
  return __riscv_vand(a, b, vl);
}

TQ_INLINE vuint64m4_t tq_bitwise_and_unsigned_v(vuint64m4_t a, vuint64m4_t b, size_t vl) {
  return __riscv_vand(a, b, vl);
}

TQ_INLINE vint64m4_t tq_bitwise_or_signed_v(vint64m4_t a, vint64m4_t b, size_t vl) {
  return __riscv_vor(a, b, vl);
}

TQ_INLINE vuint64m4_t tq_bitwise_or_unsigned_v(vuint64m4_t a, vuint64m4_t b, size_t vl) {
  return __riscv_vor(a, b, vl);
}

TQ_INLINE vint64m4_t tq_bitwise_xor_signed_v(vint64m4_t a, vint64m4_t b, size_t vl) {
  return __riscv_vxor(a, b, vl);
}

TQ_INLINE vuint64m4_t tq_bitwise_xor_unsigned_v(vuint64m4_t a, vuint64m4_t b, size_t vl) {
  return __riscv_vxor(a, b, vl);
}

TQ_INLINE vint64m4_t tq_left_shift_signed_v(vint64m4_t a, vint64m4_t b, size_t vl) {
  vuint64m4_t count = __riscv_vreinterpret_u64m4(b);
  return __riscv_vmerge(__riscv_vsll(a, count, vl), 0, __riscv_vmsgtu(count, 63, vl), vl);
}

TQ_INLINE vuint64m4_t tq_left_shift_unsigned_v(vuint64m4_t a, vuint64m4_t b, size_t vl) {
  return __riscv_vmerge(__riscv_vsll(a, b, vl), 0, __riscv_vmsgtu(b, 63, vl), vl);
}

TQ_INLINE vint64m4_t tq_right_shift_signed_v(vint64m4_t a, vint64m4_t b, size_t vl) {
  return __riscv_vsra(a, __riscv_vminu(__riscv_vreinterpret_u64m4(b), 63, vl), vl);
}

TQ_INLINE vuint64m4_t tq_right_shift_unsigned_v(vuint64m4_t a, vuint64m4_t b, size_t vl) {
  return __riscv_vmerge(__riscv_vsrl(a, b, vl), 0, __riscv_vmsgtu(b, 63, vl), vl);
}

TQ_INLINE vbool16_t tq_equal_signed_v(vint64m4_t a, vint64m4_t b, size_t vl) {
  return __riscv_vmseq(a, b, vl);
}

TQ_INLINE vbool16_t tq_equal_unsigned_v(vuint64m4_t a, vuint64m4_t b, size_t vl) {
  return __riscv_vmseq(a, b, vl);
}

TQ_INLINE vbool16_t tq_less_signed_v(vint64m4_t a, vint64m4_t b, size_t vl) {
  return __riscv_vmslt(a, b, vl);
}

TQ_INLINE vbool16_t tq_less_unsigned_v(vuint64m4_t a, vuint64m4_t b, size_t vl) {
  return __riscv_vmsltu(a, b, vl);
}

TQ_INLINE vbool16_t tq_less_equal_signed_v(vint64m4_t a, vint64m4_t b, size_t vl) {
  return __riscv_vmsle(a, b, vl);
}

TQ_INLINE vbool16_t tq_less_equal_unsigned_v(vuint64m4_t a, vuint64m4_t b, size_t vl) {
  return __riscv_vmsleu(a, b, vl);
}

TQ_INLINE vint64m4_t tq_negative_signed_v(vint64m4_t x, size_t vl) {
  return __riscv_vrsub(x, 0, vl);
}

TQ_INLINE vuint64m4_t tq_negative_unsigned_v(vuint64m4_t x, size_t vl) {
  return __riscv_vrsub(x, 0, vl);
}

TQ_INLINE vint64m4_t tq_abs_signed_v(vint64m4_t x, size_t vl) {
  return __riscv_vmax(x, tq_negative_signed_v(x, vl), vl);
}

TQ_INLINE vuint64m4_t tq_abs_unsigned_v(vuint64m4_t x, size_t vl) {
  (void)vl;
  return x;
}

TQ_INLINE vint64m4_t tq_sign_signed_v(vint64m4_t x, size_t vl) {
  return __riscv_vmin(__riscv_vmax(x, -1, vl), 1, vl);
}

TQ_INLINE vuint64m4_t tq_sign_unsigned_v(vuint64m4_t x, size_t vl) {
  return __riscv_vminu(x, 1, vl);
}

TQ_INLINE int64_t tq_add_signed_fold(int64_t total, vint64m4_t x, size_t vl) {
  return __riscv_vmv_x(__riscv_vredsum(x, __riscv_vmv_s_x_i64m1(total, vl), vl));
}

TQ_INLINE uint64_t tq_add_unsigned_fold(uint64_t total, vuint64m4_t x, size_t vl) {
  return __riscv_vmv_x(__riscv_vredsum(x, __riscv_vmv_s_x_u64m1(total, vl), vl));
}

TQ_INLINE int64_t tq_maximum_signed_fold(int64_t total, vint64m4_t x, size_t vl) {
  return __riscv_vmv_x(__riscv_vredmax(x, __riscv_vmv_s_x_i64m1(total, vl), vl));
}

TQ_INLINE uint64_t tq_maximum_unsigned_fold(uint64_t total, vuint64m4_t x, size_t vl) {
  return __riscv_vmv_x(__riscv_vredmaxu(x, __riscv_vmv_s_x_u64m1(total, vl), vl));
}

TQ_INLINE int64_t tq_minimum_signed_fold(int64_t total, vint64m4_t x, size_t vl) {
  return __riscv_vmv_x(__riscv_vredmin(x, __riscv_vmv_s_x_i64m1(total, vl), vl));
}

TQ_INLINE uint64_t tq_minimum_unsigned_fold(uint64_t total, vuint64m4_t x, size_t vl) {
  return __riscv_vmv_x(__riscv_vredminu(x, __riscv_vmv_s_x_u64m1(total, vl), vl));
}

#endif
