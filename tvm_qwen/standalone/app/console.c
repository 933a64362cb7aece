#include "tq_console.h"

enum { CTRL_D = 4, BACKSPACE = 8, DELETE = 127, BYTE_ORDER_MARK = 0xFEFF };

void tq_print(const char *text) {
  while (*text) tq_write_byte((uint8_t)*text++);
}

void tq_print_number(int64_t number) {
  if (number < 0) tq_print("-");
  uint64_t magnitude = number < 0 ? -(uint64_t)number : (uint64_t)number;
  if (magnitude >= 10) tq_print_number((int64_t)(magnitude / 10));
  tq_write_byte((uint8_t)('0' + magnitude % 10));
}

/* The hexadecimal digits that spell out a control character, or 0 for any other. */
static int escape_digits(uint32_t c) {
  if ((c < ' ' && c != '\t' && c != '\n') || (c >= 0x7F && c <= 0x9F)) return 2;
  return (c >= 0x202A && c <= 0x202E) || (c >= 0x2066 && c <= 0x2069) ? 4 : 0;
}

void tq_show(uint32_t character) {
  if (character == '\r') { /* as the host spells it */
    tq_print("\\r");
    return;
  }
  int digits = escape_digits(character);
  if (digits) {
    tq_print(digits == 2 ? "\\x" : "\\u");
    while (digits--) tq_write_byte((uint8_t)"0123456789abcdef"[character >> 4 * digits & 15]);
    return;
  }
  uint8_t bytes[4];
  size_t size = tq_write_character(character, bytes);
  for (size_t i = 0; i < size; i++) tq_write_byte(bytes[i]);
}

/* The columns that tq_show takes, as near as a few ranges can say. */
static int columns_of(uint32_t c) {
  if (c == '\r') return 2;
  if (escape_digits(c)) return 2 + escape_digits(c);
  if (tq_run_of(c)->combining_class) return 0;
  bool is_wide = (c >= 0x2E80 && c <= 0xA4CF) || (c >= 0xAC00 && c <= 0xD7A3) ||
                 (c >= 0xF900 && c <= 0xFAFF) || (c >= 0xFF01 && c <= 0xFF60) ||
                 (c >= 0x1F300 && c <= 0x3FFFF);
  return is_wide ? 2 : 1;
}

struct line {
  uint8_t *bytes;
  size_t size, capacity;
  size_t excess; /* characters that found no room */
  bool is_shown;
};

static void add(struct line *line, uint32_t character) {
  if (character == BYTE_ORDER_MARK && line->size == 0) return;
  if (line->excess || line->size + 4 > line->capacity) {
    line->excess++;
    return;
  }
  line->size += tq_write_character(character, line->bytes + line->size);
  if (line->is_shown) tq_show(character);
}

static void erase(struct line *line) {
  if (line->excess) {
    line->excess--;
  } else if (line->size) {
    const struct tq_text text = {line->bytes, line->size};
    do line->size--;
    while ((line->bytes[line->size] & 0xC0) == 0x80);
    size_t at = line->size;
    int columns = line->is_shown ? columns_of(tq_read_character(text, &at)) : 0;
    while (columns--) tq_print("\b \b");
  }
}

enum tq_line_status tq_read_line(uint8_t *bytes, size_t capacity, size_t *size) {
  static int last;
  struct line line = {.bytes = bytes, .capacity = capacity, .is_shown = !tq_line_echoes()};
  struct tq_utf8_stream stream = {0};
  for (;;) {
    int before = last, byte = last = tq_read_byte();
    if (byte == '\n' && before == '\r') continue;
    if ((byte == CTRL_D || byte == TQ_NO_MORE_BYTES) && line.size == 0) return TQ_LINE_END_OF_INPUT;
    if (byte == '\n' || byte == '\r' || byte == TQ_NO_MORE_BYTES) break;
    if (byte == BACKSPACE || byte == DELETE) {
      if (!tq_utf8_end(&stream)) erase(&line);
    } else if (byte != TQ_CTRL_C && byte != CTRL_D) {
      uint32_t characters[2];
      size_t count = tq_utf8_push(&stream, (uint8_t)byte, characters);
      for (size_t i = 0; i < count; i++) add(&line, characters[i]);
    }
  }
  if (tq_utf8_end(&stream)) add(&line, TQ_REPLACEMENT);
  if (line.is_shown) tq_print("\n");
  *size = line.size;
  return line.excess ? TQ_LINE_TOO_LONG : TQ_LINE_READ;
}
