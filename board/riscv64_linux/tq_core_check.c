/* Before `main`: keeps the process to those of its cores that can run it, or says why none can.
 *
 * It tries the instructions. hwprobe would not do: boards ship kernels from before it, and it
 * reports no matrix unit. */
#define _GNU_SOURCE
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "riscv64.h"
#include "tq_board.h"
#include "tq_cycles.h"
#include "tq_hosted.h"
#include "tq_linux.h"

enum { PC = 0 /* in the place of x0 among a signal's registers */ };

extern const struct trial {
  const char *extension;
  uint64_t (*run)(void);
} tq_trials[];

static _Thread_local sigjmp_buf *escape;

#if TQ_EMULATES_XSMTVDOT || TQ_EMULATES_ZVQDOTQ
/* Only on request, since on a board it would hide that the unit is missing. It works on the vector
 * registers themselves, which QEMU leaves out of a signal's frame. */
static bool emulates;

TQ_ON_ANY_CORE static bool emulate(uint32_t instruction, unsigned long *registers) {
  if (!emulates) return false;
  uint64_t pc = registers[PC];
  registers[PC] = 0;
  bool is_done = tq_emulate_matrix_instruction(instruction, registers);
  registers[PC] = is_done ? pc + 4 : pc;
  return is_done;
}
#else
#define emulate(instruction, registers) false
#endif

TQ_ON_ANY_CORE static void on_illegal_instruction(int number, siginfo_t *about, void *context) {
  (void)number, (void)about;
  TQ_MODEL_TRAP();
  unsigned long *registers = ((ucontext_t *)context)->uc_mcontext.__gregs;
  const uint16_t *halves = (const uint16_t *)registers[PC];
  uint32_t instruction = (halves[0] & 3) == 3 ? (uint32_t)halves[1] << 16 | halves[0] : halves[0];
  if (emulate(instruction, registers)) return;
  if (escape) siglongjmp(*escape, 1);
  tq_hosted_stop("this CPU lacks the instruction %#x at %#lx; compile for it with --mcpu",
                 instruction, registers[PC]);
}

TQ_ON_ANY_CORE uint64_t tq_attempt(uint64_t (*run)(void)) {
  sigjmp_buf here;
  volatile uint64_t result = 0;
  escape = &here;
  if (!sigsetjmp(here, 1)) result = run();
  escape = NULL;
  return result;
}

#ifdef TQ_VLEN
TQ_ON_ANY_CORE static uint64_t vector_bytes(void) { return CSR_READ(0xC22); }

TQ_ON_ANY_CORE uint32_t tq_board_start_vectors(void) {
  return (uint32_t)tq_attempt(vector_bytes) * 8;
}
#endif

/* Whether the core that this runs on will do. If not, `reason` says why. */
TQ_ON_ANY_CORE static bool core_suits(char *reason, size_t room) {
#ifdef TQ_VLEN
  uint32_t bits = tq_board_start_vectors();
  if (bits && bits != TQ_VLEN) {
    snprintf(reason, room,
             "this program needs vector registers of %d bits, but this CPU has registers of %u "
             "bits; compile it with --vlen %u",
             TQ_VLEN, bits, bits);
    return false;
  }
#endif
  char missing[256] = "";
  for (const struct trial *trial = tq_trials; trial->run; trial++) {
    if (tq_attempt(trial->run)) continue;
    bool is_unit = strcmp(trial->extension, "v") == 0;
    if (missing[0]) strcat(missing, ", ");
    strcat(missing, is_unit ? "a vector unit (v, RVV 1.0)" : trial->extension);
    if (is_unit) break; /* the rest are parts of it */
  }
  snprintf(reason, room,
           "this program needs %s, which this CPU lacks on the cores that it may use; compile it "
           "with the CPU's own --mcpu and --vlen",
           missing);
  return !missing[0];
}

TQ_ON_ANY_CORE __attribute__((constructor(101))) static void check_cores(void) {
#if TQ_EMULATES_XSMTVDOT || TQ_EMULATES_ZVQDOTQ
  emulates = getenv("TQ_EMULATE_MATRIX") != NULL;
#endif
  struct sigaction action = {.sa_sigaction = on_illegal_instruction, .sa_flags = SA_SIGINFO};
  sigaction(SIGILL, &action, NULL);
  sigaddset(&action.sa_mask, SIGILL);
  sigprocmask(SIG_UNBLOCK, &action.sa_mask, NULL);

  char reason[512] = "cannot find the cores to run on";
  cpu_set_t cores = {0};
  sched_getaffinity(0, sizeof cores, &cores);
  for (int core = 0; core < CPU_SETSIZE; core++) {
    if (!CPU_ISSET(core, &cores)) continue;
    cpu_set_t one = {0};
    CPU_SET(core, &one);
    sched_setaffinity(0, sizeof one, &one);
    if (!core_suits(reason, sizeof reason)) CPU_CLR(core, &cores);
  }
  if (!CPU_COUNT(&cores)) tq_hosted_stop("%s", reason);
  sched_setaffinity(0, sizeof cores, &cores);
}
