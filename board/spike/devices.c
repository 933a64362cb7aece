/* HTIF: the console and the exit, through two words of memory that the simulator watches. */
#include "riscv64.h"
#include "tq_board.h"

/* The simulator finds these by name. QEMU makes them a device, which slows the page they are on. */
__asm__(
    ".pushsection .data.htif, \"aw\"\n"
    ".globl tohost, fromhost\n"
    ".balign 4096\n"
    "tohost: .dword 0\n"
    "fromhost: .dword 0\n"
    ".size tohost, 8\n"
    ".size fromhost, 8\n"
    ".balign 4096\n"
    ".popsection");
extern volatile uint64_t tohost, fromhost;

/* A device and its command, in the top 16 bits of a request and of its reply. */
enum { COMMAND_SHIFT = 48, EXIT = 0x0000, READ = 0x0100, WRITE = 0x0101 };
/* Asks for the next byte, under paced_input in board.toml. No frame holds one. */
enum { XON = 0x11 };

static bool is_paced, has_asked, has_byte;
/* Spike serves a request later, and queues its replies. QEMU serves it at once, and overwrites. */
static bool host_queues;
static uint8_t received;

static void request(uint64_t command, uint64_t payload) {
  while (tohost) continue;
  tohost = command << COMMAND_SHIFT | payload;
  if (tohost) host_queues = true;
}

/* In QEMU a reply to WRITE takes the place of an unread byte, so this goes before each. */
static void take_reply(void) {
  uint64_t reply = fromhost;
  if (!reply || reply != fromhost) return; /* QEMU reads it in halves */
  if (reply >> COMMAND_SHIFT == WRITE) {
    if (host_queues) fromhost = 0; /* in QEMU that could wipe a byte that has just come */
  } else if (!has_byte) {
    received = (uint8_t)reply;
    has_byte = true;
    has_asked = false;
    fromhost = 0;
  }
}

void tq_board_write_byte(uint8_t byte) {
  take_reply();
  request(WRITE, byte);
}

void uart_start(void) {}

void tq_board_buffer_input(void) { is_paced = true; }

bool tq_board_byte_waiting(void) {
  if (!has_byte && !has_asked) {
    request(READ, 0);
    has_asked = true;
  }
  take_reply();
  return has_byte;
}

uint8_t tq_board_read_byte(void) {
  wait_for_uart();
  uint8_t byte = received;
  has_byte = false;
  if (is_paced) tq_board_write_byte(XON);
  return byte;
}

_Noreturn void tq_board_power_off(int status) {
  request(EXIT, (uint64_t)(uint32_t)status << 1 | 1);
  tq_board_park();
}
