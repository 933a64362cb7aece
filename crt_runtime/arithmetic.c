/* Checks that floating point is IEEE 754's, as every numerics mode assumes. A compiler's option
 * can loosen it from where the build cannot see: a wrapper, a response file, CFLAGS. */
#include <float.h>

#include "tq_runtime.h"

#if defined(__FAST_MATH__)
#error "-ffast-math and -Ofast loosen floating point, and would change the model's results"
#elif __FINITE_MATH_ONLY__
#error "-ffinite-math-only loosens floating point, and would change the model's results"
#endif

static uint32_t bits_of(float value) {
  volatile union {
    float value;
    uint32_t bits;
  } both = {value};
  return both.bits;
}

/* A value that the compiler cannot know. */
static float hidden(uint32_t bits) {
  volatile union {
    uint32_t bits;
    float value;
  } both = {bits};
  return both.value;
}

enum tq_looseness tq_find_looseness(void) {
  float one = hidden(0x3F800000), above_one = hidden(0x3F800001), five = hidden(0x40A00000);
  float big = hidden(0x4C000000); /* 2^25, to which adding one adds nothing */
  if (sizeof 0.1 != sizeof(double) || FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2) {
    return TQ_LOOSE_PRECISION;
  }
  if (bits_of(one + big - big) != 0) return TQ_LOOSE_ORDER;
  if (bits_of(above_one * above_one - hidden(0x3F800002)) != 0) return TQ_LOOSE_FUSING;
  if (bits_of(five / 3.0f) != 0x3FD55555) return TQ_LOOSE_DIVISION;
  if (bits_of(hidden(0x80000000) + 0.0f) != 0) return TQ_LOOSE_ZEROS;
  if (bits_of(hidden(1) * one) != 1) return TQ_LOOSE_SUBNORMALS;
  if (!__builtin_isnan(hidden(0x7FC00000)) || !__builtin_isinf(hidden(0x7F800000))) {
    return TQ_LOOSE_NON_FINITE;
  }
  return TQ_STRICT;
}
