/* How a program starts under an operating system. One that has its own `main` calls this. */
#ifndef TQ_HOSTED_H
#define TQ_HOSTED_H

#include <stdbool.h>
#include <stdint.h>

/* Keeps a function to the instructions that every RV64 Linux machine has. */
#if defined(__riscv) && (__clang_major__ >= 18 || __GNUC__ >= 14)
#define TQ_ON_ANY_CORE __attribute__((target("arch=rv64g")))
#else
#define TQ_ON_ANY_CORE
#endif

struct tq_hosted_options {
  /* weights.bin, whole or up to the end of its weights. Null leaves RAM empty. */
  const char *weights;
  /* Stores reach the file, as the runner needs. */
  bool is_shared;
  /* Up to TQ_MAX_HARTS. 0 is one for each core that the process may use. */
  uint32_t threads;
};

/* Maps the weights, starts the threads, and exits with the result of tq_main. */
_Noreturn void tq_hosted_boot(struct tq_hosted_options options);

/* The next byte of the standard input, or -1 at its end, where tq_board_read_byte would exit. */
int tq_hosted_read(void);

/* Prints one line after the program's name, and exits with status 1. */
_Noreturn void tq_hosted_stop(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
