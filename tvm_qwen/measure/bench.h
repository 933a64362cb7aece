/* What a rival defines for `tvm-qwen bench --against FILE.c`.
 *
 * Matrices are dense, row-major float32. There is no C library and no heap. tq_model.h gives
 * TVMBackendParallelLaunch, and tq_math.h gives tq_exp and other scalar functions. */
#ifndef BENCH_H
#define BENCH_H

#include <stdint.h>

#include "tq_math.h"
#include "tq_model.h"

/* `packed` has room for (k + BENCH_PADDING) * (n + BENCH_PADDING) floats, all zero at first. */
#define BENCH_PADDING 64

/* Lays a constant b [k, n] out as bench_matmul_packed likes it. This is not timed. */
void bench_pack(float *packed, const float *b, int64_t k, int64_t n);

/* c [m, n] = a [m, k] b [k, n], for a b that bench_pack has seen. */
void bench_matmul_packed(float *c, const float *a, const float *packed, int64_t m, int64_t k,
                         int64_t n);

/* `batch` such products, of operands that are known only at run time. */
void bench_matmul(float *c, const float *a, const float *b, int64_t batch, int64_t m, int64_t k,
                  int64_t n);

/* Along each row of x [rows, width]. */
void bench_softmax(float *y, const float *x, int64_t rows, int64_t width);

#endif
