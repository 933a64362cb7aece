/* A byte-level BPE tokenizer, with no heap. `tvm-qwen export` writes its tables. */
#ifndef TQ_TOKENIZER_H
#define TQ_TOKENIZER_H

#include "tq_text.h"

#define TQ_NO_TOKEN UINT32_MAX
#define TQ_NO_ROOM SIZE_MAX

/* Words of work that are enough for any text of this size. Most texts need far fewer. */
#define TQ_ENCODE_WORDS(bytes) (24 * (bytes) + 8)

/* Writes the text's ids, with no BOS or the like, and returns how many there are; those past
 * `capacity` are only counted. Invalid UTF-8 reads as U+FFFD. Returns TQ_NO_ROOM if `work` is
 * too small. */
size_t tq_encode(struct tq_text text, uint32_t *ids, size_t capacity, uint32_t *work, size_t words);

/* The same for a user's text, in which the spelling of a special token is plain text too. */
size_t tq_encode_plain(struct tq_text text, uint32_t *ids, size_t capacity, uint32_t *work,
                       size_t words);

/* As tq_encode, with the ids that the tokenizer puts around a prompt, such as BOS. */
size_t tq_encode_prompt(struct tq_text text, uint32_t *ids, size_t capacity, uint32_t *work,
                        size_t words);

/* A token's bytes, which may be parts of characters: see tq_utf8_push. An unknown id has none. */
struct tq_text tq_spelling(uint32_t id);

/* A special token is no part of a decoded text. */
bool tq_is_special(uint32_t id);

/* The rest is for the tokenizer's own files. */

enum tq_pattern { TQ_PATTERN_GPT2, TQ_PATTERN_QWEN };

struct tq_added_token {
  uint32_t start, size; /* of its text, in tq_added_texts */
  uint32_t id;
  bool is_special;
  bool is_reserved;   /* it is special or marks a turn, so a user's text cannot name it */
  bool is_normalized; /* it is looked for after normalizing, and not before */
};

struct tq_merge {
  uint32_t right, rank, id;
};

struct tq_tokenizer {
  bool normalizes, splits_digits, splits_special_tokens;
  enum tq_pattern pattern;
  uint32_t id_count, added_count;
  uint32_t leading_count, trailing_count; /* of the ids that go around a prompt */
};
extern const struct tq_tokenizer tq_tokenizer;
extern const struct tq_added_token tq_added_tokens[]; /* the longest first */
extern const uint8_t tq_added_texts[];
extern const uint32_t tq_ids_around[];
extern const uint32_t tq_byte_ids[256];   /* TQ_NO_TOKEN for a byte that is dropped */
extern const uint32_t tq_first_merge[];   /* [id_count + 1]: where a left token's merges start */
extern const struct tq_merge tq_merges[]; /* by left token, then by right */
extern const uint32_t tq_first_byte[];    /* [id_count + 1]: where its spelling starts */
extern const uint8_t tq_spellings[];

/* The size of the word that starts a text, which is valid UTF-8 and not empty. */
size_t tq_word_size(struct tq_text text, enum tq_pattern pattern);

/* Merges a word's bytes, and returns the number of ids, which are left at the start of `work`. */
#define TQ_MERGE_WORDS(bytes) (6 * (bytes))
size_t tq_merge_word(struct tq_text word, uint32_t *work);

#endif
