/* QEMU's `virt` machine, with one more instruction. */
#ifndef BOARD_H
#define BOARD_H

#define BOARD_FINISHER 0x00100000
#define BOARD_CLINT 0x02000000
#define BOARD_PLIC 0x0C000000
#define BOARD_UART 0x10000000
#define BOARD_UART_INTERRUPT 10
#define BOARD_LEAD_PLIC_CONTEXT 0

/* Has start.S hand illegal instructions to emulate.c. Remove it once the hardware has dot4. */
#define BOARD_EMULATES_INSTRUCTIONS

#endif
