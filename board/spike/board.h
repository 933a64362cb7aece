/* Spike, and QEMU's machine of that name. With no PLIC, input is polled. */
#ifndef BOARD_H
#define BOARD_H

#define BOARD_CLINT 0x02000000

#endif
