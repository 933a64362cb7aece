/* This machine as a board: threads for harts, standard input and output for the serial line.
 *
 * usage: model.elf private|shared RAM_FILE */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "tq_board.h"
#include "tq_runtime.h"

#define PAGE_BYTES 4096
#define SPARE_STACK_BYTES (8 << 20) /* for libc and the sanitizers */

/* Linked in only under the address sanitizer. */
__attribute__((weak)) void __asan_poison_memory_region(const volatile void *start, size_t size);

static uint8_t *ram;
static sem_t doorbells[TQ_MAX_HARTS];

static void require(bool succeeded, const char *what) {
  if (succeeded) return;
  perror(what);
  _exit(1);
}

uint8_t *tq_board_ram(void) { return ram; }
uint32_t tq_board_hart_count(void) { return (uint32_t)tq_config.harts; }
void tq_board_ring(uint32_t hart) { sem_post(&doorbells[hart]); }
void tq_board_sleep(uint32_t hart) { sem_wait(&doorbells[hart]); }
void tq_board_write_byte(uint8_t byte) { require(write(STDOUT_FILENO, &byte, 1) == 1, "write"); }
uint64_t tq_board_instructions(void) { return 0; }
_Noreturn void tq_board_power_off(int status) { _exit(status); }

uint8_t tq_board_read_byte(void) {
  uint8_t byte;
  if (read(STDIN_FILENO, &byte, 1) != 1) tq_board_power_off(0);
  return byte;
}

bool tq_board_byte_waiting(void) {
  struct pollfd line = {.fd = STDIN_FILENO, .events = POLLIN};
  return poll(&line, 1, 0) > 0;
}

uint64_t tq_board_ticks(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

_Noreturn void tq_board_park(void) {
  for (;;) pause();
}

static void map_ram(const char *path, bool shared) {
  int file = open(path, shared ? O_RDWR : O_RDONLY);
  require(file >= 0, path);
  ram = mmap(NULL, (size_t)lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE,
             (shared ? MAP_SHARED : MAP_PRIVATE) | MAP_NORESERVE, file, 0);
  require(ram != MAP_FAILED, path);
  close(file);
}

/* The memory map leaves a page free after each arena, so the sanitizer can see an overrun. */
static void poison_after(struct tq_region arena) {
  if (!__asan_poison_memory_region) return;
  __asan_poison_memory_region(ram + arena.offset + arena.size, PAGE_BYTES);
}

static void *run_hart(void *number) { tq_boot((uint32_t)(uintptr_t)number); }

int main(int count, char **arguments) {
  if (count != 3) {
    fprintf(stderr, "usage: %s private|shared RAM_FILE\n", arguments[0]);
    return 2;
  }
  map_ram(arguments[2], strcmp(arguments[1], "shared") == 0);
  poison_after(tq_config.io);
  poison_after(tq_config.state);
  poison_after(tq_config.workspace);

  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 2 * tq_config.stack_stride + SPARE_STACK_BYTES);
  for (uint32_t hart = 0; hart < tq_config.harts; hart++) sem_init(&doorbells[hart], 0, 0);
  for (uintptr_t hart = 0; hart < tq_config.harts; hart++) {
    pthread_t thread;
    errno = pthread_create(&thread, &attributes, run_hart, (void *)hart);
    require(errno == 0, "pthread_create");
  }
  tq_board_park();
}
