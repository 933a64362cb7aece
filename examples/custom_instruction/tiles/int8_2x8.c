/* An int8 tile on a made-up instruction, in the R4 form of the custom-0 opcode space:
 *
 *   dot4 rd, rs1, rs2, rs3    rd += a0 * w0 + a1 * w1 + a2 * w2 + a3 * w3
 *
 * rs1 holds the int32 a0 and a1, low half first, and rs2 holds a2 and a3. The four low bytes of rs3
 * are the weights, each plus 128. `tvm-qwen new-board DIR --tile int8:2x8` explains the layout. */
#include <stdint.h>

enum { ROWS = 2, COLUMNS = 8, GROUP_LINES = 32, WEIGHT_LINES = 16 };

static inline int64_t dot4(int64_t sum, uint64_t first, uint64_t second, int32_t weights) {
  __asm__(".insn r4 CUSTOM_0, 0, 0, %0, %1, %2, %3"
          : "+r"(sum)
          : "r"(first), "r"(second), "r"(weights));
  return sum;
}

void tile_int8_2x8(uint64_t *sums, const int32_t *lhs, const int32_t *rhs, int64_t lines,
                   int64_t panel) {
  const uint64_t *pairs = (const uint64_t *)lhs;
  for (; lines > 0; lines -= GROUP_LINES) {
    const int32_t *scales = rhs + WEIGHT_LINES * panel;
    for (int i = 0; i < ROWS; i++) {
      for (int j = 0; j < COLUMNS; j++) {
        int64_t dot = 0;
        for (int n = 0; n < WEIGHT_LINES; n++) {
          const uint64_t *row = &pairs[2 * n * ROWS + i];
          dot = dot4(dot, row[0], row[ROWS], rhs[n * panel + j]);
        }
        sums[i * COLUMNS + j] += (uint64_t)(dot * scales[j]);
      }
    }
    pairs += GROUP_LINES * ROWS;
    rhs = scales + panel;
  }
}
