/* A BPE tokenizer of bytes or of characters, with no heap. `tvm-qwen export` writes its tables. */
#ifndef TQ_TOKENIZER_H
#define TQ_TOKENIZER_H

#include "tq_text.h"

#define TQ_NO_TOKEN UINT32_MAX
#define TQ_NO_ROOM SIZE_MAX

/* Words of work that are enough for any text of this size. Most texts need far fewer. */
#define TQ_ENCODE_WORDS(bytes) (24 * (bytes) + 64)

/* Writes the text's ids, with no BOS or the like, and returns how many there are; those past
 * `capacity` are only counted. Invalid UTF-8 reads as U+FFFD. Returns TQ_NO_ROOM if `work` is
 * too small. */
size_t tq_encode(struct tq_text text, uint32_t *ids, size_t capacity, uint32_t *work, size_t words);

/* The same for a user's text, in which the spelling of a special token is plain text too. */
size_t tq_encode_plain(struct tq_text text, uint32_t *ids, size_t capacity, uint32_t *work,
                       size_t words);

/* As tq_encode_plain, but a special token with TQ_FENCE on either side is that token. No UTF-8 has
 * this byte, so no valid message can. */
#define TQ_FENCE 0xFF
size_t tq_encode_fenced(struct tq_text text, uint32_t *ids, size_t capacity, uint32_t *work,
                        size_t words);

/* As tq_encode, with the ids that the tokenizer puts around a prompt, such as BOS. */
size_t tq_encode_prompt(struct tq_text text, uint32_t *ids, size_t capacity, uint32_t *work,
                        size_t words);

/* A token's bytes, which may be parts of characters: see tq_utf8_push. An unknown id has none. */
struct tq_text tq_spelling(uint32_t id);

/* The same for a text's first token, without any space that encoding puts before a text. */
struct tq_text tq_first_spelling(uint32_t id);

/* A special token is no part of a decoded text. */
bool tq_is_special(uint32_t id);

/* Joins tokens into characters, with U+FFFD where `tvm-qwen generate` has one. Start all but the
 * last two fields at zero. */
struct tq_detokenizer {
  struct tq_utf8_stream stream;
  bool is_spoilt; /* within a run of byte tokens that is not UTF-8 */
  size_t unsure;  /* the further bytes of each U+FFFD that ends the run, which damage would reach */
  void (*on_character)(uint32_t character, void *user);
  void *user;
};
void tq_detokenize(struct tq_detokenizer *text, uint32_t id);
void tq_detokenize_end(struct tq_detokenizer *text);

/* The rest is for the tokenizer's own files. */

/* Each step hands the pieces of its text to the next. `value` is a character, or a first state. */
struct tq_step {
  enum tq_step_kind {
    TQ_STEP_FIND_ADDED,
    TQ_STEP_FIND_NORMALIZED, /* the added tokens that are looked for after normalizing */
    TQ_STEP_NFC,
    TQ_STEP_MARK_SPACES, /* the character takes the place of each space */
    TQ_STEP_PREPEND,
    TQ_STEP_PREFIX,       /* prepends, unless the piece starts with the character */
    TQ_STEP_PREFIX_FIRST, /* does so only at the start of the whole text */
    TQ_STEP_SPLIT,        /* into matches, and what lies between them */
    TQ_STEP_KEEP_MATCHES,
    TQ_STEP_MERGE, /* the last */
  } kind;
  uint32_t value;
};

struct tq_added_token {
  uint32_t start, size; /* of its text, in tq_added_texts */
  uint32_t id;
  bool is_reserved; /* it is special or marks a turn, so a user's text cannot name it */
  bool is_special, is_normalized;
  bool strips_left, strips_right; /* it takes in the white space beside it */
};

/* A token of one byte if the tokenizer is byte-level, and otherwise of one character. */
struct tq_letter {
  uint32_t code, id;
};

struct tq_merge {
  uint32_t right, rank, id;
};

struct tq_tokenizer {
  bool is_byte_level, fuses_unknowns, splits_special_tokens, strips_first_space;
  uint32_t unknown_id; /* TQ_NO_TOKEN if what has no token is dropped */
  uint32_t id_count, added_count, letter_count, whole_word_count;
  uint32_t leading_count, trailing_count; /* of the ids that go around a prompt */
};
extern const struct tq_tokenizer tq_tokenizer;
extern const struct tq_step tq_steps[];
/* [state][kind of character, or the end]: twice the next state, plus 1 if a match ends before the
 * character. State 0 is the last. */
extern const uint16_t tq_moves[];
extern const struct tq_added_token tq_added_tokens[]; /* by text */
extern const uint8_t tq_added_texts[];
extern const uint32_t tq_ids_around[];
extern const uint32_t tq_whole_words[];     /* by spelling: the tokens that need no merging */
extern const struct tq_letter tq_letters[]; /* by code */
extern const uint32_t tq_byte_ids[256];     /* which spell other characters, or TQ_NO_TOKEN */
extern const uint32_t tq_first_merge[];     /* [id_count + 1]: where a left token's merges start */
extern const struct tq_merge tq_merges[];   /* by left token, then by right */
extern const uint32_t tq_first_byte[];      /* [id_count + 1]: where its spelling starts */
extern const uint8_t tq_spellings[];

/* The size of the match that starts a valid text, or 0. */
size_t tq_match(struct tq_text text, uint32_t state);

/* Returns the number of a word's ids, which are left at the start of `work`, or TQ_NO_ROOM. */
size_t tq_merge_word(struct tq_text word, uint32_t *work, size_t words);

#endif
