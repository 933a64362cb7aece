/* A process as a board: threads for harts, standard input and output for the serial line.
 *
 * usage: model.elf [[private|shared] WEIGHTS] */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "tq_board.h"
#include "tq_hosted.h"
#include "tq_ram.h"
#include "tq_runtime.h"

#define PAGE_BYTES 4096
#define AWAKE_NANOSECONDS 500000
#define SPARE_STACK_BYTES (8 << 20) /* for libc, signal handlers and the sanitizers */

/* Linked in only under the address sanitizer. */
__attribute__((weak)) void __asan_poison_memory_region(const volatile void *start, size_t size);

static uint8_t *ram;
static uint32_t threads;
static cpu_set_t cores;
static bool has_core_each;
static sem_t doorbells[TQ_MAX_HARTS];
static struct {
  uint8_t bytes[PAGE_BYTES];
  ssize_t next, count;
} input;

static void require(bool succeeded, const char *what) {
  if (!succeeded) tq_hosted_stop("%s: %s", what, strerror(errno));
}

uint8_t *tq_board_ram(void) { return ram; }
uint32_t tq_board_hart_count(void) { return 0; }
uint32_t tq_hart_count(void) { return threads; }
void tq_board_ring(uint32_t hart) { sem_post(&doorbells[hart]); }
__attribute__((weak)) uint64_t tq_board_instructions(void) { return 0; }
_Noreturn void tq_board_power_off(int status) { _exit(status); }

static bool is_ready(int stream, short event, int milliseconds) {
  return poll(&(struct pollfd){.fd = stream, .events = event}, 1, milliseconds) > 0;
}

/* After a failure. A signal is none, and nor is a stream that someone has made non-blocking. */
static bool may_retry(int stream, short event) {
  if (errno != EAGAIN) return errno == EINTR;
  is_ready(stream, event, -1);
  return true;
}

void tq_board_write_byte(uint8_t byte) {
  while (write(STDOUT_FILENO, &byte, 1) != 1) {
    require(may_retry(STDOUT_FILENO, POLLOUT), "standard output");
  }
}

int tq_hosted_read(void) {
  while (input.next >= input.count) {
    input.next = 0;
    input.count = read(STDIN_FILENO, input.bytes, sizeof input.bytes);
    if (!input.count || (input.count < 0 && !may_retry(STDIN_FILENO, POLLIN))) return -1;
  }
  return input.bytes[input.next++];
}

uint8_t tq_board_read_byte(void) {
  int byte = tq_hosted_read();
  if (byte < 0) tq_board_power_off(0);
  return (uint8_t)byte;
}

bool tq_board_byte_waiting(void) {
  return input.next < input.count || is_ready(STDIN_FILENO, POLLIN, 0);
}

