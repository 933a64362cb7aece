/* The hand-written baseline: a 2x4 tile of FMAs summed in blocks of 128 along K, constant weights
 * in panels of four columns, and Softmax in three passes. Both run on all harts.
 *
 * With SUM_IN_DOUBLES the tile is 4x4, and its sums are doubles, which need no blocks. */
#include "bench.h"

#ifdef SUM_IN_DOUBLES
typedef double sum_t;
#define FMA __builtin_fma
enum { TILE_ROWS = 4, K_BLOCK = 1 << 30 };
#else
typedef float sum_t;
#define FMA __builtin_fmaf
enum { TILE_ROWS = 2, K_BLOCK = 128 };
#endif

enum { TILE_COLUMNS = 4, TASK_COLUMNS = 16, TASK_ROWS = 64 };
enum { SOFTMAX_TASK_ROWS = 8 };

#define INLINE static inline __attribute__((always_inline))

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }

struct product {
  float *c;
  const float *a, *b;
  int64_t m, k, n;
  /* From one row of b to the next, and from one panel of four columns to the next. */
  int64_t b_row, b_panel;
};

/* `rows` and `columns` are constants where this is inlined, so the sums are registers. */
INLINE void tile(const struct product *p, float *c, const float *a, const float *b, int rows,
                 int columns) {
  const int64_t k = p->k, n = p->n, b_row = p->b_row;
  sum_t total[TILE_ROWS][TILE_COLUMNS] = {{0}};
  for (int64_t first = 0; first < k; first += K_BLOCK) {
    sum_t sum[TILE_ROWS][TILE_COLUMNS] = {{0}};
    for (const float *end = a + smaller(K_BLOCK, k - first); a < end; a++, b += b_row) {
#pragma GCC unroll 4
      for (int i = 0; i < rows; i++) {
#pragma GCC unroll 4
        for (int j = 0; j < columns; j++) sum[i][j] = FMA(a[i * k], b[j], sum[i][j]);
      }
    }
    for (int i = 0; i < rows; i++) {
      for (int j = 0; j < columns; j++) total[i][j] += sum[i][j];
    }
  }
  for (int i = 0; i < rows; i++) {
    for (int j = 0; j < columns; j++) c[i * n + j] = (float)total[i][j];
  }
}

/* One panel stays in cache while the task's rows pass by. */
INLINE void strip(const struct product *p, float *c, const float *a, const float *b, int64_t rows,
                  int columns) {
  for (; rows >= TILE_ROWS; rows -= TILE_ROWS, a += TILE_ROWS * p->k, c += TILE_ROWS * p->n) {
    tile(p, c, a, b, TILE_ROWS, columns);
  }
  for (; rows > 0; rows--, a += p->k, c += p->n) tile(p, c, a, b, 1, columns);
}

static void product_task(int64_t index, void *closure) {
  const struct product *p = closure;
  int64_t across = pieces(p->n, TASK_COLUMNS), down = pieces(p->m, TASK_ROWS);
  int64_t matrix = index / (across * down);
  int64_t row = index / across % down * TASK_ROWS, column = index % across * TASK_COLUMNS;
  int64_t rows = smaller(TASK_ROWS, p->m - row), end = smaller(column + TASK_COLUMNS, p->n);
  const float *a = p->a + (matrix * p->m + row) * p->k;
  float *c = p->c + (matrix * p->m + row) * p->n;
  for (; column < end; column += TILE_COLUMNS) {
    const float *b = p->b + matrix * p->k * p->n + column / TILE_COLUMNS * p->b_panel;
    if (column + TILE_COLUMNS <= end) {
      strip(p, c + column, a, b, rows, TILE_COLUMNS);
    } else {
      for (int64_t j = 0; column + j < end; j++) strip(p, c + column + j, a, b + j, rows, 1);
    }
  }
}

static void multiply(struct product p, int64_t batch) {
  int64_t tasks = batch * pieces(p.m, TASK_ROWS) * pieces(p.n, TASK_COLUMNS);
  TVMBackendParallelLaunch(product_task, &p, tasks);
}

void bench_pack(float *packed, const float *b, int64_t k, int64_t n) {
  for (int64_t row = 0; row < k; row++) {
    for (int64_t j = 0; j < n; j++) {
      packed[(j / TILE_COLUMNS * k + row) * TILE_COLUMNS + j % TILE_COLUMNS] = b[row * n + j];
    }
  }
}

void bench_matmul_packed(float *c, const float *a, const float *packed, int64_t m, int64_t k,
                         int64_t n) {
  multiply((struct product){c, a, packed, m, k, n, TILE_COLUMNS, k * TILE_COLUMNS}, 1);
}

void bench_matmul(float *c, const float *a, const float *b, int64_t batch, int64_t m, int64_t k,
                  int64_t n) {
  multiply((struct product){c, a, b, m, k, n, n, TILE_COLUMNS}, batch);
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
    const float *x = s->x + row * width;
    float *y = s->y + row * width, peak = x[0], total = 0;
    for (int64_t j = 1; j < width; j++) peak = x[j] > peak ? x[j] : peak;
    for (int64_t j = 0; j < width; j++) total += y[j] = tq_exp(x[j] - peak);
    float scale = 1 / total;
    for (int64_t j = 0; j < width; j++) y[j] *= scale;
  }
}

void bench_softmax(float *y, const float *x, int64_t rows, int64_t width) {
  struct softmax s = {y, x, rows, width};
  TVMBackendParallelLaunch(softmax_task, &s, pieces(rows, SOFTMAX_TASK_ROWS));
}
