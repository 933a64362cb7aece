/* The inverses of sin, cos and tan. */
#ifndef TQ_MATH_ARCS_H
#define TQ_MATH_ARCS_H

#include "bits.h"

#define TQ_PI 3.141592653589793

/* atan(x) to 45 bits, for x from 0 to 1. Halving the angle twice leaves a tangent below 0.2. */
static inline double tq_atan_small(double x) {
  x /= 1 + __builtin_sqrt(1 + x * x);
  x /= 1 + __builtin_sqrt(1 + x * x);
  double z = -x * x;
  double tail = 1. / 9 + z * (1. / 11 + z * (1. / 13 + z * (1. / 15 + z * (1. / 17))));
  return 4 * x * (1 + z * (1. / 3 + z * (1. / 5 + z * (1. / 7 + z * tail))));
}

/* The angle of the point (x, y). The special cases are those of C's atan2. */
static inline float tq_angle(double y, double x) {
  double rise = __builtin_fabs(y), run = __builtin_fabs(x), angle;
  if (rise == run) {
    angle = rise == 0 ? 0 : TQ_PI / 4;
  } else {
    angle = rise < run ? tq_atan_small(rise / run) : TQ_PI / 2 - tq_atan_small(run / rise);
  }
  float size = (float)(tq_double_bits(x) >> 63 ? TQ_PI - angle : angle);
  return tq_copy_sign(size, (float)y);
}

static inline double tq_other_leg(double x) { return __builtin_sqrt((1 - x) * (1 + x)); }

static inline float tq_atan2(float y, float x) { return tq_angle((double)y, (double)x); }
static inline float tq_atan(float x) { return tq_angle((double)x, 1); }
static inline float tq_asin(float x) { return tq_angle((double)x, tq_other_leg((double)x)); }
static inline float tq_acos(float x) { return tq_angle(tq_other_leg((double)x), (double)x); }

#endif
