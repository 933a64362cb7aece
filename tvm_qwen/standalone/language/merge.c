/* Byte-pair merging: the pair of the lowest rank first, and the leftmost among equals.
 * A tournament tree finds that pair, so a word of n bytes takes n log n steps. */
#include "tq_tokenizer.h"

#define NONE UINT32_MAX
#define WORDS_A_SYMBOL 6

/* The symbols form a linked list. Each is named by its first place in the word. */
struct word {
  uint32_t count;
  uint32_t *ids, *next, *previous;
  uint32_t *ranks;   /* of the merge with the next symbol, or NONE */
  uint32_t *winners; /* [2 * count]: the best symbol under each node. Node 1 is the root */
};

static const struct tq_merge *merge_at(const struct word *word, uint32_t symbol) {
  if (word->next[symbol] == NONE) return NULL;
  uint32_t left = word->ids[symbol], right = word->ids[word->next[symbol]];
  uint32_t low = tq_first_merge[left], high = tq_first_merge[left + 1];
  while (low < high) {
    uint32_t middle = (low + high) / 2;
    const struct tq_merge *merge = &tq_merges[middle];
    if (merge->right == right) return merge;
    if (merge->right < right) low = middle + 1;
    else high = middle;
  }
  return NULL;
}

static uint32_t rank_at(const struct word *word, uint32_t symbol) {
  const struct tq_merge *merge = merge_at(word, symbol);
  return merge ? merge->rank : NONE;
}

static void play(const struct word *word, uint32_t node) {
  uint32_t a = word->winners[2 * node], b = word->winners[2 * node + 1];
  bool a_wins = word->ranks[a] != word->ranks[b] ? word->ranks[a] < word->ranks[b] : a < b;
  word->winners[node] = a_wins ? a : b;
}

static void set_rank(const struct word *word, uint32_t symbol, uint32_t rank) {
  word->ranks[symbol] = rank;
  for (uint32_t node = (word->count + symbol) / 2; node; node /= 2) play(word, node);
}

static void join(const struct word *word, uint32_t symbol) {
  uint32_t gone = word->next[symbol], after = word->next[gone], before = word->previous[symbol];
  word->ids[symbol] = merge_at(word, symbol)->id;
  word->next[symbol] = after;
  if (after != NONE) word->previous[after] = symbol;
  set_rank(word, gone, NONE);
  set_rank(word, symbol, rank_at(word, symbol));
  if (before != NONE) set_rank(word, before, rank_at(word, before));
}

static uint32_t whole_word_id(struct tq_text text) {
  for (size_t low = 0, high = tq_tokenizer.whole_word_count; low < high;) {
    size_t middle = (low + high) / 2;
    int order = tq_compare(tq_spelling(tq_whole_words[middle]), text);
    if (order == 0) return tq_whole_words[middle];
    if (order < 0) low = middle + 1;
    else high = middle;
  }
  return TQ_NO_TOKEN;
}

static uint32_t letter_id(uint32_t code) {
  size_t low = 0, high = tq_tokenizer.letter_count;
  while (high - low > 1) {
    size_t middle = (low + high) / 2;
    *(tq_letters[middle].code <= code ? &low : &high) = middle;
  }
  return high && tq_letters[low].code == code ? tq_letters[low].id : TQ_NO_TOKEN;
}

static bool has_byte_ids(struct tq_text text) {
  while (text.size && tq_byte_ids[text.bytes[text.size - 1]] != TQ_NO_TOKEN) text.size--;
  return !text.size;
}

/* The symbols before any merge, which are no more than the bytes. As in Hugging Face's tokenizers,
 * an unknown one waits for the next letter, so bytes may overtake it. */
static uint32_t spell(struct tq_text text, uint32_t *ids) {
  uint32_t count = 0;
  bool owes_unknown = false;
  for (size_t at = 0, end = 0; at < text.size; at = end) {
    uint32_t code = tq_tokenizer.is_byte_level ? text.bytes[end++] : tq_read_character(text, &end);
    uint32_t id = letter_id(code);
    if (id != TQ_NO_TOKEN) {
      if (owes_unknown) ids[count++] = tq_tokenizer.unknown_id;
      owes_unknown = false;
      ids[count++] = id;
    } else if (has_byte_ids(tq_slice(text, at, end))) {
      while (at < end) ids[count++] = tq_byte_ids[text.bytes[at++]];
    } else {
      if (owes_unknown && !tq_tokenizer.fuses_unknowns) ids[count++] = tq_tokenizer.unknown_id;
      owes_unknown = tq_tokenizer.unknown_id != TQ_NO_TOKEN;
    }
  }
  if (owes_unknown) ids[count++] = tq_tokenizer.unknown_id;
  return count;
}

size_t tq_merge_word(struct tq_text text, uint32_t *work, size_t words) {
  if (words < text.size) return TQ_NO_ROOM;
  if ((work[0] = whole_word_id(text)) != TQ_NO_TOKEN) return 1;
  uint32_t n = spell(text, work);
  if (words / WORDS_A_SYMBOL < n) return TQ_NO_ROOM;
  if (n <= 1) return n;

  const struct word word = {n, work, work + n, work + 2 * n, work + 3 * n, work + 4 * n};
  for (uint32_t symbol = 0; symbol < n; symbol++) {
    word.next[symbol] = symbol + 1 < n ? symbol + 1 : NONE;
    word.previous[symbol] = symbol ? symbol - 1 : NONE;
    word.ranks[symbol] = rank_at(&word, symbol);
    word.winners[n + symbol] = symbol;
  }
  for (uint32_t node = n - 1; node; node--) play(&word, node);
  while (word.ranks[word.winners[1]] != NONE) join(&word, word.winners[1]);

  size_t count = 0;
  for (uint32_t symbol = 0; symbol != NONE; symbol = word.next[symbol]) work[count++] = work[symbol];
  return count;
}
