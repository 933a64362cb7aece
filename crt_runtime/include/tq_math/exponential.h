/* exp, and the functions that are made of it. */
#ifndef TQ_MATH_EXPONENTIAL_H
#define TQ_MATH_EXPONENTIAL_H

#include "bits.h"

#define TQ_LN2 0.6931471805599453
#define TQ_LOG2E UINT64_C(0xb8aa3b295c) /* with 39 bits after the point */
#define TQ_128 0x43000000u /* the bits of 128.0f, where e^x and e^-x have both left float's range */

/* The number fraction * 2^(power - 31), with the fraction from 2^31 to 2^32. */
struct tq_scaled {
  uint64_t fraction;
  int64_t power;
};

/* |x| * log2(e) with 32 bits after the point, for |x| < 128. */
TQ_INLINE int64_t tq_times_log2e(uint32_t bits) {
  int64_t shift = 157 - tq_exponent(bits);
  return (int64_t)(tq_significand(bits) * TQ_LOG2E >> (shift < 63 ? shift : 63));
}

/* 2^(31 + i / 64) */
TQ_INLINE const uint32_t *tq_exp2_steps(void) {
  static const uint32_t steps[64] = {
      0x80000000, 0x8164d1f4, 0x82cd8699, 0x843a28c4, 0x85aac368, 0x871f6197, 0x88980e81,
      0x8a14d575, 0x8b95c1e4, 0x8d1adf5b, 0x8ea4398b, 0x9031dc43, 0x91c3d374, 0x935a2b2f,
      0x94f4efa9, 0x96942d37, 0x9837f052, 0x99e04593, 0x9b8d39ba, 0x9d3ed9a7, 0x9ef53261,
      0xa0b05110, 0xa2704303, 0xa43515ae, 0xa5fed6aa, 0xa7cd93b5, 0xa9a15ab5, 0xab7a39b6,
      0xad583eea, 0xaf3b78ad, 0xb123f582, 0xb311c413, 0xb504f334, 0xb6fd91e3, 0xb8fbaf47,
      0xbaff5ab2, 0xbd08a39f, 0xbf1799b6, 0xc12c4cca, 0xc346ccda, 0xc5672a11, 0xc78d74c9,
      0xc9b9bd86, 0xcbec14ff, 0xce248c15, 0xd06333db, 0xd2a81d92, 0xd4f35aac, 0xd744fccb,
      0xd99d15c2, 0xdbfbb798, 0xde60f482, 0xe0ccdeec, 0xe33f8973, 0xe5b906e7, 0xe8396a50,
      0xeac0c6e8, 0xed4f301f, 0xefe4b99c, 0xf281773c, 0xf5257d15, 0xf7d0df73, 0xfa83b2db,
      0xfd3e0c0d,
  };
  return steps;
}

/* ln(2)^n / n!, with 32 bits after the point. */
#define TQ_EXP2_TERM1 0xb17217f8u
#define TQ_EXP2_TERM2 0x3d7f7bffu
#define TQ_EXP2_TERM3 0x0e35846cu

/* 2^t to 29 bits, for t with 32 bits after the point. */
TQ_INLINE struct tq_scaled tq_exp2_fixed(int64_t t) {
  uint64_t step = tq_exp2_steps()[t >> 26 & 63], rest = (uint64_t)t & 0x3ffffff;
  /* 2^rest - 1, by three terms of its series. */
  uint64_t growth = (rest * TQ_EXP2_TERM3 >> 32) + TQ_EXP2_TERM2;
  growth = (rest * growth >> 32) + TQ_EXP2_TERM1;
  growth = rest * growth >> 32;
  return (struct tq_scaled){step + (step * growth >> 32), t >> 32};
}

TQ_INLINE float tq_exp(float x) {
  uint32_t bits = tq_bits(x);
  if (tq_magnitude(x) >= TQ_128) {
    return tq_is_nan(x) ? x : tq_float(bits & TQ_SIGN ? 0 : TQ_INFINITY);
  }
  int64_t t = tq_times_log2e(bits), sign = (int32_t)bits >> 31;
  struct tq_scaled e = tq_exp2_fixed((t ^ sign) - sign);
  if (TQ_RARELY(e.power < -126 || e.power > 127)) {
    return (float)((double)(int64_t)e.fraction * tq_power_of_two(e.power - 31));
  }
  /* The fraction's leading bit, and any carry from rounding, add to the exponent. */
  return tq_float((uint32_t)(((uint64_t)(e.power + 126) << 23) + ((e.fraction + 128) >> 8)));
}

/* e^x - 1 to 45 bits, for |x| < 0.35. */
static inline double tq_expm1_small(double x) {
  double tail = 1. / 40320 + x * (1. / 362880 + x * (1. / 3628800 + x * (1. / 39916800)));
  tail = 1. / 24 + x * (1. / 120 + x * (1. / 720 + x * (1. / 5040 + x * tail)));
  return x + x * x * (1. / 2 + x * (1. / 6 + x * tail));
}

static inline double tq_exp_wide(double x) {
  if (!(x > -700 && x < 700)) return x < 0 ? 0 : x * (double)tq_float(TQ_INFINITY);
  int64_t n = (int64_t)(x * (1 / TQ_LN2) + 1024.5) - 1024;
  return (1 + tq_expm1_small(x - (double)n * TQ_LN2)) * tq_power_of_two(n);
}

static inline double tq_expm1_wide(double x) {
  return x > -0.34 && x < 0.34 ? tq_expm1_small(x) : tq_exp_wide(x) - 1;
}

static inline float tq_expm1(float x) { return (float)tq_expm1_wide((double)x); }

TQ_COLD float tq_swiglu_wide(float gate, float up) {
  return (float)((double)gate / (1 + tq_exp_wide(-(double)gate)) * (double)up);
}

/* gate * sigmoid(gate) * up, rounded once. */
TQ_INLINE float tq_swiglu(float gate, float up) {
  uint32_t g = tq_bits(gate), u = tq_bits(up);
  /* With |gate| in [2^-47, 2^4) and |up| in [2^-47, 2^48), the result is a normal float. */
  if (TQ_RARELY((uint64_t)(tq_exponent(g) - 80) > 50 || (uint64_t)(tq_exponent(u) - 80) > 94)) {
    return tq_swiglu_wide(gate, up);
  }
  /* With e = exp(-|gate|), the sigmoid is e / (1 + e) below zero and 1 / (1 + e) above. */
  struct tq_scaled e = tq_exp2_fixed(-tq_times_log2e(g));
  uint64_t one = UINT64_C(1) << 31, below = (uint64_t)(int64_t)((int32_t)g >> 31);
  uint64_t numerator = one + ((e.fraction - one) & below);
  uint64_t sigmoid = (numerator << 31) / (one + (e.fraction >> -e.power));
  uint64_t product = (tq_significand(g) * tq_significand(u) >> 17) * sigmoid;
  int64_t power = tq_exponent(g) + tq_exponent(u) - 314 + (e.power & (int64_t)below);
  uint32_t magnitude = tq_bits((float)(int64_t)product) + ((uint32_t)power << 23);
  return tq_float(magnitude | ((g ^ u) & TQ_SIGN));
}

#endif
