/* Supervisor mode has no PMP, so a stack's guard is a gap in an Sv39 map of each address to itself.
 * A hart's tables lie in its own guard, which the page walker can read and the program cannot. */
#include "riscv64.h"
#include "sbi.h"

#ifdef BOARD_PAGING
enum { PAGE_BITS = 12, INDEX_BITS = 9, ENTRIES = 1 << INDEX_BITS, TOP_LEVEL = 2 };
enum { VALID = 0x01, READ_WRITE_RUN = 0x0E, ACCESSED_AND_DIRTY = 0xC0 };
#define SV39 (UINT64_C(8) << 60)

static uint64_t entry(uintptr_t address, uint64_t flags) { return address >> 2 | flags; }

/* Fills the table for the addresses from `first`, and those that it needs after it: four at most,
 * since the gap has two ends. Returns the end of the last. */
static uint64_t *fill(uint64_t *table, int level, uintptr_t first, uintptr_t gap, uintptr_t end) {
  uint64_t *next = table + ENTRIES, span = UINT64_C(1) << (PAGE_BITS + INDEX_BITS * level);
  for (int index = 0; index < ENTRIES; index++, first += span) {
    if (first + span <= gap || first >= end) {
      table[index] = entry(first, VALID | READ_WRITE_RUN | ACCESSED_AND_DIRTY);
    } else if (first >= gap && first + span <= end) {
      table[index] = 0;
    } else {
      table[index] = entry((uintptr_t)next, VALID);
      next = fill(next, level - 1, first, gap, end);
    }
  }
  return next;
}

void unmap_guard(uintptr_t guard, uint64_t bytes) {
  fill((uint64_t *)guard, TOP_LEVEL, 0, guard, guard + bytes);
  __asm__ volatile("sfence.vma" ::: "memory");
  CSR_WRITE(satp, SV39 | guard >> PAGE_BITS);
  __asm__ volatile("sfence.vma" ::: "memory");
}
#else
void unmap_guard(uintptr_t guard, uint64_t bytes) { (void)guard, (void)bytes; }
#endif
