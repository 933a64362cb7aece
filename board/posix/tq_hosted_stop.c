/* The last words of a program. They may come before `main`, on a core that it was not built for. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "tq_hosted.h"

TQ_ON_ANY_CORE _Noreturn void tq_hosted_stop(const char *format, ...) {
  char text[1024];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  /* It may quote an argument, which may hold anything. */
  for (char *at = text; *at; at++) *at = (unsigned char)*at < ' ' ? '?' : *at;
  /* One write, since another thread may be failing too. */
  while (dprintf(STDERR_FILENO, "%s: %s\n", program_invocation_short_name, text) < 0) {
    if (errno != EINTR) break;
  }
  _exit(1);
}
