#include "tq_unwind.h"

#include <stddef.h>

#ifdef __riscv
/* Firmware may have no setjmp. `way_out` is the stack pointer, with the psABI's saved registers
 * above it. The body rounds to nearest, whatever mode its caller has chosen. */
_Static_assert(offsetof(struct tq_scope, way_out) == 8, "the assembly below");

/* Only the assembly reads the parameters. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define BARE __attribute__((naked, no_instrument_function))
#define EACH_SAVED(integer, real)                  \
  ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11\n" \
  integer " s\\n, 16 * \\n(sp)\n"                  \
  real " fs\\n, 16 * \\n + 8(sp)\n"                \
  ".endr\n"                                        \
  integer " ra, 192(sp)\n"
#define LEAVE EACH_SAVED("ld", "fld") "ld t0, 200(sp)\n fsrm t0\n addi sp, sp, 208\n ret"

BARE void tq_try(struct tq_scope *scope, const void *argument, int64_t number, tq_body body) {
  __asm__("addi sp, sp, -208\n" EACH_SAVED("sd", "fsd")
          "fsrm t0, zero\n"
          "sd t0, 200(sp)\n"
          "sd sp, 8(a0)\n"
          "jalr a3\n" LEAVE);
}

BARE _Noreturn void tq_unwind(struct tq_scope *scope) { __asm__("ld sp, 8(a0)\n" LEAVE); }
#else
#include <setjmp.h>

void tq_try(struct tq_scope *scope, const void *argument, int64_t number, tq_body body) {
  jmp_buf way_out;
  scope->way_out = &way_out;
  if (!setjmp(way_out)) body(scope, argument, number);
  scope->way_out = NULL;
}

_Noreturn void tq_unwind(struct tq_scope *scope) { longjmp(*(jmp_buf *)scope->way_out, 1); }
#endif
