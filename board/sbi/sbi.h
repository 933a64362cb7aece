/* What a supervisor-mode payload has in place of machine mode's registers and devices. */
#ifndef TQ_SBI_H
#define TQ_SBI_H

#include <stdint.h>

/* sbi.c */
void sbi_ring(uint32_t hart);
uint32_t sbi_count_harts(void);

/* paging.c */
void unmap_guard(uintptr_t guard, uint64_t bytes);

#endif
