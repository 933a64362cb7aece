/* Firmware for QEMU's virt with its own start-up code, and a timer interrupt that counts on gp, tp
 * and the stack below sp. It prints its figures, and then the output's bytes. */
#include "first.h"
#include "inputs.h"

#define UART (*(volatile uint8_t *)0x10000000)
#define EXIT (*(volatile uint32_t *)0x100000)
#define TIME (*(volatile uint64_t *)0x200BFF8)
#define ALARM (*(volatile uint64_t *)0x2004000)
#define WEIGHTS ((const void *)0x81000000)
#define GP 0x1234
#define TP 0x5678
#define UNTOUCHED 0xA5

_Alignas(16) uint8_t stack[1 << 18];
static volatile uint64_t interrupts, wrong_registers;

__asm__(
    ".section .text.start, \"ax\"\n"
    ".globl _start\n"
    "_start:\n"
    "  li gp, 0x1234\n"
    "  li tp, 0x5678\n"
    "  lla sp, stack + (1 << 18)\n"
    "  li t0, 1 << 13\n" /* the floating-point unit */
    "  csrs mstatus, t0\n"
    "  j start\n"
    ".text");

__attribute__((interrupt("machine"), aligned(4))) static void on_trap(void) {
  uint64_t gp, tp, sp;
  int64_t cause;
  __asm__ volatile("mv %0, gp; mv %1, tp; mv %2, sp; csrr %3, mcause"
                   : "=r"(gp), "=r"(tp), "=r"(sp), "=r"(cause));
  if (cause >= 0) EXIT = 1 << 16 | 0x3333;
  volatile uint64_t scribble[16];
  for (int i = 0; i < 16; i++) scribble[i] = -1;
  wrong_registers += gp != GP || tp != TP || sp % 16 || !scribble[0];
  interrupts++;
  ALARM = TIME + 7;
}

void *memset(void *to, int byte, size_t size) {
  while (size--) ((volatile uint8_t *)to)[size] = (uint8_t)byte;
  return to;
}

void *memcpy(void *to, const void *from, size_t size) {
  while (size--) ((volatile uint8_t *)to)[size] = ((const uint8_t *)from)[size];
  return to;
}

static void print_hex(uint64_t value, int digits) {
  while (digits--) UART = "0123456789abcdef"[value >> 4 * digits & 15];
}

static void print_line(uint64_t value) {
  print_hex(value, 16);
  UART = '\n';
}

void start(void) {
  static _Alignas(FIRST_ALIGNMENT) uint8_t room[FIRST_CONTEXT_SIZE];
  static _Alignas(FIRST_ALIGNMENT) uint8_t workspace[FIRST_WORKSPACE_SIZE];
  static float y[ROWS * WIDTH];
  const struct first_setup setup = {
      .context = {room, sizeof room},
      .weights = {WEIGHTS, FIRST_WEIGHTS_SIZE},
      .workspace = {workspace, sizeof workspace},
  };
  memset(stack, UNTOUCHED, sizeof stack - 1024);
  ALARM = 0;
  __asm__ volatile("csrw mtvec, %0; csrs mie, %1; csrsi mstatus, 8" ::"r"(on_trap), "r"(1 << 7));
  struct first_context *context;
  print_line(first_init(&context, &setup));
  print_line(first_forward(context, &(struct first_forward_tensors){(int64_t[ROWS]){99}, x, y}, 1));
  print_line(first_forward(context, &(struct first_forward_tensors){ids, x, y}, 1));
  __asm__ volatile("csrci mstatus, 8");

  size_t untouched = 0;
  while (stack[untouched] == UNTOUCHED) untouched++;
  print_line(interrupts);
  print_line(wrong_registers);
  print_line(sizeof stack - untouched > first_query().stack.size);
  for (size_t i = 0; i < sizeof y; i++) print_hex(((uint8_t *)y)[i], 2);
  EXIT = 0x5555;
  for (;;) continue;
}
