#include "tq_generator.h"

static const struct tq_decoder decoder = TQ_DECODER;

static void mark_seen(struct tq_generator *self) {
  for (uint32_t i = 0; i < TQ_SEEN_WORDS(TQ_VOCAB_SIZE); i++) self->seen[i] = 0;
  uint32_t first = self->length > TQ_PENALTY_WINDOW ? self->length - TQ_PENALTY_WINDOW : 0;
  for (uint32_t i = first; i < self->length; i++) {
    self->seen[self->ids[i] / 64] |= 1ull << self->ids[i] % 64;
  }
}

static bool accept(const struct tq_batch *batch, uint64_t sampling_ticks) {
  (void)sampling_ticks;
  if (batch->pick_count == 0) return false;
  struct tq_generator *self = batch->user;
  const struct tq_generation *how = self->how;
  uint32_t id = batch->tokens[0];
  self->cached = self->length;
  self->ids[self->length++] = id;
  if (self->length > TQ_PENALTY_WINDOW) mark_seen(self); /* the token loop only adds to it */
  for (uint32_t i = 0; i < how->end_id_count; i++) {
    if (id == how->end_ids[i]) self->finish = TQ_FINISH_END_ID;
  }
  if (!how->on_token || how->on_token(id, how->user)) return true;
  self->finish = TQ_FINISH_STOPPED;
  return false;
}

static bool is_sound(const uint32_t *prompt, uint32_t length) {
  if (length == 0 || length >= TQ_MAX_LENGTH) return false;
  for (uint32_t i = 0; i < length; i++) {
    if (prompt[i] >= TQ_VOCAB_SIZE) return false;
  }
  return true;
}

static uint32_t *tensor(const struct tq_generator *self, uint64_t offset) {
  return (uint32_t *)(self->loop.io + offset);
}

enum { OWN_SLOT, KEPT_SLOT };

/* Recurrent state cannot be rewound, so of the `shared` tokens only those count after which one of
 * the two slots stands. Returns how many they are, and plans a snapshot for the next prompt. */
static uint32_t resume(struct tq_generator *self, uint32_t shared, uint32_t length) {
  if (self->kept > shared) self->kept = 0;
  struct tq_slot_route route = {OWN_SLOT, KEPT_SLOT, 0, KEPT_SLOT, self->kept};
  if (shared == self->cached) route.resumed = OWN_SLOT, route.start = shared;
  /* Where it parts from the last prompt, the next may too. */
  uint32_t cut = shared - route.start >= TQ_BLOCK_TOKENS ? shared : length - 1;
  if (self->how->settled && self->how->settled < length) cut = self->how->settled;
  if (cut > route.start) self->kept = route.cut = cut;
  __builtin_memcpy(tensor(self, TQ_SLOT_TABLE), &route, sizeof route);
  return route.start;
}

static bool is_long(uint32_t length) { return length > TQ_ROPE_SWITCH; }

/* Makes ready to compute the ids, of which the cache holds the first `shared`. */
static void begin(struct tq_generator *self, uint32_t shared) {
  if (TQ_ROPE_SWITCH < TQ_MAX_LENGTH) tensor(self, TQ_LENGTHS)[0] = self->length;
  self->cached = TQ_IS_RECURRENT ? resume(self, shared, self->length) : shared;
}

/* The last token is always computed, for its logits. */
static void adopt(struct tq_generator *self, const uint32_t *prompt, uint32_t length) {
  uint32_t shared = 0;
  while (shared < self->cached && shared + 1 < length && self->ids[shared] == prompt[shared]) {
    shared++;
  }
  self->length = self->prompt_length = length;
  begin(self, is_long(self->cached) == is_long(length) ? shared : 0);
  self->reused = self->cached;
  for (uint32_t i = 0; i < length; i++) self->ids[i] = prompt[i];
  mark_seen(self);
  for (uint32_t block = 0; block < TQ_BLOCKS; block++) tensor(self, TQ_BLOCK_TABLE)[block] = block;
}

/* Makes the next tokens that are not cached the rows of a step, and returns how many they are. */
static uint32_t write_rows(struct tq_generator *self) {
  uint32_t rows = 0;
  for (; rows < TQ_CHUNK_ROWS && self->cached < self->length; rows++, self->cached++) {
    tensor(self, decoder.token_ids)[rows] = self->ids[self->cached];
    tensor(self, decoder.positions)[rows] = self->cached;
    tensor(self, decoder.sequences)[rows] = 0;
  }
  tensor(self, decoder.picks)[0] = rows - 1;
  return rows;
}

enum tq_finish tq_generator_run(struct tq_generator *self, const uint32_t *prompt, uint32_t length,
                                const struct tq_generation *how) {
  if (!is_sound(prompt, length)) return TQ_FINISH_REFUSED;
  self->how = how;
  adopt(self, prompt, length);
  uint64_t room = TQ_MAX_LENGTH - length;
  bool is_limited = how->max_new_tokens && how->max_new_tokens <= room;
  uint32_t end = is_limited ? length + how->max_new_tokens : TQ_MAX_LENGTH;
  enum tq_finish at_end = self->finish = is_limited ? TQ_FINISH_LENGTH : TQ_FINISH_CONTEXT;

  uint32_t token;
  struct tq_batch batch = {
      .decoder = &decoder,
      .sampling = how->sampling,
      .end_id_count = how->end_id_count,
      .seeds = &how->seed,
      .end_ids = how->end_ids,
      .seen = self->seen,
      .tokens = &token,
      .on_tokens = accept,
      .after_call = how->after_call,
      .user = self,
  };
  while (self->finish == at_end && self->length < end) {
    if (batch.pick_count) begin(self, 0); /* the answer has passed the switch */
    uint32_t rows = write_rows(self);
    batch.pick_count = self->cached == self->length;
    uint32_t stop = is_long(self->length) == is_long(end) ? end : TQ_ROPE_SWITCH + 1;
    if (!self->loop.run(self->loop.model, &batch, rows, stop - self->length)) {
      tq_generator_forget(self);
      return TQ_FINISH_FAULT;
    }
  }
  return self->finish;
}
