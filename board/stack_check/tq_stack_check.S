/* For a start.S that leaves the top of each hart's stack in the scratch register. */
#include "board.h"
#include "riscv64.h"
#include "tq_privilege.h"

#define CONFIG_STACKS_SIZE (CONFIG_STACKS_OFFSET + 8)
#define CONFIG_GUARD_BYTES (CONFIG_STACKS_OFFSET + 16)

#ifdef TQ_CHECKS_STACK
/* GCC and clang call this from each function, once it has made its frame. So an overflow is seen
 * with no PMP and no paging, and however far the frame reaches. It uses no stack itself. */
  .text
  .globl _mcount, __cyg_profile_func_enter_bare
_mcount:
__cyg_profile_func_enter_bare:
  csrr t0, IN_MODE(scratch)
  lla t1, tq_config
  ld t2, CONFIG_STACK_STRIDE(t1)
  ld t3, CONFIG_GUARD_BYTES(t1)
  sub t2, t0, t2
  add t2, t2, t3
  bltu sp, t2, 2f
1:
  ret
2:
/* A program may have stacks of its own in the image, or its own use for the scratch register. Ours
 * may lie in a memory below the image. */
  ld t3, end_of_image
  bltu t2, t3, 3f
  bleu sp, t3, 1b
3:
  lla t2, _start
  li t3, BOARD_FIRMWARE_BYTES
  sub t2, t2, t3
  ld t3, CONFIG_STACKS_OFFSET(t1)
  add t2, t2, t3
  sub t2, t0, t2
  ld t3, CONFIG_STACKS_SIZE(t1)
  bgtu t2, t3, 1b

  csrw IN_MODE(epc), ra
  mv a0, sp
  mv sp, t0
  tail report_trap

  .pushsection .rodata
  .weak bss_end
  .balign 8
end_of_image:
  .dword bss_end
  .popsection
#endif
