/* QEMU's `virt` machine. */
#ifndef BOARD_H
#define BOARD_H

#define BOARD_FINISHER 0x00100000
#define BOARD_CLINT 0x02000000

#endif
