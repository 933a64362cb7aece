/* One instruction of each extension that this program was built for, for tq_core_check.c to try.
 * A trial returns 0 if the instruction ran but did something else. */

.macro trial name
  .pushsection .data.tq_trials, "aw"
  .dword 8f, 9f
  .popsection
  .pushsection .rodata.str1.1, "aMS", @progbits, 1
8: .asciz "\name"
  .popsection
9: li a0, 1
.endm

.macro scalar name, instruction:vararg
  trial \name
  \instruction
  ret
.endm

.macro vector name, width, instruction:vararg
  trial \name
  vsetvli t0, zero, \width, m1, ta, ma
  \instruction
  ret
.endm

  .section .data.tq_trials, "aw"
  .balign 8
  .globl tq_trials
tq_trials:

  .section .text.tq_trials, "ax"
  .balign 4
  .type trials, @function
trials:
#ifdef __riscv_zba
  scalar zba, sh1add t0, t0, t0
#endif
#ifdef __riscv_zbb
  scalar zbb, max t0, t0, t0
#endif
#ifdef __riscv_zbc
  scalar zbc, clmulr t0, t0, t0
#endif
#ifdef __riscv_zbs
  scalar zbs, bset t0, t0, t0
#endif
#ifdef __riscv_zbkb
  scalar zbkb, packh t0, t0, t0
#endif
#ifdef __riscv_zcb
  scalar zcb, c.not a1
#endif
#ifdef __riscv_zicond
  scalar zicond, czero.eqz t0, t0, t0
#endif
#ifdef __riscv_zfa
  scalar zfa, fli.s ft0, 1.0
#endif
#ifdef __riscv_zfh
  scalar zfh, fclass.h t0, ft0
#elif defined(__riscv_zfhmin)
  scalar zfhmin, fmv.x.h t0, ft0
#endif
#ifdef __riscv_xtheadba
  scalar xtheadba, th.addsl t0, t0, t0, 1
#endif
#ifdef __riscv_xtheadbb
  scalar xtheadbb, th.rev t0, t0
#endif

#ifdef __riscv_vector
  /* The draft 0.7.1 of T-Head's cores has a vsetvli too, but takes no such type. */
  trial v
  vsetvli a0, zero, e64, m1, ta, ma
  ret
#ifdef __riscv_zvfh
  vector zvfh, e16, vfclass.v v8, v10
#elif defined(__riscv_zvfhmin)
  vector zvfhmin, e16, vfwcvt.f.f.v v8, v10
#endif
#ifdef __riscv_zvbb
  vector zvbb, e32, vclz.v v8, v10
#elif defined(__riscv_zvkb)
  vector zvkb, e32, vrev8.v v8, v10
#endif

/* Another maker's instruction may have the same encoding, so this one has to sum ones. */
.macro matrix name, width, encoding
  trial \name
  vsetvli t0, zero, e8, m2, ta, ma
  vmv.v.i v8, 0
  vmv.v.i v10, 1
  vsetvli t0, zero, \width, m1, ta, ma
  .insn 4, \encoding | 8 << 7 | 10 << 15 | 11 << 20
  vmv.x.s a0, v8
  ret
.endm
#if TQ_EMULATES_XSMTVDOT && TQ_VLEN == 256
  matrix xsmtvdot, e8, 0xE200302B
#endif
#if TQ_EMULATES_ZVQDOTQ
  matrix zvqdotq, e32, 0xB2002057
#endif
#endif
  .size trials, . - trials

  .section .data.tq_trials, "aw"
  .dword 0, 0
  .section .note.GNU-stack, "", @progbits
