#include "tq_ram.h"

#include "tq_board.h"

#define CLEARED_AT_ONCE (1 << 20)

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

void tq_clear_arenas(void (*now_and_then)(void)) {
  const struct tq_region *arenas[] = {&tq_config.io, &tq_config.state, &tq_config.workspace};
  for (unsigned i = 0; i < sizeof arenas / sizeof *arenas; i++) {
    uint8_t *start = tq_board_ram() + arenas[i]->offset;
    for (uint64_t done = 0; done < arenas[i]->size; done += CLEARED_AT_ONCE) {
      __builtin_memset(start + done, 0, least(CLEARED_AT_ONCE, arenas[i]->size - done));
      if (now_and_then) now_and_then();
    }
  }
}

bool tq_ram_chunk_is_sound(uint64_t index) {
  return tq_chunk_is_sound(&tq_config.chunks, tq_board_ram(), index);
}
