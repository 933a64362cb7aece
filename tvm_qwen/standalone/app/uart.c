/* The console's line on a UART, which has no end and no echo of its own. */
#include "settings.h"
#include "tq_board.h"
#include "tq_console.h"

static struct {
  uint8_t bytes[CHAT_TEXT_BYTES];
  size_t written, read;
} queue;
static bool interrupted;

/* When the queue is full the rest stays on the line, where flow control may hold it. */
void tq_poll_input(void) {
  while (CHAT_POLLS_INPUT && queue.written - queue.read < sizeof queue.bytes &&
         tq_board_byte_waiting()) {
    uint8_t byte = tq_board_read_byte();
    if (byte == TQ_CTRL_C) interrupted = true;
    else queue.bytes[queue.written++ % sizeof queue.bytes] = byte;
  }
}

bool tq_interrupted(void) { return interrupted; }
bool tq_line_echoes(void) { return false; }

int tq_read_byte(void) {
  interrupted = false;
  if (queue.read == queue.written) return tq_board_read_byte();
  return queue.bytes[queue.read++ % sizeof queue.bytes];
}

void tq_write_byte(uint8_t byte) {
  if (byte == '\n' && CHAT_WRITES_CRLF) tq_board_write_byte('\r');
  tq_board_write_byte(byte);
  tq_poll_input();
}
