/* Sampling with no sort and no floating point in any loop over the vocabulary, because an emulated
 * float instruction costs as much as fifty integer ones.
 *
 * Logits are compared by integer keys. One pass notes the highest key in each group of neighbours,
 * which lets later passes skip most groups. Top-k and top-p each come down to the lowest key to
 * keep, which a radix search finds. The size of a group changes no token. */
#include "tq_sampler.h"

#include <float.h>
#include <stdbool.h>
#include <stddef.h>

#include "tq_vector.h"

#define OCTAVES 40  /* the best token weighs 2^OCTAVES, and one that weighs under 1 is dropped */
#define FRACTION 24 /* bits after the point, in a number of octaves */
#define LOG2_E 1.4426950408889634

struct row {
  const float *logits;
  uint32_t count;
  uint32_t group_size;
  uint32_t groups;
  const float *peaks; /* of each group */
  int32_t top;        /* the highest key */
  uint64_t *buckets;
};

/* Turns a logit into octaves: the base-2 logarithm of its weight, plus a constant. */
struct scale {
  uint64_t mantissa;
  int shift;
  int64_t top; /* the octaves of the best logit */
};

/* The tokens whose key is above `key`, and so many of those that equal it. */
struct cut {
  int32_t key;
  uint64_t ties;
  uint64_t total; /* what they weigh together */
};

static uint32_t bits_of(float value) {
  uint32_t bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits;
}

/* Ordered as the floats are, with both zeros at 0. */
static int32_t key_of(float value) {
  int32_t bits = (int32_t)bits_of(value), sign = bits >> 31;
  return ((bits & INT32_MAX) ^ sign) - sign;
}

