/* The console's line on the standard streams. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "tq_board.h"
#include "tq_console.h"
#include "tq_hosted.h"

static atomic_bool interrupted;

static void interrupt(int number) { interrupted = number == SIGINT; }

bool tq_interrupted(void) { return interrupted; }
bool tq_line_echoes(void) { return isatty(STDIN_FILENO); }
void tq_poll_input(void) {}
void tq_write_byte(uint8_t byte) { tq_board_write_byte(byte); }

int tq_read_byte(void) {
  /* For someone who is typing, Ctrl-C stops an answer. Anywhere else it ends the program. */
  if (tq_line_echoes()) signal(SIGINT, interrupt);
  int byte = tq_hosted_read();
  interrupted = false;
  return byte < 0 ? TQ_NO_MORE_BYTES : byte;
}
