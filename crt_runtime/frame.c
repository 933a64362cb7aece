/* Framing. A flag stands at each end of a frame and nowhere else, so whatever a line has lost or
 * added, the next frame is found. */
#include "tq_board.h"
#include "tq_protocol.h"

enum { FLAG = 0x7E, ESCAPE = 0x7D, ESCAPED_BIT = 0x20 };
enum { KIND = 0, NUMBER = 1, PAYLOAD = 5, CRC_BYTES = 4 };

/* What consoles act on or rewrite: QEMU's Ctrl-A, Ctrl-C, LF, CR, XON and XOFF. */
#define CONSOLE_BYTES (1u << 0x01 | 1u << 0x03 | 1u << 0x0A | 1u << 0x0D | 1u << 0x11 | 1u << 0x13)

/* zlib's CRC-32, a bit at a time, which is still far quicker than a UART. */
static uint32_t crc32(uint32_t crc, const uint8_t *bytes, uint32_t count) {
  crc = ~crc;
  for (uint32_t i = 0; i < count; i++) {
    crc ^= bytes[i];
    for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0xEDB88320u : 0);
  }
  return ~crc;
}

static void write_escaped(const void *bytes, uint32_t count) {
  for (uint32_t i = 0; i < count; i++) {
    uint8_t byte = ((const uint8_t *)bytes)[i];
    if (byte == FLAG || byte == ESCAPE || (byte < 32 && CONSOLE_BYTES >> byte & 1)) {
      tq_board_write_byte(ESCAPE);
      byte ^= ESCAPED_BIT;
    }
    tq_board_write_byte(byte);
  }
}

void tq_write_frame(uint8_t kind, uint32_t number, const void *payload, uint16_t length) {
  uint8_t header[PAYLOAD] = {kind};
  __builtin_memcpy(header + NUMBER, &number, sizeof number);
  uint32_t crc = crc32(crc32(0, header, sizeof header), payload, length);
  tq_board_write_byte(FLAG);
  write_escaped(header, sizeof header);
  write_escaped(payload, length);
  write_escaped(&crc, sizeof crc);
  tq_board_write_byte(FLAG);
}

static bool decode(const uint8_t *bytes, uint32_t count, struct tq_frame *frame) {
  uint32_t crc;
  if (count < PAYLOAD + CRC_BYTES || count > PAYLOAD + TQ_MAX_PAYLOAD + CRC_BYTES) return false;
  __builtin_memcpy(&crc, bytes + count - CRC_BYTES, sizeof crc);
  if (crc != crc32(0, bytes, count - CRC_BYTES)) return false;
  frame->kind = bytes[KIND];
  frame->length = (uint16_t)(count - PAYLOAD - CRC_BYTES);
  __builtin_memcpy(&frame->number, bytes + NUMBER, sizeof frame->number);
  __builtin_memcpy(frame->payload, bytes + PAYLOAD, frame->length);
  return true;
}

enum tq_parsed tq_parse(struct tq_parser *parser, uint8_t byte, struct tq_frame *frame) {
  uint32_t count = parser->count;
  bool was_escaped = parser->is_escaped;
  parser->is_escaped = byte == ESCAPE;
  if (byte == FLAG) {
    parser->count = 0;
    if (count == 0) return TQ_PARSED_NOTHING;
    return decode(parser->bytes, count, frame) ? TQ_PARSED_FRAME : TQ_PARSED_DAMAGE;
  }
  if (byte == ESCAPE) return TQ_PARSED_NOTHING;
  if (count < sizeof parser->bytes) parser->bytes[count] = was_escaped ? byte ^ ESCAPED_BIT : byte;
  if (count <= sizeof parser->bytes) parser->count++; /* one past the end marks it as too long */
  return TQ_PARSED_NOTHING;
}
