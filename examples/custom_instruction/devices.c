/* The 16550 UART, and the device that ends QEMU. */
#include "board.h"
#include "riscv64.h"
#include "tq_board.h"

#define UART(offset) MMIO(uint8_t, BOARD_UART + (offset))
enum { DATA = 0, INTERRUPTS = 1, FIFO_CONTROL = 2, LINE_CONTROL = 3, LINE_STATUS = 5 };
enum { DIVISOR_LOW = 0, DIVISOR_HIGH = 1 };
enum { ON_RECEIVE = 0x01 };
enum { FIFO_ON = 0x01, INTERRUPT_AT_14_BYTES = 0xC0 };
enum { EIGHT_BITS = 0x03, SHOW_DIVISOR = 0x80 };
enum { RECEIVED = 0x01, CAN_SEND = 0x20 };

enum { FINISHER_FAIL = 0x3333, FINISHER_PASS = 0x5555 };

void uart_start(void) {
  /* The highest rate, because a part-filled FIFO interrupts only after four bytes' time. */
  UART(LINE_CONTROL) = SHOW_DIVISOR;
  UART(DIVISOR_LOW) = 1;
  UART(DIVISOR_HIGH) = 0;
  UART(LINE_CONTROL) = EIGHT_BITS;
  UART(INTERRUPTS) = ON_RECEIVE;
}

/* Not in uart_start, because turning the FIFO on empties the receiver. */
void tq_board_buffer_input(void) { UART(FIFO_CONTROL) = FIFO_ON | INTERRUPT_AT_14_BYTES; }

bool tq_board_byte_waiting(void) { return UART(LINE_STATUS) & RECEIVED; }

uint8_t tq_board_read_byte(void) {
  wait_for_uart();
  return UART(DATA);
}

void tq_board_write_byte(uint8_t byte) {
  while (!(UART(LINE_STATUS) & CAN_SEND)) continue;
  UART(DATA) = byte;
}

_Noreturn void tq_board_power_off(int status) {
  MMIO(uint32_t, BOARD_FINISHER) = status ? (uint32_t)status << 16 | FINISHER_FAIL : FINISHER_PASS;
  tq_board_park();
}
