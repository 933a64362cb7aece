/* The sums of `fixed` that are too small to trust, again in floating point. */
#include "tq_fixed.h"

float tq_restore_tiny(float weight, int64_t place, const uint64_t* tiny, int64_t count) {
  while (count > 1) {
    int64_t half = count / 2;
    if ((int64_t)(tiny[half] >> 32) <= place) tiny += half;
    count -= half;
  }
  return (int64_t)(*tiny >> 32) == place ? tq_float((uint32_t)*tiny) : weight;
}

/* Element k of a packed column. numerics/bfloat.py has the layout of the slots. */
static int64_t integer_at(const struct tq_columns* matrix, int64_t column, int64_t k) {
  int64_t panel = matrix->panel, cell = matrix->cell;
  int64_t first = column / panel * matrix->lines * panel + column % panel;
  if (cell) return matrix->packed[(first + k / cell * panel) * cell + k % cell];
  const int32_t *cells = matrix->packed + first * 2;
  int64_t slot = (uint16_t)(cells[(2 + k / 4) * panel * 2 + k / 2 % 2] >> k % 2 * 16);
  if (slot % 2 && slot < 0x6000) return (slot / 2 % 512 - 256) * ((int64_t)1 << (slot >> 10));
  return (slot - 0x8000) * ((int64_t)1 << (cells[0] & 0xff));
}

static double weight_at(const struct tq_columns* matrix, int32_t shift, int64_t column, int64_t k,
                        int64_t depth) {
  if (matrix->floats) return matrix->floats[column * depth + k];
  int64_t integer = integer_at(matrix, column, k);
  if (integer >= -(1 << 17) && integer <= 1 << 17) {
    float tiny = tq_restore_tiny(0, column * depth + k, matrix->tiny, matrix->tiny_count);
    if (tq_magnitude(tiny) || integer == 0) return tiny;
  }
  return (double)integer * tq_power_of_two(matrix->balance[k * matrix->balance_stride] - shift);
}

float tq_sum_again(struct tq_scope *scope, float sum, int32_t row_shift, int32_t column_shift,
                   int64_t column, const float *row, int64_t depth,
                   const struct tq_columns *columns) {
  double total = 0, size = 0, trusted = tq_power_of_two(TQ_TRUSTED_BITS - row_shift - column_shift);
  for (int64_t k = 0; k < depth; k++) {
    if (!tq_magnitude(row[k])) continue;
    double term = row[k] * weight_at(columns, column_shift, column, k, depth); /* exact */
    total += term;
    size += __builtin_fabs(term);
    if (size >= trusted) return sum;
  }
  return tq_check_finite(scope, (float)total);
}
