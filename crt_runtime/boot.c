/* From the board's start-up code to the application: check the machine, then find the arenas. */
#include <stddef.h>

#include "tq_board.h"
#include "tq_parallel.h"
#include "tq_ram.h"
#include "tq_runtime.h"

/* The head of the weights region, as codegen/bundle.py writes it. */
struct bundle_header {
  char magic[8];
  uint64_t format_version;
  uint64_t size;
  uint8_t id[TQ_BUNDLE_ID_BYTES];
};

int64_t tq_first_foreign_byte(const uint8_t *weights) {
  struct bundle_header expected = {{'T', 'Q', 'B', 'U', 'N', 'D', 'L', 'E'}, 1, 0, {0}};
  expected.size = tq_config.weights.size;
  __builtin_memcpy(expected.id, tq_config.bundle_id, sizeof expected.id);
  for (int64_t i = 0; i < (int64_t)sizeof expected; i++) {
    if (weights[i] != ((const uint8_t *)&expected)[i]) return i;
  }
  return -1;
}

/* weights.bin has this stamp in its monitor region. Where RAM is that file, the arenas are zero
 * and the weights whole, and to touch them all would cost seconds. A reset finds no stamp. */
static bool take_stamp(void) {
  static const char stamp[] = "fresh weights.bin";
  char *found = (char *)tq_monitor()->trace;
  bool is_stamped = true;
  for (size_t i = 0; i < sizeof stamp - 1; i++) {
    is_stamped &= found[i] == stamp[i];
    found[i] = 0;
  }
  return is_stamped;
}

__attribute__((weak)) void tq_prepare_ram(void) {
  tq_clear_arenas(NULL);
  for (uint64_t index = 0; index < tq_chunk_count(&tq_config.chunks); index++) {
    if (tq_ram_chunk_is_sound(index)) continue;
    int64_t offset = (int64_t)tq_chunk(&tq_config.chunks, index).offset;
    tq_explain(tq_config.wrong_weights);
    tq_raise((struct tq_fault_report){.fault = TQ_FAULT_WEIGHTS, .detail = offset});
  }
}

void tq_start_vectors(uint32_t hart) {
#ifdef TQ_VLEN
  uint32_t bits = tq_board_start_vectors();
  if (bits != TQ_VLEN) {
    tq_raise((struct tq_fault_report){.fault = TQ_FAULT_VECTORS, .hart = hart, .detail = bits});
  }
#else
  (void)hart;
#endif
}

/* For an image that calls no tile of its board. */
__attribute__((weak)) void tq_check_board_tiles(void) {}

_Noreturn void tq_boot(uint32_t hart) {
  if (hart != 0) tq_work(hart);

  tq_monitor()->entry = 0;
  tq_monitor()->call = TQ_NO_CALL;
  tq_start_vectors(hart);
  uint32_t harts = tq_board_hart_count();
  if (harts && harts < tq_config.harts) {
    tq_raise((struct tq_fault_report){.fault = TQ_FAULT_HART_COUNT, .detail = harts});
  }
  enum tq_looseness looseness = tq_find_looseness();
  if (looseness != TQ_STRICT) {
    tq_raise((struct tq_fault_report){.fault = TQ_FAULT_ARITHMETIC, .detail = looseness});
  }
  uint8_t *ram = tq_board_ram();
  tq_arenas = (struct tq_memory){
      .weights = ram + tq_config.weights.offset,
      .io = ram + tq_config.io.offset,
      .state = ram + tq_config.state.offset,
      .workspace = ram + tq_config.workspace.offset,
  };
  if (take_stamp()) {
    int64_t at = tq_first_foreign_byte(tq_arenas.weights);
    if (at >= 0) tq_raise((struct tq_fault_report){.fault = TQ_FAULT_BUNDLE, .detail = at});
  } else {
    tq_prepare_ram();
  }
  tq_check_board_tiles();
  tq_gather_harts();
  tq_board_power_off(tq_main());
}
