/* What the files for RISC-V Linux share. */
#ifndef TQ_LINUX_H
#define TQ_LINUX_H

#include <stdint.h>

/* The result of `run`, or 0 if it meets an instruction that this core lacks or Linux forbids. */
uint64_t tq_attempt(uint64_t (*run)(void));

#endif
