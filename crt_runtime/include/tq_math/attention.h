/* The float steps that attention takes for every token, in integer instructions. Each gives the
 * bits of the expression above it, and leaves the rare cases to that expression. A branch costs
 * QEMU more than a few instructions, so each has one, which is taken if any margin is negative. */
#ifndef TQ_MATH_ATTENTION_H
#define TQ_MATH_ATTENTION_H

#include "bits.h"
#include "exponential.h"

/* Negative unless the field of x's exponent is from `least` to `most`. */
TQ_INLINE int64_t tq_margin(float x, int64_t least, int64_t most) {
  return (tq_exponent(tq_bits(x)) - least) | (most - tq_exponent(tq_bits(x)));
}

/* a * b */
TQ_INLINE float tq_times(float a, float b) {
  uint32_t x = tq_bits(a), y = tq_bits(b);
  /* With both in [2^-63, 2^63), the product is a normal float. */
  if (TQ_RARELY((tq_margin(a, 64, 189) | tq_margin(b, 64, 189)) < 0)) return a * b;
  uint64_t product = tq_significand(x) * tq_significand(y), carry = product >> 47;
  product <<= carry ^ 1;
  uint64_t rounded = (product + 0x7fffff + (product >> 24 & 1)) >> 24;
  /* One sum does for the exponents and the signs, whose carry falls off the top. */
  return tq_float((uint32_t)((((x >> 23) + (y >> 23) - 128 + carry) << 23) + rounded));
}

/* x in steps of 2^-33, which is exact for |x| in [2^-10, 2^22). */
TQ_INLINE uint64_t tq_in_steps(float x) {
  uint64_t sign = (uint64_t)(int64_t)((int32_t)tq_bits(x) >> 31);
  uint64_t size = tq_significand(tq_bits(x)) << ((tq_exponent(tq_bits(x)) - 117) & 63);
  return (size ^ sign) - sign;
}

TQ_COLD float tq_exp_below_anywhere(float x, float peak) { return tq_exp(x - peak); }

/* tq_exp(x - peak) */
TQ_INLINE float tq_exp_below(float x, float peak) {
  uint64_t gap = tq_in_steps(peak) - tq_in_steps(x);
  /* Up to a gap of 87, the result is a normal float. */
  int64_t margin = (int64_t)(gap | ((UINT64_C(87) << 33) - gap));
  if (TQ_RARELY((margin | tq_margin(x, 117, 148) | tq_margin(peak, 117, 148)) < 0)) {
    return tq_exp_below_anywhere(x, peak);
  }
  /* The subtraction keeps 24 bits, and rounds a tie to the even number. */
  uint64_t lost = gap >> 24;
  lost |= lost >> 1;
  lost |= lost >> 2;
  lost |= lost >> 4;
  lost |= lost >> 8;
  gap = (gap + ((lost + ((gap & (lost + 1)) != 0)) >> 1)) & ~lost;
  int64_t t = (int64_t)((unsigned __int128)(gap << 24) * TQ_LOG2E >> 64);
  struct tq_scaled e = tq_exp2_fixed(-t);
  return tq_float((uint32_t)(((uint64_t)(e.power + 126) << 23) + ((e.fraction + 128) >> 8)));
}

/* total + (double)x */
TQ_INLINE double tq_add_wide(double total, float x) {
  uint64_t before = tq_double_bits(total), field = tq_bits(x) >> 23;
  /* A positive term that is whole in the total's last place adds to its bits, short of a carry. */
  uint64_t place = field + 925 - (before >> 52);
  uint64_t after = before + (tq_significand(tq_bits(x)) << (place & 63));
  uint64_t margin = (field - 1) | (254 - field) | place | (28 - place) | -((before ^ after) >> 52);
  if (TQ_RARELY((int64_t)margin < 0)) return total + (double)x;
  return tq_double(after);
}

#endif
