/* The hand-written baseline for vector targets, in RVV intrinsics for any vector length.
 *
 * The tile is 7 rows by LMUL 4, which takes all 32 registers. Constant weights lie in panels two
 * tiles wide, so that a lone row can take a whole panel at LMUL 8. Softmax has three passes and a
 * vector exp. Both run on all harts. */
#include <riscv_vector.h>

#include "bench.h"

enum { TILE_ROWS = 7, TASK_ROWS = 10 * TILE_ROWS, SOFTMAX_TASK_ROWS = 8 };

#define INLINE static inline __attribute__((always_inline))
/* Vectors cannot be elements of an array. */
#define EACH_ROW(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6)

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }
static int64_t panel_columns(void) { return (int64_t)__riscv_vsetvlmax_e32m8(); }

struct product {
  float *c;
  const float *a, *b;
  int64_t m, k, n;
  int is_packed;
};

/* `rows` is a constant where this is inlined. `b_row` is from one row of b to the next. */
INLINE void tile(const struct product *p, float *c, const float *a, const float *b, int64_t b_row,
                 int rows, size_t vl) {
  const int64_t k = p->k, n = p->n;
#define CLEAR(i) vfloat32m4_t sum##i = __riscv_vfmv_v_f_f32m4(0, vl);
#define ADD(i) \
  if (i < rows) sum##i = __riscv_vfmacc_vf_f32m4(sum##i, a[i * k], line, vl);
/* Emits nothing. Without it a compiler loads several lines of b at once, and spills the sums. */
#define SETTLE(i) \
  if (i < rows) __asm__ volatile("" : "+vr"(sum##i) : : "memory");
#define STORE(i) \
  if (i < rows) __riscv_vse32_v_f32m4(c + i * n, sum##i, vl);
  EACH_ROW(CLEAR)
#pragma GCC unroll 8
  for (int64_t left = k; left > 0; left--, a++, b += b_row) {
    vfloat32m4_t line = __riscv_vle32_v_f32m4(b, vl);
    EACH_ROW(ADD)
    EACH_ROW(SETTLE)
  }
  EACH_ROW(STORE)
}

static void lone_row(float *c, const float *a, const float *b, int64_t b_row, int64_t k,
                     size_t vl) {
  vfloat32m8_t sum = __riscv_vfmv_v_f_f32m8(0, vl);
#pragma GCC unroll 8
  for (; k > 0; k--, a++, b += b_row) {
    sum = __riscv_vfmacc_vf_f32m8(sum, *a, __riscv_vle32_v_f32m8(b, vl), vl);
  }
  __riscv_vse32_v_f32m8(c, sum, vl);
}

static void any_tile(const struct product *p, float *c, const float *a, const float *b,
                     int64_t b_row, int64_t rows, size_t vl) {
#define OF_HEIGHT(i) \
  if (rows == i + 1) tile(p, c, a, b, b_row, i + 1, vl);
  EACH_ROW(OF_HEIGHT)
}

/* One panel stays in cache while the task's rows pass by. */
static void product_task(int64_t index, void *closure) {
  const struct product *p = closure;
  int64_t panel = panel_columns(), across = pieces(p->n, panel), down = pieces(p->m, TASK_ROWS);
  int64_t matrix = index / (across * down);
  int64_t row = index / across % down * TASK_ROWS, column = index % across * panel;
  int64_t rows = smaller(TASK_ROWS, p->m - row), width = smaller(panel, p->n - column);
  const float *a = p->a + (matrix * p->m + row) * p->k;
  const float *b = p->b + (p->is_packed ? column * p->k : matrix * p->k * p->n + column);
  float *c = p->c + (matrix * p->m + row) * p->n + column;
  int64_t b_row = p->is_packed ? width : p->n;
  for (; rows > 1; rows -= TILE_ROWS, a += TILE_ROWS * p->k, c += TILE_ROWS * p->n) {
    for (int64_t j = 0; j < width; j += panel / 2) {
      size_t vl = (size_t)smaller(panel / 2, width - j);
      any_tile(p, c + j, a, b + j, b_row, smaller(TILE_ROWS, rows), vl);
    }
  }
  if (rows == 1) lone_row(c, a, b, b_row, p->k, (size_t)width);
}

static void multiply(struct product p, int64_t batch) {
  int64_t tasks = batch * pieces(p.m, TASK_ROWS) * pieces(p.n, panel_columns());
  TVMBackendParallelLaunch(product_task, &p, tasks);
}

/* The last panel is only as wide as the columns that are left. */
void bench_pack(float *packed, const float *b, int64_t k, int64_t n) {
  for (int64_t column = 0; column < n; column += panel_columns()) {
    int64_t width = smaller(panel_columns(), n - column);
    for (int64_t row = 0; row < k; row++) {
      for (int64_t j = 0; j < width; j++) *packed++ = b[row * n + column + j];
    }
  }
}

void bench_matmul_packed(float *c, const float *a, const float *packed, int64_t m, int64_t k,
                         int64_t n) {
  multiply((struct product){c, a, packed, m, k, n, 1}, 1);
}

void bench_matmul(float *c, const float *a, const float *b, int64_t batch, int64_t m, int64_t k,
                  int64_t n) {
  multiply((struct product){c, a, b, m, k, n, 0}, batch);
}

/* e^x for x <= 0, as 2^n e^r with six terms of the series. ln 2 is split so that r is exact. */
INLINE vfloat32m4_t exponential(vfloat32m4_t x, size_t vl) {
  x = __riscv_vfmax_vf_f32m4(x, -86, vl);
  vint32m4_t n = __riscv_vfcvt_x_f_v_i32m4(__riscv_vfmul_vf_f32m4(x, 1.44269504f, vl), vl);
  vfloat32m4_t whole = __riscv_vfcvt_f_x_v_f32m4(n, vl);
  vfloat32m4_t r = __riscv_vfnmsac_vf_f32m4(x, 0x1.62e4p-1f, whole, vl);
  r = __riscv_vfnmsac_vf_f32m4(r, 0x1.7f7d1cp-20f, whole, vl);
  static const float terms[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1};
  vfloat32m4_t sum = __riscv_vfmul_vf_f32m4(r, 1.f / 720, vl);
#pragma GCC unroll 5
  for (int i = 0; i < 5; i++) {
    sum = __riscv_vfmul_vv_f32m4(__riscv_vfadd_vf_f32m4(sum, terms[i], vl), r, vl);
  }
  vint32m4_t bits = __riscv_vreinterpret_v_f32m4_i32m4(__riscv_vfadd_vf_f32m4(sum, 1, vl));
  bits = __riscv_vadd_vv_i32m4(bits, __riscv_vsll_vx_i32m4(n, 23, vl), vl);
  return __riscv_vreinterpret_v_i32m4_f32m4(bits);
}

static void softmax_row(float *y, const float *x, size_t width) {
  vfloat32m1_t peaks = __riscv_vfmv_s_f_f32m1(x[0], 1), totals = __riscv_vfmv_s_f_f32m1(0, 1);
  for (size_t j = 0, vl; j < width; j += vl) {
    vl = __riscv_vsetvl_e32m8(width - j);
    peaks = __riscv_vfredmax_vs_f32m8_f32m1(__riscv_vle32_v_f32m8(x + j, vl), peaks, vl);
  }
  float peak = __riscv_vfmv_f_s_f32m1_f32(peaks);
  for (size_t j = 0, vl; j < width; j += vl) {
    vl = __riscv_vsetvl_e32m4(width - j);
    vfloat32m4_t below = __riscv_vfsub_vf_f32m4(__riscv_vle32_v_f32m4(x + j, vl), peak, vl);
    vfloat32m4_t powers = exponential(below, vl);
    __riscv_vse32_v_f32m4(y + j, powers, vl);
    totals = __riscv_vfredusum_vs_f32m4_f32m1(powers, totals, vl);
  }
  float scale = 1 / __riscv_vfmv_f_s_f32m1_f32(totals);
  for (size_t j = 0, vl; j < width; j += vl) {
    vl = __riscv_vsetvl_e32m8(width - j);
    vfloat32m8_t powers = __riscv_vle32_v_f32m8(y + j, vl);
    __riscv_vse32_v_f32m8(y + j, __riscv_vfmul_vf_f32m8(powers, scale, vl), vl);
  }
}

struct softmax {
  float *y;
  const float *x;
  int64_t rows, width;
};

static void softmax_task(int64_t index, void *closure) {
  const struct softmax *s = closure;
  int64_t width = s->width, end = smaller((index + 1) * SOFTMAX_TASK_ROWS, s->rows);
  for (int64_t row = index * SOFTMAX_TASK_ROWS; row < end; row++) {
    softmax_row(s->y + row * width, s->x + row * width, (size_t)width);
  }
}

void bench_softmax(float *y, const float *x, int64_t rows, int64_t width) {
  struct softmax s = {y, x, rows, width};
  TVMBackendParallelLaunch(softmax_task, &s, pieces(rows, SOFTMAX_TASK_ROWS));
}
