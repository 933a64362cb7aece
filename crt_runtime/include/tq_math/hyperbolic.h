/* sinh and cosh, and the inverses of those and of tanh. */
#ifndef TQ_MATH_HYPERBOLIC_H
#define TQ_MATH_HYPERBOLIC_H

#include "bits.h"
#include "exponential.h"
#include "logarithm.h"

static inline float tq_sinh(float x) {
  double size = (double)tq_abs(x);
  return tq_copy_sign((float)((tq_expm1_wide(size) - tq_expm1_wide(-size)) / 2), x);
}

static inline float tq_cosh(float x) {
  return (float)((tq_exp_wide((double)x) + tq_exp_wide(-(double)x)) / 2);
}

static inline float tq_asinh(float x) {
  double size = (double)tq_abs(x), root = __builtin_sqrt(1 + size * size);
  /* root - 1 would cancel for a small x. */
  double excess = size < 1 ? size * size / (1 + root) : root - 1;
  return tq_copy_sign((float)tq_log1p_wide(size + excess), x);
}

static inline float tq_acosh(float x) {
  if (x < 1) return tq_float(TQ_NAN);
  double excess = (double)x - 1;
  return (float)tq_log1p_wide(excess + __builtin_sqrt(excess * (excess + 2)));
}

static inline float tq_atanh(float x) {
  double size = (double)tq_abs(x);
  return tq_copy_sign((float)(tq_log1p_wide(2 * size / (1 - size)) / 2), x);
}

#endif
