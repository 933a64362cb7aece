#include "board.h"
#include "riscv64.h"

/* Every hart jumps here from the reset ROM, in machine mode, with the device tree in a1. */
  .section .text.start, "ax"
  .globl _start
_start:
  csrr a0, mhartid
  addi a0, a0, -BOARD_FIRST_HART
  lla t0, tq_config
  ld t1, CONFIG_HARTS(t0)
  bgeu a0, t1, tq_board_park /* unsigned, so harts below the first park too */

  ld t1, CONFIG_STACK_STRIDE(t0)
  ld t2, CONFIG_STACKS_OFFSET(t0)
  addi t3, a0, 1
  mul t1, t1, t3
  lla sp, _start
  add sp, sp, t2
  add sp, sp, t1
  csrw mscratch, sp
  addi sp, sp, -TRAP_STACK_BYTES

  lla t0, trap
  csrw mtvec, t0
  li t0, MSTATUS_FLOAT_ON | MSTATUS_VECTOR_ON
  csrs mstatus, t0
  csrw fcsr, zero
  tail start_hart

/* Interrupts only ever end a wfi, so every trap is a fault, unless the board emulates the
 * instruction. Kernels use gp and tp as they like, and sp may be the very fault. */
  .balign 4
trap:
  csrrw sp, mscratch, sp
#ifdef BOARD_EMULATES_INSTRUCTIONS
#define ALL_BUT_ZERO_AND_SP 1, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, \
                            21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
  addi sp, sp, -32 * 8
  .irp n, 0, ALL_BUT_ZERO_AND_SP
  sd x\n, \n * 8(sp)
  .endr
  csrr t0, mscratch
  sd t0, 2 * 8(sp)
  csrr t0, mcause
  addi t0, t0, -2 /* an illegal instruction */
  bnez t0, 1f

  csrr s0, mepc /* mtval need not hold the instruction, which may be aligned to only two bytes */
  lhu a0, 0(s0)
  lh t0, 2(s0)
  slli t0, t0, 16
  or a0, a0, t0
  mv a1, sp
  call emulate_instruction
  beqz a0, 1f

  addi s0, s0, 4
  csrw mepc, s0
  .irp n, ALL_BUT_ZERO_AND_SP
  ld x\n, \n * 8(sp)
  .endr
  addi sp, sp, 32 * 8
  csrrw sp, mscratch, sp
  mret
1:
  addi sp, sp, 32 * 8
#endif
  csrrw a0, mscratch, sp
  tail report_trap

  .globl tq_board_park
tq_board_park:
  csrw mie, zero
  wfi
  j tq_board_park