static float value_of(int32_t key) {
  uint32_t bits = key < 0 ? 0x80000000u | (uint32_t)-key : (uint32_t)key;
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

static uint32_t group_end(const struct row *row, uint32_t group) {
  uint32_t end = (group + 1) * row->group_size;
  return end < row->count ? end : row->count;
}

#ifdef TQ_VLEN
#define LANES (TQ_VLEN / 16)

static int32_t highest_key(const float *logit, const float *end) {
  float peak = *logit;
  for (size_t vl; logit < end; logit += vl) {
    vl = __riscv_vsetvl_e32m2((size_t)(end - logit));
    peak = tq_larger_fold(peak, __riscv_vle32_v_f32m2(logit, vl), vl);
  }
  return key_of(peak);
}

/* The first group from this one on with a key of `low` or more, or else the number of groups. */
static inline uint32_t next_group(const struct row *row, uint32_t group, int32_t low) {
  if (group < row->groups && key_of(row->peaks[group]) >= low) return group;
  for (size_t vl; group < row->groups; group += vl) {
    vl = __riscv_vsetvl_e32m2(row->groups - group);
    vfloat32m2_t peaks = __riscv_vle32_v_f32m2(row->peaks + group, vl);
    long lane = __riscv_vfirst(__riscv_vmnot(__riscv_vmflt(peaks, value_of(low), vl), vl), vl);
    if (lane >= 0) return group + (uint32_t)lane;
  }
  return group;
}
#else
#define LANES 1

static int32_t highest_key(const float *logit, const float *end) {
  int32_t peak = INT32_MIN;
  for (; logit < end; logit++) {
    if (key_of(*logit) > peak) peak = key_of(*logit);
  }
  return peak;
}

static inline uint32_t next_group(const struct row *row, uint32_t group, int32_t low) {
  while (group < row->groups && key_of(row->peaks[group]) < low) group++;
  return group;
}
#endif

static struct row survey(struct tq_sampler *sampler, const float *logits, uint32_t count) {
  float *peaks = sampler->peaks;
  uint32_t group_size =
      (count + TQ_SAMPLER_GROUPS * LANES - 1) / (TQ_SAMPLER_GROUPS * LANES) * LANES;
  uint32_t groups = (count + group_size - 1) / group_size;
  struct row row = {logits, count, group_size, groups, peaks, INT32_MIN, sampler->buckets};
  for (uint32_t group = 0; group < groups; group++) {
    int32_t peak = highest_key(logits + group * group_size, logits + group_end(&row, group));
    peaks[group] = value_of(peak);
    if (peak > row.top) row.top = peak;
  }
  return row;
}

/* Runs its body with the `id` and `key` of each token whose key is `low` or more, by id. */
#define FOR_EACH_TOKEN(row, low, id, key)                                                    \
  for (uint32_t group = 0; (group = next_group(row, group, low)) < (row)->groups; group++)   \
    for (size_t id = group * (row)->group_size, end = group_end(row, group); id < end; id++) \
      for (int32_t key = key_of((row)->logits[id]), once = key >= (low); once; once = 0)

static inline int64_t octaves_of(struct scale scale, int32_t key) {
  int64_t sign = key >> 31, magnitude = (key ^ sign) - sign;
  int shift = scale.shift - (int)(magnitude >> 23);
  uint64_t product = (uint64_t)((magnitude & 0x7FFFFF) | 0x800000) * scale.mantissa;
  return ((int64_t)(product >> (shift < 63 ? shift : 63)) ^ sign) - sign;
}

/* The scale for a temperature. `*low` becomes the lowest key that may have any weight. */
static struct scale scale_for(float temperature, int32_t top, int32_t *low) {
  double best = value_of(top), factor = LOG2_E / temperature;
  /* At these bounds the runner-up already weighs nothing, and within them nothing overflows. */
  if (factor > 0x1p100) factor = 0x1p100;
  if (factor * __builtin_fabs(best) > 0x1p31) factor = 0x1p31 / __builtin_fabs(best);
  double lowest = best - OCTAVES / factor;
  *low = key_of(lowest > -FLT_MAX ? (float)lowest : -FLT_MAX);

  uint64_t bits;
  __builtin_memcpy(&bits, &factor, sizeof bits);
  /* factor = mantissa * 2^(its exponent - 1023 - 37); a logit = 24 bits * 2^(its exponent - 150) */
  struct scale scale = {
      .mantissa = (bits << 11 | 1ull << 63) >> 26,
      .shift = 1023 + 37 + 150 - FRACTION - (int)(bits >> 52),
  };
  scale.top = octaves_of(scale, top);
  return scale;
}

/* 2^OCTAVES * exp((logit - best) / temperature), to 5 parts in a million. */
static inline uint64_t weight_of(struct scale scale, int32_t key) {
  int64_t below = scale.top - octaves_of(scale, key);
  int64_t whole = below >> FRACTION, x = below & ((1 << FRACTION) - 1);
  int64_t power = 7335756; /* 2^-x for x in [0, 1), with 30 bits after the point */
  power = (power * x >> FRACTION) - 57148495;
  power = (power * x >> FRACTION) + 257114780;
  power = (power * x >> FRACTION) - 744171350;
  power = (power * x >> FRACTION) + (1 << 30);
  return (uint64_t)power << (OCTAVES - 30) >> (whole < 63 ? whole : 63);
}

/* The fewest of the best tokens, with keys from `low` up, that weigh `least` and `share` of all.
 * Without a scale each weighs 1. If there is too little, all are kept. */
static inline __attribute__((always_inline)) struct cut find_cut(
    const struct row *row, int32_t low, const struct scale *scale, uint64_t least, double share) {
  uint64_t *restrict buckets = row->buckets;
  int32_t high = row->top;
  uint64_t above = 0; /* the weight of the keys over `high` */
  for (bool first = true;; first = false) {
    uint32_t span = (uint32_t)high - (uint32_t)low;
    int shift = 0;
    while (span >> shift >= TQ_SAMPLER_BUCKETS) shift++;
    uint32_t last = span >> shift;
    for (uint32_t bucket = 0; bucket <= last; bucket++) buckets[bucket] = 0;
    FOR_EACH_TOKEN(row, low, id, key) {
      if (key > high) continue;
      buckets[((uint32_t)high - (uint32_t)key) >> shift] += scale ? weight_of(*scale, key) : 1;
    }

    if (first) {
      uint64_t total = 0;
      for (uint32_t bucket = 0; bucket <= last; bucket++) total += buckets[bucket];
      if (share * (double)total > (double)least) least = (uint64_t)(share * (double)total);
      if (least >= total) return (struct cut){low, UINT64_MAX, total};
    }
    uint32_t bucket = 0;
    while (above + buckets[bucket] < least) above += buckets[bucket++];
    high = (int32_t)((uint32_t)high - (bucket << shift));
    if (bucket < last) low = high - (int32_t)((1u << shift) - 1);
    if (shift == 0) break;
  }
  uint64_t weight = scale ? weight_of(*scale, high) : 1;
  uint64_t ties = (least - above + weight - 1) / weight;
  return (struct cut){high, ties, above + ties * weight};
}

static int32_t kth_key(const struct row *row, int32_t low, uint32_t k) {
  return find_cut(row, low, NULL, k, 0).key;
}

static uint32_t best_token(const struct row *row) {
  FOR_EACH_TOKEN(row, row->top, id, key) return (uint32_t)id;
  __builtin_unreachable();
}

uint32_t tq_sample(struct tq_sampler *sampler, const float *logits, uint32_t count,
                   const struct tq_sampling *sampling, uint64_t random) {
  const struct row row = survey(sampler, logits, count);
  if (sampling->temperature == 0) return best_token(&row);

  int32_t low;
  const struct scale scale = scale_for(sampling->temperature, row.top, &low);
  if (sampling->top_k) {
    /* The k best tokens lie in the k best groups. All that tie with the last one stay. */
    const struct row peaks = {row.peaks, row.groups, 1,          row.groups,
                              row.peaks, row.top,    row.buckets};
    low = kth_key(&row, kth_key(&peaks, low, sampling->top_k), sampling->top_k);
  }
  uint64_t least = sampling->top_p < 1 ? 1 : UINT64_MAX;
  struct cut cut = find_cut(&row, low, &scale, least, sampling->top_p);

  uint64_t point = (uint64_t)((unsigned __int128)random * cut.total >> 64);
  FOR_EACH_TOKEN(&row, cut.key, id, key) {
    if (key == cut.key) {
      if (cut.ties == 0) continue;
      cut.ties--;
    }
    uint64_t weight = weight_of(scale, key);
    if (point < weight) return (uint32_t)id;
    point -= weight;
  }
  __builtin_unreachable(); /* the weights are integers, so they add up to cut.total exactly */
}

void tq_penalize(float *logits, uint32_t count, const uint64_t *seen, float penalty) {
  for (uint32_t first = 0; first < count; first += 64) {
    uint32_t id = first;
    for (uint64_t bits = seen[first / 64]; bits && id < count; bits >>= 1, id++) {
      if (!(bits & 1)) continue;
      float logit = logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty;
      logits[id] = logit > FLT_MAX ? FLT_MAX : logit < -FLT_MAX ? -FLT_MAX : logit;
    }
  }
}

/* SplitMix64. The seed is mixed first, so that nearby seeds do not share a shifted stream. */
static uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
  x = (x ^ x >> 27) * 0x94D049BB133111EBu;
  return x ^ x >> 31;
}

uint64_t tq_random(uint64_t seed, uint32_t position) {
  return mix(mix(seed) + (position + 1ull) * 0x9E3779B97F4A7C15u);
}
