/* The runtime, as boards and applications see it. */
#ifndef TQ_RUNTIME_H
#define TQ_RUNTIME_H

#include <stdbool.h>
#include <stdint.h>

#include "tq_chunks.h"
#include "tq_model.h"

#define TQ_MAX_HARTS 16
#define TQ_BUNDLE_ID_BYTES 16

/* What one image was built for. The compiler writes it to src/tq_config.c. */
struct tq_config {
  uint64_t harts;
  uint64_t stack_stride; /* each hart's share of `stacks`: a guard, and its stack above that */
  struct tq_region stacks;
  uint64_t guard_bytes;
  struct tq_region monitor, weights, io, state, workspace;
  uint8_t bundle_id[TQ_BUNDLE_ID_BYTES];
  uint8_t image_id[16];
  struct tq_chunks chunks;
  bool weights_are_read_only;
  const char *wrong_weights; /* what to tell the user of them */
};
extern const struct tq_config tq_config;

/* The harts that take tasks: those of tq_config, unless the board decides at its start. */
uint32_t tq_hart_count(void);

/* The program's one context and its arenas, ready by the time that tq_main runs. */
extern struct tq_context tq_program;
#define tq_arenas (tq_program.memory)

/* Every hart comes here from the board, with a stack, in any order. The lead must have cleared
 * .bss; the others touch none of it until the lead lets them go. */
_Noreturn void tq_boot(uint32_t hart);

/* Part of the boot, unless RAM is a fresh copy of weights.bin. It clears the arenas, and raises a
 * fault unless every chunk of the weights is sound. An application may define its own. */
void tq_prepare_ram(void);

/* Each hart's first step once .bss is clear. In an image with vector kernels it turns the unit on,
 * and raises a fault unless a register has exactly TQ_VLEN bits. */
void tq_start_vectors(uint32_t hart);

/* The runtime's own faults, numbered after those of `enum tq_fault`. */
enum tq_system_fault {
  TQ_FAULT_TRAP = 16,           /* detail: the cause */
  TQ_FAULT_STACK_OVERFLOW = 17, /* detail: the size of the stack */
  TQ_FAULT_HART_COUNT = 18,     /* detail: the harts found */
  TQ_FAULT_BUNDLE = 19,         /* detail: the first wrong byte of the header */
  TQ_FAULT_ARITHMETIC = 20,     /* detail: an `enum tq_looseness` */
  TQ_FAULT_TILE = 21,           /* tq_explanation names it */
  TQ_FAULT_VECTORS = 22,        /* detail: the bits in a vector register found, or 0 */
  TQ_FAULT_WEIGHTS = 23,        /* detail: the offset from RAM of the first wrong chunk */
};

/* The first way in which this build's floating point departs from IEEE 754, if any. */
enum tq_looseness {
  TQ_STRICT,
  TQ_LOOSE_PRECISION,
  TQ_LOOSE_ORDER,
  TQ_LOOSE_FUSING,
  TQ_LOOSE_DIVISION,
  TQ_LOOSE_ZEROS,
  TQ_LOOSE_SUBNORMALS,
  TQ_LOOSE_NON_FINITE,
};
enum tq_looseness tq_find_looseness(void);

struct tq_fault_report {
  uint32_t fault;
  uint32_t hart; /* hart, pc and address are known for traps and stack overflows */
  uint32_t entry;
  uint32_t call;
  int64_t detail;
  uint64_t pc;
  uint64_t address;
};

/* Fills in the entry and the call, and hands the first fault of any hart to tq_on_fault. */
_Noreturn void tq_raise(struct tq_fault_report report);
/* Raises the failure of tq_program. */
_Noreturn void tq_raise_failure(void);

/* Words that go with a fault, where its report cannot hold them. Most have none. */
#define TQ_EXPLANATION_BYTES 512
extern char tq_explanation[TQ_EXPLANATION_BYTES];
void tq_explain(const char *more);

/* Raises a fault if one of the board's own tiles is wrong. src/tile_checks.c defines it. */
void tq_check_board_tiles(void);

/* The application defines these two: server.c, or the main.c of an exported project. */
int tq_main(void);
_Noreturn void tq_on_fault(const struct tq_fault_report *report);

/* The `monitor` region, which the host may read at any time. */
struct tq_monitor {
  volatile uint32_t entry;
  volatile uint32_t call; /* TQ_NO_CALL outside the model */
  uint64_t trace[];       /* per call: start, end, and each hart's busy time */
};
struct tq_monitor *tq_monitor(void);

/* Unless null, these run on the lead as each call of any entry begins, or as it ends. */
extern void (*tq_before_call)(void);
extern void (*tq_after_call)(uint32_t call);

/* Runs an entry. `after_call`, unless null, runs on the lead as each call ends. */
void tq_run_entry(uint32_t entry, int64_t rows, void (*after_call)(uint32_t call));

#endif
