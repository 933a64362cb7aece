/* Integer arithmetic with none of C's undefined cases: it wraps around, and a division by zero
 * stops the run. Kernels widen their integers to 64 bits, and narrow the result. */
#ifndef TQ_MATH_INTEGER_H
#define TQ_MATH_INTEGER_H

#include "../tq_model.h"
#include "bits.h"

TQ_INLINE int64_t tq_int64_min(void) { return INT64_MIN; }

/* A negative index counts from the end. */
TQ_INLINE int64_t tq_index(struct tq_scope *scope, int64_t index, int64_t extent) {
  if (TQ_RARELY(index < -extent || index >= extent)) tq_fail(scope, TQ_FAULT_INDEX, index);
  return index < 0 ? index + extent : index;
}

/* Defines tq_NAME_signed and tq_NAME_unsigned, where one expression serves both. */
#define TQ_BOTH_SIGNS(name, signed_result, unsigned_result, expression)                      \
  TQ_INLINE signed_result tq_##name##_signed(int64_t a, int64_t b) {                         \
    return (signed_result)(expression);                                                      \
  }                                                                                          \
  TQ_INLINE unsigned_result tq_##name##_unsigned(uint64_t a, uint64_t b) { return expression; }

TQ_BOTH_SIGNS(add, int64_t, uint64_t, (uint64_t)a + (uint64_t)b)
TQ_BOTH_SIGNS(subtract, int64_t, uint64_t, (uint64_t)a - (uint64_t)b)
TQ_BOTH_SIGNS(multiply, int64_t, uint64_t, (uint64_t)a * (uint64_t)b)
TQ_BOTH_SIGNS(maximum, int64_t, uint64_t, a > b ? a : b)
TQ_BOTH_SIGNS(minimum, int64_t, uint64_t, a < b ? a : b)
TQ_BOTH_SIGNS(bitwise_and, int64_t, uint64_t, a & b)
TQ_BOTH_SIGNS(bitwise_or, int64_t, uint64_t, a | b)
TQ_BOTH_SIGNS(bitwise_xor, int64_t, uint64_t, a ^ b)
TQ_BOTH_SIGNS(left_shift, int64_t, uint64_t, (uint64_t)b < 64 ? (uint64_t)a << b : 0)
TQ_BOTH_SIGNS(right_shift, int64_t, uint64_t, (uint64_t)b < 64 ? a >> b : a >> 63 >> 1)
TQ_BOTH_SIGNS(equal, bool, bool, a == b)
TQ_BOTH_SIGNS(less, bool, bool, a < b)
TQ_BOTH_SIGNS(less_equal, bool, bool, a <= b)
TQ_BOTH_SIGNS(above, bool, bool, a > b)
TQ_BOTH_SIGNS(below, bool, bool, a < b)

TQ_INLINE int64_t tq_negative_signed(int64_t x) { return tq_subtract_signed(0, x); }
TQ_INLINE uint64_t tq_negative_unsigned(uint64_t x) { return 0 - x; }
TQ_INLINE int64_t tq_abs_signed(int64_t x) { return x < 0 ? tq_negative_signed(x) : x; }
TQ_INLINE uint64_t tq_abs_unsigned(uint64_t x) { return x; }
TQ_INLINE int64_t tq_sign_signed(int64_t x) { return (x > 0) - (x < 0); }
TQ_INLINE uint64_t tq_sign_unsigned(uint64_t x) { return x > 0; }

TQ_INLINE uint64_t tq_divide_unsigned(struct tq_scope *scope, uint64_t a, uint64_t b) {
  if (TQ_RARELY(b == 0)) tq_fail(scope, TQ_FAULT_DIVISION_BY_ZERO, (int64_t)a);
  return a / b;
}

/* Rounds toward zero. */
TQ_INLINE int64_t tq_divide_signed(struct tq_scope *scope, int64_t a, int64_t b) {
  if (TQ_RARELY(b == 0)) tq_fail(scope, TQ_FAULT_DIVISION_BY_ZERO, a);
  return b == -1 ? tq_negative_signed(a) : a / b;
}

/* The remainder has the sign of the dividend in mod, and of the divisor in floor_mod. */
TQ_INLINE uint64_t tq_mod_unsigned(struct tq_scope *scope, uint64_t a, uint64_t b) {
  return a - tq_divide_unsigned(scope, a, b) * b;
}

TQ_INLINE int64_t tq_mod_signed(struct tq_scope *scope, int64_t a, int64_t b) {
  return tq_subtract_signed(a, tq_multiply_signed(tq_divide_signed(scope, a, b), b));
}

TQ_INLINE uint64_t tq_floor_mod_unsigned(struct tq_scope *scope, uint64_t a, uint64_t b) {
  return tq_mod_unsigned(scope, a, b);
}

TQ_INLINE int64_t tq_floor_mod_signed(struct tq_scope *scope, int64_t a, int64_t b) {
  int64_t rest = tq_mod_signed(scope, a, b);
  return rest != 0 && (rest ^ b) < 0 ? rest + b : rest;
}

static inline uint64_t tq_power_unsigned(uint64_t base, uint64_t exponent) {
  uint64_t result = 1;
  for (; exponent != 0; exponent >>= 1, base *= base) {
    if (exponent & 1) result *= base;
  }
  return result;
}

static inline int64_t tq_power_signed(struct tq_scope *scope, int64_t base, int64_t exponent) {
  if (exponent < 0) {
    base = tq_divide_signed(scope, 1, base);
    exponent = tq_negative_signed(exponent);
  }
  return (int64_t)tq_power_unsigned((uint64_t)base, (uint64_t)exponent);
}

#endif
