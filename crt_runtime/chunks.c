#include "tq_chunks.h"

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

uint64_t tq_chunk_count(const struct tq_chunks *chunks) {
  uint64_t hashes = chunks->hashes.size / sizeof(uint64_t);
  return hashes ? 1 + hashes : 0;
}

struct tq_region tq_chunk(const struct tq_chunks *chunks, uint64_t index) {
  if (index == 0) return chunks->hashes;
  const struct tq_region *span = chunks->spans;
  uint64_t start = (index - 1) * chunks->bytes;
  for (; start >= span->size; span++) {
    start -= (span->size + chunks->bytes - 1) / chunks->bytes * chunks->bytes;
  }
  uint64_t rest = span->size - start;
  return (struct tq_region){span->offset + start, rest < chunks->bytes ? rest : chunks->bytes};
}

bool tq_chunk_is_sound(const struct tq_chunks *chunks, const uint8_t *base, uint64_t index) {
  const uint64_t *hashes = (const uint64_t *)(base + chunks->hashes.offset);
  struct tq_region chunk = tq_chunk(chunks, index);
  uint64_t expected = index ? hashes[index - 1] : chunks->hash_of_hashes;
  return hash(base + chunk.offset, chunk.size) == expected;
}
