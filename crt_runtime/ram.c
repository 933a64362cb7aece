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

#define PRIME_1 UINT64_C(0x9E3779B185EBCA87)
#define PRIME_2 UINT64_C(0xC2B2AE3D27D4EB4F)
#define PRIME_3 UINT64_C(0x165667B19E3779F9)
#define PRIME_4 UINT64_C(0x85EBCA77C2B2AE63)
#define PRIME_5 UINT64_C(0x27D4EB2F165667C5)

static uint64_t rotate(uint64_t word, int bits) { return word << bits | word >> (64 - bits); }
static uint64_t mix(uint64_t sum, uint64_t word) {
  return rotate(sum + word * PRIME_2, 31) * PRIME_1;
}

/* XXH64 with the seed 0, of bytes that are aligned to 8. */
static uint64_t hash(const uint8_t *at, uint64_t size) {
  const uint8_t *end = at + size;
  uint64_t sum = PRIME_5;
  if (size >= 32) {
    uint64_t lanes[] = {PRIME_1 + PRIME_2, PRIME_2, 0, -PRIME_1};
    for (; end - at >= 32; at += 32) {
      for (int i = 0; i < 4; i++) lanes[i] = mix(lanes[i], ((const uint64_t *)at)[i]);
    }
    sum = rotate(lanes[0], 1) + rotate(lanes[1], 7) + rotate(lanes[2], 12) + rotate(lanes[3], 18);
    for (int i = 0; i < 4; i++) sum = (sum ^ mix(0, lanes[i])) * PRIME_1 + PRIME_4;
  }
  sum += size;
  for (; end - at >= 8; at += 8) {
    sum = rotate(sum ^ mix(0, *(const uint64_t *)at), 27) * PRIME_1 + PRIME_4;
  }
  for (; end - at >= 4; at += 4) {
    sum = rotate(sum ^ *(const uint32_t *)at * PRIME_1, 23) * PRIME_2 + PRIME_3;
  }
  for (; at < end; at++) sum = rotate(sum ^ *at * PRIME_5, 11) * PRIME_1;
  sum = (sum ^ sum >> 33) * PRIME_2;
  sum = (sum ^ sum >> 29) * PRIME_3;
  return sum ^ sum >> 32;
}

uint64_t tq_chunk_count(void) {
  uint64_t hashes = tq_config.chunks.hashes.size / sizeof(uint64_t);
  return hashes ? 1 + hashes : 0;
}

struct tq_region tq_chunk(uint64_t index) {
  const struct tq_chunks *chunks = &tq_config.chunks;
  if (index == 0) return chunks->hashes;
  const struct tq_region *span = chunks->spans;
  uint64_t start = (index - 1) * chunks->bytes;
  for (; start >= span->size; span++) {
    start -= (span->size + chunks->bytes - 1) / chunks->bytes * chunks->bytes;
  }
  return (struct tq_region){span->offset + start, least(chunks->bytes, span->size - start)};
}

bool tq_chunk_is_sound(uint64_t index) {
  const uint8_t *ram = tq_board_ram();
  const uint64_t *hashes = (const uint64_t *)(ram + tq_config.chunks.hashes.offset);
  struct tq_region chunk = tq_chunk(index);
  uint64_t expected = index ? hashes[index - 1] : tq_config.chunks.hash_of_hashes;
  return hash(ram + chunk.offset, chunk.size) == expected;
}
