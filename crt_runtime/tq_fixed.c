#include "tq_fixed.h"

const int32_t tq_leading_zeros[257] = {
    [0] = 1 << 30,   [1] = 7,         [2 ... 3] = 6,    [4 ... 7] = 5,     [8 ... 15] = 4,
    [16 ... 31] = 3, [32 ... 63] = 2, [64 ... 127] = 1, [128 ... 255] = 0, [256] = 1 << 30,
};

float tq_dequantize_any(struct tq_scope *scope, uint64_t sum, int32_t shift) {
  if (sum == 0) return 0;
  float rounded = (float)(int64_t)sum;
  int64_t field = tq_exponent(tq_bits(rounded)) - shift;
  if (field >= 1 && field <= 254) return tq_float(tq_bits(rounded) - ((uint32_t)shift << 23));
  /* Beyond these bounds the result is zero or infinite, and within them a double is exact. */
  int32_t power = shift > 400 ? -400 : shift < -400 ? 400 : -shift;
  return tq_check_finite(scope, (float)((double)rounded * tq_power_of_two(power)));
}