uint64_t tq_board_ticks(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* To wake a thread takes as long as a small kernel, so one that has a core to itself first waits
 * a moment awake. A signal may wake it too. */
void tq_board_sleep(uint32_t hart) {
  uint64_t end = has_core_each ? tq_board_ticks() + AWAKE_NANOSECONDS : 0;
  while (sem_trywait(&doorbells[hart]) != 0) {
    if (tq_board_ticks() < end) continue;
    sem_wait(&doorbells[hart]);
    return;
  }
}

_Noreturn void tq_board_park(void) {
  for (;;) pause();
}

static uint64_t end_of(struct tq_region region) { return region.offset + region.size; }

/* As target/memory_map.py has it: whole pages, and a spare one after the last arena. */
static uint64_t ram_bytes(void) {
  const struct tq_config *c = &tq_config;
  const struct tq_region arenas[] = {c->monitor, c->stacks, c->io, c->state, c->workspace};
  uint64_t end = 0;
  for (size_t i = 0; i < sizeof arenas / sizeof *arenas; i++) {
    if (end < end_of(arenas[i])) end = end_of(arenas[i]);
  }
  return (end + 2 * PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
}

/* Lays the file over the start of RAM. Pages of weights are never written, so never copied. */
static void map_weights(const char *path, bool is_shared) {
  struct stat about;
  require(stat(path, &about) == 0, path);
  if (!S_ISREG(about.st_mode)) tq_hosted_stop("%s is not a file; give weights.bin", path);
  uint64_t size = (uint64_t)about.st_size;
  if (size >= ram_bytes()) {
    size = ram_bytes();
  } else if (size != end_of(tq_config.weights)) {
    tq_hosted_stop("%s is truncated, or is not this program's weights.bin: it has %llu bytes", path,
                   (unsigned long long)size);
  }
  int file = open(path, is_shared ? O_RDWR : O_RDONLY);
  require(file >= 0, path);
  int flags = (is_shared ? MAP_SHARED : MAP_PRIVATE) | MAP_FIXED | MAP_NORESERVE;
  require(mmap(ram, size, PROT_READ | PROT_WRITE, flags, file, 0) != MAP_FAILED, path);
  close(file);
  /* The runner gets this as a fault instead. */
  if (!is_shared && tq_first_foreign_byte(ram + tq_config.weights.offset) >= 0) {
    tq_hosted_stop("%s is not this program's weights.bin: it belongs to another model", path);
  }
}

/* The memory map leaves a page free after each arena, so the sanitizer can see an overrun. */
static void poison_after(struct tq_region arena) {
  if (__asan_poison_memory_region) __asan_poison_memory_region(ram + end_of(arena), PAGE_BYTES);
}

/* Deals the allowed cores out among the threads, where there are enough. Linux would often wake a
 * thread on the core of the one that rang it, and take as long as a kernel to move it. */
static void take_share_of_cores(uint32_t hart) {
  if (!has_core_each) return;
  cpu_set_t share = cores;
  for (uint32_t core = 0, dealt = 0; core < CPU_SETSIZE; core++) {
    if (CPU_ISSET(core, &cores) && dealt++ % threads != hart) CPU_CLR(core, &share);
  }
  sched_setaffinity(0, sizeof share, &share);
}

static void *run_hart(void *number) {
  uint32_t hart = (uint32_t)(uintptr_t)number;
  char name[16]; /* as QEMU names its harts, which is how runner/qemu.py finds them */
  snprintf(name, sizeof name, "CPU %u/tq", hart % TQ_MAX_HARTS);
  pthread_setname_np(pthread_self(), name);
  take_share_of_cores(hart);
  tq_boot(hart);
}

_Noreturn void tq_hosted_boot(struct tq_hosted_options options) {
  ram = mmap(NULL, ram_bytes(), PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(ram != MAP_FAILED, "the model's memory");
  if (options.weights) map_weights(options.weights, options.is_shared);
  poison_after(tq_config.io);
  poison_after(tq_config.state);
  poison_after(tq_config.workspace);

  require(sched_getaffinity(0, sizeof cores, &cores) == 0, "the cores to run on");
  threads = options.threads ? options.threads : (uint32_t)CPU_COUNT(&cores);
  if (threads > TQ_MAX_HARTS) threads = TQ_MAX_HARTS;
  has_core_each = threads <= (uint32_t)CPU_COUNT(&cores);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 2 * tq_config.stack_stride + SPARE_STACK_BYTES);
  for (uint32_t hart = 0; hart < threads; hart++) sem_init(&doorbells[hart], 0, 0);
  for (uintptr_t hart = 0; hart < threads; hart++) {
    pthread_t thread;
    errno = pthread_create(&thread, &attributes, run_hart, (void *)hart);
    require(errno == 0, "cannot start a thread");
  }
  tq_board_park();
}

/* Null if there is none. The runner then sends the weights down the line, as to a bare board. */
static const char *weights_beside(const char *program) {
  static char path[PATH_MAX];
  const char *slash = strrchr(program, '/');
  snprintf(path, sizeof path, "%.*sweights.bin", slash ? (int)(slash + 1 - program) : 0, program);
  return access(path, F_OK) == 0 ? path : NULL;
}

__attribute__((weak)) int main(int count, char **arguments) {
  bool is_shared = count == 3 && strcmp(arguments[1], "shared") == 0;
  if (count > 3 || (count == 3 && !is_shared && strcmp(arguments[1], "private") != 0)) {
    fprintf(stderr, "usage: %s [[private|shared] WEIGHTS]\n", arguments[0]);
    return 2;
  }
  const char *weights = count > 1 ? arguments[count - 1] : weights_beside(arguments[0]);
  tq_hosted_boot((struct tq_hosted_options){weights, is_shared, (uint32_t)tq_config.harts});
}
