/* From float to fixed point and back, in integer instructions. A value x with shift s is held as
 * round(x * 2^s). The compiler converts constants by the same rules, and agrees to the bit.
 *
 * Under QEMU each branch ends a block of translated code, taken or not. So the usual path through
 * these functions has one at most. */
#ifndef TQ_FIXED_H
#define TQ_FIXED_H

#include "tq_math.h"

#define TQ_FIXED_INLINE static inline __attribute__((always_inline))

enum { TQ_ZERO_EXPONENT = -1000 };

TQ_FIXED_INLINE float tq_finite(struct tq_scope *scope, float x, enum tq_fault fault) {
  if (__builtin_expect((tq_bits(x) >> 23 & 0xff) == 0xff, 0)) tq_fail(scope, fault, tq_bits(x));
  return x;
}

TQ_FIXED_INLINE float tq_check_finite(struct tq_scope *scope, float x) {
  return tq_finite(scope, x, TQ_FAULT_NON_FINITE_OUTPUT);
}

/* The larger of `top` and the least e for which |x| * 2^shift < 2^e, subnormals counting as one. */
TQ_FIXED_INLINE int32_t tq_raise_exponent(struct tq_scope *scope, int32_t top, float x,
                                          int32_t shift) {
  int64_t field = tq_exponent(tq_bits(x)), room = (int64_t)top + 126 - shift - field - (field == 0);
  /* One is negative for a new top, and the other for a value that is not finite. */
  if (!TQ_RARELY((room | (254 - field)) < 0)) return top;
  return tq_magnitude(tq_finite(scope, x, TQ_FAULT_NON_FINITE_INPUT)) ? (int32_t)(top - room) : top;
}

/* |x| * 2^shift with 32 bits of fraction. It is exact, or else tiny and given as the last bit. */
TQ_FIXED_INLINE uint64_t tq_scale(float x, int32_t shift) {
  int64_t field = tq_exponent(tq_bits(x)), up = field + ((int64_t)shift + 32 - 150);
  if (!TQ_RARELY((up | (field - 1)) < 0)) return tq_significand(tq_bits(x)) << (up & 63);
  /* The magnitude of a subnormal is its significand. Only a zero can go up by more than 63. */
  return up < -(field == 0) ? tq_magnitude(x) != 0 : (uint64_t)tq_magnitude(x) << ((up + 1) & 63);
}

/* |x| * 2^shift, rounded up. It must be under 2^31. */
TQ_FIXED_INLINE uint64_t tq_scale_up(float x, int32_t shift) {
  return (tq_scale(x, shift) + UINT32_MAX) >> 32;
}

/* x / 2^bits, rounded to the nearest integer and on a tie to the even one. */
TQ_FIXED_INLINE uint64_t tq_round_off(uint64_t x, int bits) {
  return (x + (((uint64_t)1 << (bits - 1)) - 1) + (x >> bits & 1)) >> bits;
}

/* x * 2^shift, rounded in that way. It must fit. */
TQ_FIXED_INLINE int32_t tq_quantize(float x, int32_t shift) {
  int64_t size = (int64_t)tq_round_off(tq_scale(x, shift), 32), sign = (int32_t)tq_bits(x) >> 31;
  return (int32_t)((size ^ sign) - sign);
}

TQ_FIXED_INLINE int32_t tq_multiply_high(int32_t a, int32_t b) {
  return (int32_t)((int64_t)a * b >> 32);
}

TQ_FIXED_INLINE int64_t tq_multiply_high_wide(int64_t a, int64_t b) {
  return (int64_t)((__int128)a * b >> 64);
}

TQ_FIXED_INLINE int32_t tq_bit_length(uint64_t x) {
  int32_t length = 0;
  for (int32_t step = 32; step > 0; step /= 2) {
    if (x >> step) x >>= step, length += step;
  }
  return length + (int32_t)x;
}

/* tq_dequantize in the float unit, for any sum and any result. */
float tq_dequantize_any(struct tq_scope *scope, uint64_t sum, int32_t shift);

/* The zeros above the first one of a byte. 0 and 256 give more than any shift makes up for. */
extern const int32_t tq_leading_zeros[257];

/* The float that a sum with this shift stands for. QEMU's conversion is a slower call. */
TQ_FIXED_INLINE float tq_dequantize(struct tq_scope *scope, uint64_t sum, int32_t shift) {
  uint64_t sign = -(sum >> 63), size = (sum ^ sign) - sign;
  /* The first one goes up to bit 62, from as low as bit 31. */
  uint64_t up = ((size >> 47) - 1) >> 59 & 16;
  up += ((size << up >> 55) - 1) >> 60 & 8;
  up += (uint64_t)tq_leading_zeros[size << up >> 55];
  /* The exponent's field, less the one that the significand's first bit adds to it. */
  uint64_t field = 127 + 62 - 1 - up - (uint64_t)shift;
  if (TQ_RARELY(field > 252)) return tq_dequantize_any(scope, sum, shift);
  return tq_float((uint32_t)((sign << 31) + (field << 23) + tq_round_off(size << up, 39)));
}

/* Rounding costs a sum about 2^30, so one whose terms come to less than this is computed again. */
enum { TQ_TRUSTED_BITS = 50 };

/* The right operand of a product. A constant has all but `floats`, and any other only those. */
struct tq_columns {
  const float *floats; /* [columns][depth] */
  const int32_t *packed;
  int64_t lines, panel;
  int64_t cell; /* the integers in one, or 0 for BF16's slots */
  /* In order: a weight's place, column by column, and then its bits. */
  const uint64_t *tiny;
  int64_t tiny_count;
  const int32_t *balance;
  int64_t balance_stride;
};

/* The product of `row` and a column in floating point, or `sum` once the terms prove large. */
float tq_sum_again(struct tq_scope *scope, float sum, int32_t row_shift, int32_t column_shift,
                   int64_t column, const float *row, int64_t depth,
                   const struct tq_columns *columns);

/* The weight at `place` if it is listed, or else `weight`. */
float tq_restore_tiny(float weight, int64_t place, const uint64_t *tiny, int64_t count);

/* A sum is no larger than its terms, so this clears all but about one in a hundred. */
TQ_FIXED_INLINE bool tq_is_small_sum(float sum, int32_t shift) {
  return tq_exponent(tq_bits(sum)) + shift < TQ_TRUSTED_BITS + 127;
}

TQ_FIXED_INLINE float tq_recompute(struct tq_scope *scope, float sum, int32_t row_shift,
                                   int32_t column_shift, int64_t column, const float *row,
                                   int64_t depth, const float *floats) {
  if (!TQ_RARELY(tq_is_small_sum(sum, row_shift + column_shift))) return sum;
  struct tq_columns columns = {.floats = floats};
  return tq_sum_again(scope, sum, row_shift, column_shift, column, row, depth, &columns);
}

TQ_FIXED_INLINE float tq_recompute_packed(struct tq_scope *scope, float sum, int32_t row_shift,
                                          int32_t column_shift, int64_t column, const float *row,
                                          int64_t depth, const int32_t *packed, int64_t lines,
                                          int64_t panel, int64_t cell, const uint64_t *tiny,
                                          int64_t count, const int32_t *balance, int64_t stride) {
  if (!TQ_RARELY(tq_is_small_sum(sum, row_shift + column_shift))) return sum;
  struct tq_columns columns = {0, packed, lines, panel, cell, tiny, count, balance, stride};
  return tq_sum_again(scope, sum, row_shift, column_shift, column, row, depth, &columns);
}

#endif
