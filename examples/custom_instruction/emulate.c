/* dot4 in software, for a processor that traps on it. tiles/int8_2x8.c says what it computes. */
#include "riscv64.h"

/* The opcode, funct3 and funct2 of an R4 instruction, and what they are for dot4. */
enum { R4_MASK = 0x0600707F, DOT4 = 0x0000000B };
enum { RD = 7, RS1 = 15, RS2 = 20, RS3 = 27 };

bool emulate_instruction(uint32_t instruction, uint64_t registers[32]) {
  if ((instruction & R4_MASK) != DOT4) return false;
  uint64_t pairs[2] = {registers[instruction >> RS1 & 31], registers[instruction >> RS2 & 31]};
  uint64_t weights = registers[instruction >> RS3 & 31];
  for (int k = 0; k < 4; k++) {
    int64_t activation = (int32_t)(pairs[k / 2] >> k % 2 * 32);
    int64_t weight = (int64_t)(weights >> k * 8 & 255) - 128;
    registers[instruction >> RD & 31] += (uint64_t)(activation * weight);
  }
  return true;
}
