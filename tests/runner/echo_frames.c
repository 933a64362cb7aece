/* Writes back each sound frame of its standard input, by crt_runtime/frame.c. */
#include <stdio.h>
#include <stdlib.h>

#include "tq_board.h"
#include "tq_protocol.h"

void tq_board_write_byte(uint8_t byte) { putchar(byte); }

int main(void) {
  static struct tq_parser parser;
  static struct tq_frame frame;
  for (int byte; (byte = getchar()) != EOF;) {
    if (tq_parse(&parser, (uint8_t)byte, &frame) == TQ_PARSED_FRAME) {
      tq_write_frame(frame.kind, frame.number, frame.payload, frame.length);
    }
  }
  return 0;
}
